"""How elements lie in a GPU buffer."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any

import numpy as np

from rushlight.core.dtypes import Array, DType, fits_device
from rushlight.core.errors import InputError

# Kernels read whole vec4s, so every buffer ends on one.
ALIGNMENT = 16


class Storage(StrEnum):
    """Row-major and little-endian. int64 and bool are stored as int32."""

    F32 = "float32"
    I32 = "int32"
    F16 = "float16"
    BF16 = "bfloat16"
    I8 = "int8"
    U8 = "uint8"
    I4 = "int4"
    C64 = "complex64"
    """Only for a method's inputs and outputs. Kernels see pairs of f32."""

    @cached_property
    def bits(self) -> int:
        return DType(self.value).bits

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return DType(self.value).numpy

    def nbytes(self, elements: int) -> int:
        """The size of a buffer for this many elements. No binding may be empty."""
        return max(1, -(-elements * self.bits // (8 * ALIGNMENT))) * ALIGNMENT


def storage_of(dtype: DType, *, constant: bool = False) -> Storage:
    """Kernels write only words and halves, so only constants are stored more tightly."""
    if dtype.is_complex:
        return Storage.C64
    if dtype is DType.F16 or (constant and dtype.value in list(Storage)):
        return Storage(dtype.value)
    return Storage.F32 if dtype.is_float else Storage.I32


def encode(array: Array, storage: Storage) -> Array:
    """An array's bytes as the device holds them, in whole words. int4 arrives packed."""
    if storage is Storage.I32 and array.dtype.itemsize > 4 and array.size:
        for extreme in (int(array.min()), int(array.max())):
            if not fits_device(extreme):
                raise InputError(f"the integer {extreme} is outside the device's 32-bit range")
    if storage is not Storage.I4 and array.dtype != storage.numpy:
        with np.errstate(over="ignore"):
            array = array.astype(storage.numpy)
    data = array.ravel().view(np.uint8)
    return np.pad(data, (0, -data.size % 4)) if data.size % 4 else data


@dataclass(frozen=True)
class Encoded:
    """A buffer's contents, as pieces that are read and encoded when it is called."""

    readers: Sequence[Callable[[], Array]]
    storage: Storage

    def __call__(self) -> list[Array]:
        return [encode(read(), self.storage) for read in self.readers]


def joined(pieces: Sequence[Array]) -> Array:
    """One piece is not copied, since it may be a whole weight or cache."""
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)


def decode(data: bytearray, storage: Storage, dtype: DType, shape: Sequence[int]) -> Array:
    stored = np.frombuffer(data, storage.numpy, count=math.prod(shape))
    return stored.astype(dtype.numpy, copy=False).reshape(shape)
