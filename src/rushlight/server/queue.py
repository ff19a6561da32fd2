"""The requests that the server holds, and the threads that keep their work off the event loop."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from rushlight.server.jobs import Job, Json
from rushlight.server.refusals import Refusal

_SMALL_AT_ONCE = 8


class RequestQueue:
    """Each part of a job has a thread that reads it. The model's scheduler decides which of them run."""

    def __init__(self, capacity: int) -> None:
        """`capacity` counts the parts that run and those that wait."""
        self.present = 0
        self.stopping = asyncio.Event()
        self._capacity = capacity
        self._workers = ThreadPoolExecutor(capacity, "rushlight-generate")
        self._small = ThreadPoolExecutor(_SMALL_AT_ONCE, "rushlight-prepare")
        self._large = ThreadPoolExecutor(1, "rushlight-prepare-large")

    async def prepare(self, make: Callable[[], Job], *, is_large: bool) -> Job:
        """Large requests take turns, which bounds their memory, and no small one waits behind them."""
        self._check_room(1)
        threads = self._large if is_large else self._small
        return await asyncio.get_running_loop().run_in_executor(threads, make)

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        count = min(count, self._capacity)  # Or else it could never have room.
        self._check_room(count)
        self.present += count
        try:
            yield
        finally:
            self.present -= count

    async def run(self, parts: Iterable[Iterable[Json]], deliver: Callable[[Json], Awaitable[None]]) -> None:
        """The threads never wait for `deliver`, so a client that reads slowly holds up nobody."""
        loop = asyncio.get_running_loop()
        ready: asyncio.Queue[Json | asyncio.Future[None]] = asyncio.Queue()

        def read(part: Iterable[Json]) -> None:
            for event in part:
                loop.call_soon_threadsafe(ready.put_nowait, event)

        readers = [loop.run_in_executor(self._workers, read, part) for part in parts]
        try:
            for reader in readers:
                reader.add_done_callback(ready.put_nowait)
            for _ in readers:
                while isinstance(item := await ready.get(), dict):
                    await deliver(item)
                item.result()
        finally:
            for reader in readers:
                reader.cancel()  # It also keeps asyncio from logging an error that nobody has read.

    def _check_room(self, count: int) -> None:
        if self.present + count > self._capacity:
            raise Refusal(429, "too many requests are waiting; try again shortly", code="queue_full")
