"""A pool of threads that is safe to interrupt."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, Executor, Future
from functools import partial
from queue import SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")


class Workers(Executor):
    """No job runs after its `with` block, so their memory can then be freed. Only one thread may submit.

    `ThreadPoolExecutor` does not promise that: Ctrl-C inside its `submit` can leave a thread that it never
    joins, or a held lock that its threads then wait on for ever.
    """

    def __init__(self, count: int, name: str) -> None:
        self._count = count
        self._name = f"rushlight-{name}"
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._busy: list[threading.Lock] = []
        self._is_open = True

    def submit(self, function: Callable[..., T], /, *arguments: Any, **options: Any) -> Future[T]:
        if len(self._busy) < self._count:
            self._busy.append(busy := threading.Lock())
            threading.Thread(target=self._work, args=(busy,), name=self._name, daemon=True).start()
        future: Future[T] = Future()
        self._jobs.put((future, partial(function, *arguments, **options)))
        return future

    def __exit__(self, *_: object) -> None:
        """Waits for the jobs that have begun, and drops the rest."""
        self._is_open = False
        for busy in self._busy:
            with busy:
                self._jobs.put(None)

    def _work(self, busy: threading.Lock) -> None:
        while job := self._jobs.get():
            self._run(busy, *job)
            del job  # An idle thread must not keep a result alive.

    def _run(self, busy: threading.Lock, future: Future[Any], function: Callable[[], Any]) -> None:
        """Ctrl-C may leave a future's own lock held, so we never wait for that while holding `busy`."""
        if future.set_running_or_notify_cancel():
            try:
                with busy:
                    if not self._is_open:
                        raise CancelledError
                    result = function()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)
