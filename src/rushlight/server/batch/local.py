"""Answering lines with the models of this process."""

from __future__ import annotations

import threading
from collections.abc import Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, as_completed, wait

from rushlight.core.errors import DeviceError
from rushlight.core.workers import Workers
from rushlight.llm.model import LLM
from rushlight.server.batch.lines import Line, Result
from rushlight.server.catalog import Catalog
from rushlight.server.jobs import Job
from rushlight.server.paths import JSON_REQUESTS
from rushlight.server.refusals import Refusal

# Requests for embeddings are run together with those that wait beside them.
_EMBEDDINGS_AT_ONCE = 128


def answer_lines(lines: Iterable[Line], catalog: Catalog) -> Generator[Result]:
    """In the order in which they end. Closing it abandons those under way."""
    jobs: set[Job] = set()
    is_abandoned = threading.Event()

    def answer(line: Line) -> Result:
        try:
            jobs.add(job := JSON_REQUESTS[line.url].job(line.body.encode(), "application/json", catalog))
            try:
                if is_abandoned.is_set():
                    job.close()
                for part in job.parts():
                    for _ in part:
                        pass
                return line.answered(job.body())
            finally:
                job.close()
                jobs.discard(job)
        except DeviceError:  # It is no fault of the line's, so the line stays to be done.
            raise
        except Exception as error:
            return line.refused(Refusal.of(error))

    # Twice the lanes, so that a prompt is ready whenever one comes free.
    has_encoder = not all(isinstance(served.model, LLM) for served in catalog.served.values())
    most = 2 * catalog.lanes + _EMBEDDINGS_AT_ONCE * has_encoder
    running: set[Future[Result]] = set()
    with Workers(most, "batch") as workers:
        try:
            for line in lines:
                running.add(workers.submit(answer, line))
                if len(running) == most:
                    ended, running = wait(running, return_when=FIRST_COMPLETED)
                    yield from (future.result() for future in ended)
            yield from (future.result() for future in as_completed(running))
        finally:
            is_abandoned.set()
            for job in list(jobs):
                job.close()
