"""Where Rushlight keeps files between runs, and how it writes a file."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rushlight.core.errors import InputError


def cache_folder() -> Path:
    if chosen := os.environ.get("RUSHLIGHT_CACHE"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rushlight")


@contextmanager
def replacing(path: Path, draft: Path | None = None) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all. A caller that names the draft must have it to itself."""
    draft = draft or path.parent / f".{os.urandom(16).hex()}.partial"
    try:
        with draft.open("wb") as stream:
            yield stream
        draft.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error
    finally:
        with suppress(OSError):
            draft.unlink()
