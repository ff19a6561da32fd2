"""A progress bar on standard error, shown only on a terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

# Work that ends sooner shows no bar, and so does not pay for importing rich.
_QUIET_SECONDS = 0.4


@contextmanager
def progress(description: str, total: int) -> Iterator[Callable[[int], object]]:
    """Gives a function to call with each amount of work done."""
    is_watched = sys.stderr is not None and sys.stderr.isatty()
    due, done = time.monotonic() + _QUIET_SECONDS, 0
    show: Callable[[int], object] | None = None

    def advance(amount: int) -> None:
        nonlocal done, show
        done += amount
        if is_watched and time.monotonic() >= due:
            show = show or stack.enter_context(_bar(description, total))
            show(done)

    with ExitStack() as stack:
        yield advance


@contextmanager
def _bar(description: str, total: int) -> Iterator[Callable[[int], object]]:
    from rich.console import Console
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(description, total=total)
        yield lambda done: bar.update(task, completed=done)
