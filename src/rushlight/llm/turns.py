"""Shares one engine between generations, without a lock that an abandoned one could keep."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 1.0
_POLL_SECONDS = 0.005


class Turns:
    """The engine is held for one step at a time.

    A change of hands costs a prefill, so another thread waits for as long as the holder keeps coming back.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder: object = None
        self._thread = 0
        self._reserved_until = 0.0

    @contextmanager
    def take(self, user: object) -> Iterator[bool]:
        """Gives whether the engine is as `user` left it."""
        while True:
            with self._lock:
                undisturbed, thread = self._holder is user, threading.get_ident()
                is_free = self._holder is None or time.monotonic() > self._reserved_until
                if undisturbed or is_free or self._thread == thread:
                    self._holder, self._thread = user, thread
                    try:
                        yield undisturbed
                    finally:
                        self._reserved_until = time.monotonic() + _PATIENCE_SECONDS
                    return
            time.sleep(_POLL_SECONDS)

    def leave(self, user: object) -> None:
        """It never waits. In a race, the worst outcome is that the next holder prefills again."""
        if self._holder is user:
            self._holder = None
