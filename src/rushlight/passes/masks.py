"""What passes can tell of an additive attention mask before the call."""

from __future__ import annotations

import math

from rushlight.core.dtypes import Array
from rushlight.core.expr import Expr
from rushlight.ir.elementwise import Map, is_map
from rushlight.ir.graph import Value, ancestors
from rushlight.ir.leaves import Constant, Fill, Iota, as_number
from rushlight.ir.movement import Concat, Pad, Take
from rushlight.ir.views import View, layout, strided
from rushlight.passes.fold_constants import computed

HIDDEN = -1e20
"""A term so low that any score added to it is lost in the rounding."""


def unrepeated(x: Value) -> Value:
    """`x` with a size of 1 along each axis that it was broadcast over."""
    base, view = layout(x)
    if isinstance(base.op, Fill):
        return strided(base, [1] * x.rank, [0] * x.rank)
    shape = [1 if stride == 0 else size for size, stride in zip(view.shape, view.strides, strict=True)]
    return strided(base, shape, view.strides, view.offset)


def fixed(mask: Value) -> Array | None:
    """The elements, if they are the same on every call."""
    for node in ancestors([mask]):
        if not isinstance(node.op, Constant | Fill | Iota | View | Map | Pad | Concat | Take):
            return None
        if _is_dynamic(tuple(vars(node.op).values())):
            return None
    return computed(mask)


def may_hide_a_row(mask: Value) -> bool:
    """Whether a whole row might be minus infinity."""
    if (array := fixed(mask)) is not None:
        return bool((array == -math.inf).all(axis=-1).any())
    return _may_be_infinite(mask)


def _may_be_infinite(x: Value) -> bool:
    if isinstance(x.op, View) or (is_map(x, "cast") and x.dtype.bits > x.inputs[0].dtype.bits):
        return _may_be_infinite(x.inputs[0])
    if is_map(x, "where"):
        return any(map(_may_be_infinite, x.inputs[1:]))
    number = as_number(x)
    return x.dtype.is_float and (number is None or math.isinf(number))


def _is_dynamic(setting: object) -> bool:
    return any(map(_is_dynamic, setting)) if isinstance(setting, tuple) else isinstance(setting, Expr)
