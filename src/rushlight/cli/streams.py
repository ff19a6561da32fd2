"""The standard streams. A pipe or a file is UTF-8 on every system, and a terminal keeps its own encoding."""

from __future__ import annotations

import io
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from rushlight.core.errors import InputError


def set_up_streams() -> None:
    # A model may write what a terminal cannot encode, and a path in an error may not be valid text.
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=None if stream.isatty() else "utf-8", errors=errors)


@contextmanager
def standard_input() -> Iterator[TextIO]:
    """`sys.stdin`, without a byte-order mark and with any system's line ends. It must not have been read."""
    if sys.stdin is None:
        raise InputError("standard input is closed; pipe the text in, or redirect it from a file")
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="strict", newline=None)
    try:
        yield sys.stdin
    except UnicodeDecodeError as error:
        raise InputError("standard input is not UTF-8 text; save or convert it as UTF-8") from error


def is_standard_output(path: Path) -> bool:
    """As `/dev/stdout` is."""
    try:
        return os.path.samestat(path.stat(), os.fstat(sys.stdout.fileno()))
    except (OSError, AttributeError):
        return False
