"""Opening a model's files."""

from __future__ import annotations

import mmap
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

from rushlight.core.errors import Error, FormatError, InputError

File: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview

# A mapped file must not be rewritten while it is in use, so map only where a copy would cost.
_SMALLEST_MAPPED = 32 << 20


def describe(file: File) -> str:
    return os.fspath(file) if isinstance(file, str | os.PathLike) else f"the given {type(file).__name__}"


@contextmanager
def blaming(file: File) -> Iterator[None]:
    """Name the file, folder or model in any error that loading it raises."""
    try:
        yield
    except Error as error:
        raise type(error)(f"cannot load {describe(file)}: {error}") from error.__cause__


def contents(file: File) -> memoryview:
    """A file's bytes. A large one is mapped, not read."""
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
        if (size := path.stat().st_size) == 0:
            raise FormatError("it is empty")
        if size < _SMALLEST_MAPPED:
            return _whole(path.read_bytes())
        with path.open("rb") as stream:
            return memoryview(mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise FormatError(f"it cannot be read: {error.strerror}") from error


def size_of(file: File) -> int:
    """Zero for what cannot be read, which `contents` explains."""
    try:
        return Path(file).stat().st_size if isinstance(file, str | os.PathLike) else memoryview(file).nbytes
    except (OSError, TypeError, ValueError):
        return 0


def _whole(data: bytes) -> memoryview:
    if data.startswith(b"version https://git-lfs"):
        raise FormatError("it is only a Git LFS pointer; fetch the real file with `git lfs pull`")
    return memoryview(data)
