"""The requests that the server holds: those that run, and those that wait for room."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from rushlight.llm.stream import Stream
from rushlight.server.refusals import Refusal


class RequestQueue:
    """Each request has a thread that reads its stream. The model's scheduler decides which of them run."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._present = 0
        self._workers = ThreadPoolExecutor(capacity, "rushlight-generate")

    @contextmanager
    def place(self) -> Iterator[None]:
        if self._present >= self._capacity:
            raise Refusal(429, "too many requests are waiting; try again shortly", code="queue_full")
        self._present += 1
        try:
            yield
        finally:
            self._present -= 1

    async def pieces(self, stream: Stream) -> AsyncIterator[str]:
        """Its thread never waits for the reader, so a client that reads slowly holds up nobody."""
        loop = asyncio.get_running_loop()
        ready: asyncio.Queue[str | None] = asyncio.Queue()

        def generate() -> None:
            for piece in stream:
                loop.call_soon_threadsafe(ready.put_nowait, piece)

        work = loop.run_in_executor(self._workers, generate)
        work.add_done_callback(lambda _: ready.put_nowait(None))
        while (piece := await ready.get()) is not None:
            yield piece
        await work
