"""The line of requests that wait for the model."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from rushlight.llm.stream import Stream
from rushlight.server.refusals import Refusal


class Line:
    """One thread serves them in order, each to its end, so that none loses its KV cache to another."""

    def __init__(self, most_waiting: int) -> None:
        self._most_waiting = most_waiting
        self._present = 0
        self._worker = ThreadPoolExecutor(1, "rushlight-generate")

    @contextmanager
    def place(self) -> Iterator[None]:
        if self._present > self._most_waiting:
            raise Refusal(429, "too many requests are waiting; try again shortly", code="queue_full")
        self._present += 1
        try:
            yield
        finally:
            self._present -= 1

    async def pieces(self, stream: Stream) -> AsyncIterator[str]:
        """The worker never waits for the reader, so a client that reads slowly holds up nobody."""
        loop = asyncio.get_running_loop()
        ready: asyncio.Queue[str | None] = asyncio.Queue()

        def generate() -> None:
            for piece in stream:
                loop.call_soon_threadsafe(ready.put_nowait, piece)

        work = loop.run_in_executor(self._worker, generate)
        work.add_done_callback(lambda _: ready.put_nowait(None))
        while (piece := await ready.get()) is not None:
            yield piece
        await work
