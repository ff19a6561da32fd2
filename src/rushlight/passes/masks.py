"""What passes can tell of an additive attention mask before the call."""

from __future__ import annotations

import math

from rushlight.core import expr
from rushlight.core.dtypes import Array
from rushlight.ir.elementwise import Map, is_map, is_widening
from rushlight.ir.graph import Value, ancestors
from rushlight.ir.leaves import Constant, Fill, Iota, as_number
from rushlight.ir.movement import Concat, Pad
from rushlight.ir.reference import computed
from rushlight.ir.views import View, layout, strided
from rushlight.passes.fold_constants import is_static

HIDDEN = -1e20
"""A term so low that any score added to it is lost in the rounding."""
_MOST_ELEMENTS = 1 << 22
_MOST_WORK = 1 << 26


def unrepeated(x: Value) -> Value:
    """`x` with a size of 1 along each axis that it was broadcast over."""
    base, view = layout(x)
    if isinstance(base.op, Fill):
        return strided(base, [1] * x.rank, [0] * x.rank)
    shape = [1 if stride == 0 else size for size, stride in zip(view.shape, view.strides, strict=True)]
    return strided(base, shape, view.strides, view.offset)


def fixed(mask: Value) -> Array | None:
    """The elements, if they are the same on every call and few enough to work out here."""
    steps = [node.outputs[0] for node in ancestors([mask])]
    plain = Constant | Fill | Iota | View | Map | Pad | Concat
    if not all(isinstance(x.op, plain) and is_static(x) for x in steps):
        return None
    sizes = [expr.upper(x.numel) for x in steps]
    return computed(mask) if max(sizes) <= _MOST_ELEMENTS and sum(sizes) <= _MOST_WORK else None


def may_hide_a_row(mask: Value) -> bool:
    """Whether a whole row might be minus infinity."""
    if not _may_be_infinite(mask):
        return False
    array = fixed(mask)
    return array is None or bool((array == -math.inf).all(axis=-1).any())


def _may_be_infinite(x: Value) -> bool:
    if isinstance(x.op, View) or is_widening(x):
        return _may_be_infinite(x.inputs[0])
    if is_map(x, "where"):
        return any(map(_may_be_infinite, x.inputs[1:]))
    number = as_number(x)
    return x.dtype.is_float and (number is None or math.isinf(number))
