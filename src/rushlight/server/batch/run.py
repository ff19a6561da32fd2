"""A whole batch job."""

from __future__ import annotations

from collections.abc import Callable, Collection, Generator, Iterable
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from rushlight.core.errors import InputError
from rushlight.core.progress import progress
from rushlight.server.batch.lines import Line, Result, read_lines
from rushlight.server.batch.results import open_results


class Tally(NamedTuple):
    results: int
    errors: int
    earlier: int
    """The results that the file already had."""


def run_batch(
    requests: Path,
    output: Path,
    models: Collection[str],
    answer: Callable[[Iterable[Line]], Generator[Result]],
) -> Tally:
    """`answer` is called only once both files have been checked, and only if there is work left."""
    ids, faulty = set(), []
    for line in read_lines(requests):
        ids.add(line.id)
        if line.fault:
            faulty.append(line)
    if len(faulty) == len(ids):
        raise InputError(f"{requests} has no request: {faulty[0].fault if faulty else 'it is empty'}")
    with open_results(output, ids, models) as results:
        earlier = len(results.done)
        for line in faulty:
            results.add(line.rejected())
        if left := ids - results.done.keys():
            lines = (line for line in read_lines(requests) if line.id in left)
            with closing(answer(lines)) as answers, progress("Answering", len(left)) as advance:
                for result in answers:
                    results.add(result)
                    advance(1)
        if len(results.done) < len(ids):
            raise InputError(f"{requests} changed while it was read; run the command again")
        return Tally(len(results.done), sum(results.done.values()), earlier)
