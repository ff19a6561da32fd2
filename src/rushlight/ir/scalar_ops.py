"""The scalar operations that `Map` applies, with their meaning in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from rushlight.core.dtypes import Array
from rushlight.core.errors import InputError

ROUNDINGS = ("floor", "ceil", "trunc", "round")
_ANY, _NUMBERS, _BITS, _INTEGERS = range(3), range(1, 3), range(2), range(1, 2)


class Typing(Enum):
    SAME = auto()
    """Operands and result share the promoted type."""
    FLOAT = auto()
    """As `SAME`, but integers become f32 first."""
    TEST = auto()
    """Operands are promoted, and the result is bool."""


@dataclass(frozen=True)
class ScalarOp:
    typing: Typing
    numpy: Callable[..., Array]
    categories: range
    """Those of the operands' types for which it is defined."""


def _dividing(function: Callable[[Array, Array], Array]) -> Callable[[Array, Array], Array]:
    def checked(a: Array, b: Array) -> Array:
        if b.dtype.kind in "iu" and not b.all():
            raise InputError("an integer is divided by zero")
        return function(a, b)

    return checked


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind == "f":
        return np.asarray(base**exponent)
    # NumPy refuses a negative power of an integer, and PyTorch truncates it.
    vanishes = (exponent < 0) & (abs(base) != 1)
    return np.where(vanishes, 0, base ** np.where(exponent < 0, exponent & 1, exponent))


def _checked_index(position: Array, size: Array) -> Array:
    if np.any((position < 0) | (position >= size)):
        raise InputError("an index is out of range")
    return position


def _asserted(holds: Array) -> Array:
    if not holds.all():
        raise InputError("the inputs break one of the model's assertions")
    return holds


def _threefry(*words: Array) -> Array:
    key_low, key_high, position, stream = (word.astype(np.uint32) for word in words)
    keys = key_low, key_high, key_low ^ key_high ^ np.uint32(0x1BD11BDA)
    a: Array = position + key_low
    b: Array = stream + key_high
    for count in range(1, 6):
        for turn in (13, 15, 26, 6) if count % 2 else (17, 29, 16, 24):
            a = a + b
            b = (b << turn | b >> 32 - turn) ^ a
        a, b = a + keys[count % 3], b + keys[(count + 1) % 3] + np.uint32(count)
    return np.asarray(a).astype(np.int32)


def _scale_fraction(*words: Array) -> Array:
    high, low, last = (word.astype(np.uint32).astype(np.uint64) for word in words)
    return np.asarray(high * (last + 1) + (low * (last + 1) >> 32) >> 32).astype(np.int32)


def _family(
    typing: Typing, categories: range, functions: dict[str, Callable[..., Array]]
) -> dict[str, ScalarOp]:
    return {name: ScalarOp(typing, function, categories) for name, function in functions.items()}


SCALAR_OPS = {
    **_family(
        Typing.SAME,
        _ANY,
        {
            "add": np.add,
            "mul": np.multiply,
            "minimum": np.minimum,
            "maximum": np.maximum,
            "where": np.where,
            "cast": lambda x: x,
        },
    ),
    **_family(
        Typing.SAME,
        _NUMBERS,
        {
            "sub": np.subtract,
            "floor_divide": _dividing(np.floor_divide),
            "remainder": _dividing(np.remainder),
            "fmod": _dividing(np.fmod),
            "pow": _power,
            "abs": np.abs,
            **{name: getattr(np, name) for name in ROUNDINGS},
        },
    ),
    **_family(
        Typing.SAME,
        _BITS,
        {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    ),
    **_family(
        Typing.SAME,
        _INTEGERS,
        {
            "trunc_divide": _dividing(lambda a, b: (a - np.fmod(a, b)) // b),
            "shift_left": np.left_shift,
            "shift_right": np.right_shift,
            "checked_index": _checked_index,
            "threefry": _threefry,
            "scale_fraction": _scale_fraction,
        },
    ),
    "asserted": ScalarOp(Typing.SAME, _asserted, range(1)),
    **_family(
        Typing.FLOAT,
        _ANY,
        {
            "div": np.divide,
            "sqrt": np.sqrt,
            "rsqrt": lambda x: 1 / np.sqrt(x),
            "exp": np.exp,
            "expm1": np.expm1,
            "log": np.log,
            "log2": np.log2,
            "log1p": np.log1p,
            "log_add_exp": np.logaddexp,
            "atan2": np.arctan2,
            "copy_sign": np.copysign,
            "sin": np.sin,
            "cos": np.cos,
            "tanh": np.tanh,
            "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
            "erf": np.vectorize(math.erf, otypes=[float]),
        },
    ),
    **_family(
        Typing.TEST,
        _ANY,
        {
            "eq": np.equal,
            "ne": np.not_equal,
            "lt": np.less,
            "le": np.less_equal,
            "isnan": np.isnan,
            "isinf": np.isinf,
        },
    ),
}
