"""A limit on the processor time that reading and planning a file may take.

Counting ops cannot bound it, since one op may cost a thousand times what another does.
"""

from __future__ import annotations

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar

from rushlight.core.errors import InputError, UnsupportedError

_SETTING = "RUSHLIGHT_PLANNING_SECONDS"
_SECONDS_PER_MEGABYTE = 4.0

_deadline: ContextVar[float] = ContextVar("deadline", default=math.inf)


def seconds_for(file_size: int) -> float:
    if not (chosen := os.environ.get(_SETTING)):
        return _SECONDS_PER_MEGABYTE * max(1, file_size / 2**20)
    with suppress(ValueError):
        if float(chosen) > 0:
            return float(chosen)
    raise InputError(f"{_SETTING} must be a positive number or inf, not {chosen!r}")


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Only this thread's own work counts, and not its waits for a disk or a busy processor."""
    token = _deadline.set(time.thread_time() + seconds)
    try:
        yield
    finally:
        _deadline.reset(token)


def seconds_left() -> float:
    return _deadline.get() - time.thread_time()


def check_time() -> None:
    """Call this from any loop that a file can make long."""
    if _deadline.get() != math.inf and seconds_left() < 0:
        raise UnsupportedError(
            f"the program takes too long to plan for a file of its size; if you trust it, set {_SETTING}=inf"
        )
