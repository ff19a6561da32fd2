"""A call's inputs and outputs as NumPy files."""

from __future__ import annotations

import io
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np

from rushlight.core.disk import replacing
from rushlight.core.dtypes import Array
from rushlight.core.errors import InputError

_DAMAGE = (ValueError, EOFError, MemoryError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)


def read_arrays(path: Path) -> list[Array]:
    """The arrays of an `.npz` in the order that they were saved, or the one in an `.npy`."""
    try:
        with path.open("rb") as stream:
            saved = np.load(stream if stream.seekable() else io.BytesIO(stream.read()), allow_pickle=False)
            return [saved] if isinstance(saved, np.ndarray) else list(saved.values())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from error
    except _DAMAGE as error:
        raise InputError(
            f"cannot read {path}: it is not an .npz or .npy of numbers; write it with numpy.savez"
        ) from error


def write_arrays(path: Path, results: Sequence[Any]) -> None:
    """NumPy's files have no bfloat16 and no None, so the first becomes float32 and the second is left out."""
    arrays: dict[str, Any] = {}
    for position, result in enumerate(results):
        array = np.asarray(result)
        if array.dtype != object:
            arrays[f"arr_{position}"] = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
    with replacing(path) as stream:
        np.savez(stream, **arrays)
