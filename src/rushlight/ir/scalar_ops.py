"""The scalar operations that `Map` applies, with their meaning in NumPy."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto

import numpy as np

from rushlight.core.dtypes import Array
from rushlight.core.errors import InputError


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


def _trunc_divide(a: Array, b: Array) -> Array:
    return np.asarray(np.trunc(a / b) if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b)


def _checked_index(position: Array, size: Array) -> Array:
    if np.any((position < 0) | (position >= size)):
        raise InputError("an index is out of range")
    return position


def _family(typing: Typing, functions: dict[str, Callable[..., Array]]) -> dict[str, ScalarOp]:
    return {name: ScalarOp(typing, function) for name, function in functions.items()}


SCALAR_OPS = {
    **_family(
        Typing.SAME,
        {
            "add": np.add,
            "sub": np.subtract,
            "mul": np.multiply,
            "floor_divide": np.floor_divide,
            "trunc_divide": _trunc_divide,
            "remainder": np.remainder,
            "fmod": np.fmod,
            "pow": np.power,
            "minimum": np.minimum,
            "maximum": np.maximum,
            "abs": np.abs,
            "floor": np.floor,
            "ceil": np.ceil,
            "trunc": np.trunc,
            "round": np.round,
            "and": np.bitwise_and,
            "or": np.bitwise_or,
            "xor": np.bitwise_xor,
            "not": np.invert,
            "shift_left": np.left_shift,
            "shift_right": np.right_shift,
            "checked_index": _checked_index,
            "where": np.where,
            "cast": lambda x: x,
        },
    ),
    **_family(
        Typing.FLOAT,
        {
            "div": np.divide,
            "sqrt": np.sqrt,
            "rsqrt": lambda x: 1 / np.sqrt(x),
            "exp": np.exp,
            "expm1": np.expm1,
            "log": np.log,
            "log2": np.log2,
            "log1p": np.log1p,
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
