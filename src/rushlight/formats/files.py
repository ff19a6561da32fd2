"""Opening a model's files."""

from __future__ import annotations

import mmap
import os
from pathlib import Path
from typing import TypeAlias

from rushlight.core.errors import FormatError, InputError

File: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview


def describe(file: File) -> str:
    return os.fspath(file) if isinstance(file, str | os.PathLike) else "the given bytes"


def contents(file: File) -> memoryview:
    """A file's bytes. One on disk is mapped, not read."""
    if isinstance(file, bytes | bytearray | memoryview):
        return memoryview(bytes(file))
    if not isinstance(file, str | os.PathLike):
        raise InputError(f"expected a path or bytes, not {type(file).__name__}")
    path = Path(file)
    try:
        if not path.is_file():
            raise FormatError(
                "it is not a file" if path.exists() else "there is no such file; check the path"
            )
        if path.stat().st_size == 0:
            raise FormatError("it is empty")
        with path.open("rb") as stream:
            return memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise FormatError(f"it cannot be read: {error.strerror}") from error
