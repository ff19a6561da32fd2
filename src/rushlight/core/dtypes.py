"""Element types, and PyTorch's rules for mixing them."""

from __future__ import annotations

from enum import StrEnum
from string import ascii_lowercase
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rushlight.core.errors import InputError

Array = NDArray[Any]


class DType(StrEnum):
    """An element type, spelled as NumPy spells it.

    The device computes every float as f32 and every integer as i32. An int64 that leaves i32's range is
    an error. int4 is for constants only: two to a byte, the earlier in the low nibble, offset by 8.
    """

    BOOL = "bool"
    I4 = "int4"
    U8 = "uint8"
    I8 = "int8"
    I16 = "int16"
    I32 = "int32"
    I64 = "int64"
    F16 = "float16"
    BF16 = "bfloat16"
    F32 = "float32"
    F64 = "float64"
    C64 = "complex64"
    C128 = "complex128"

    @property
    def is_float(self) -> bool:
        return "float" in self.value

    @property
    def is_integer(self) -> bool:
        return "int" in self.value

    @property
    def is_complex(self) -> bool:
        return self in _PARTS

    @property
    def part(self) -> DType:
        """The type of a complex number's two parts. Any other type is its own."""
        return _PARTS.get(self, self)

    @property
    def category(self) -> int:
        """0 for bool, 1 for integers, 2 for floats and 3 for complex: the order in which they promote."""
        return 2 if self.is_float else 3 if self.is_complex else int(self.is_integer)

    @property
    def bits(self) -> int:
        return 8 if self is DType.BOOL else int(self.value.lstrip(ascii_lowercase))

    @property
    def numpy(self) -> np.dtype[Any]:
        """The NumPy type that holds one element. int4 widens to int8."""
        if self is DType.BF16:
            import ml_dtypes  # It takes longer to import than all of Rushlight, and few models need it.

            bfloat16: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
            return bfloat16
        return np.dtype("int8" if self is DType.I4 else self.value)


_PARTS = {DType.C64: DType.F32, DType.C128: DType.F64}


def promote(a: DType, b: DType) -> DType:
    """The smallest type that holds both."""
    if a is b:
        return a
    if a.category != b.category:
        return max(a, b, key=lambda dtype: dtype.category)
    if a.bits == b.bits:  # uint8 with int8, or float16 with bfloat16: neither holds the other.
        return DType.F32 if a.is_float else DType.I16
    return max(a, b, key=lambda dtype: dtype.bits)


def float_type(option: str, choice: str) -> DType:
    """The type that a `kv_cache` or `precision` argument names."""
    if choice not in ("f16", "f32"):
        raise InputError(f'{option} must be "f16" or "f32", not {choice!r}')
    return DType.F16 if choice == "f16" else DType.F32


def fits_device(number: float) -> bool:
    """Whether the device can hold an integer."""
    return -(2**31) <= number < 2**31


def pack_int4(codes: Array) -> Array:
    """Pack an even count of integers in -8..7 into a flat array of bytes."""
    nibbles = (codes.reshape(-1) + 8).astype(np.uint8)
    return nibbles[0::2] | (nibbles[1::2] << 4)


def unpack_int4(packed: Array) -> Array:
    """The flat int8 array that `pack_int4` was given."""
    flat = packed.reshape(-1)
    return np.stack([flat & 15, flat >> 4], axis=1).reshape(-1).astype(np.int8) - np.int8(8)
