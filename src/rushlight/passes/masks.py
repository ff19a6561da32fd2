"""What passes can tell of an attention mask before the call."""

from __future__ import annotations

from rushlight.core import expr
from rushlight.core.dtypes import Array
from rushlight.ir.elementwise import Map
from rushlight.ir.graph import Value, ancestors
from rushlight.ir.leaves import Constant, Fill, Iota
from rushlight.ir.movement import Concat, Pad
from rushlight.ir.reference import computed
from rushlight.ir.views import View, layout, strided
from rushlight.passes.fold_constants import is_static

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
