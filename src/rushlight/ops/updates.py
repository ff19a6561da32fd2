"""Tensors with some of their elements replaced."""

from __future__ import annotations

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.core.expr import Shape, Size
from rushlight.ir import Value
from rushlight.ir.elementwise import rounded
from rushlight.ir.views import from_end
from rushlight.ops.registry import lowers
from rushlight.ops.shapes import slice_range


@lowers("aten.copy")
@lowers("aten.copy_", mutates=(0,))
def copy(x: Value, source: Value, *_: object) -> Value:
    return assigned(source, x.shape, x.dtype)


@lowers("aten.slice_scatter")
def slice_scatter(
    x: Value, source: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1
) -> Value:
    axis = ir.axis_of(x, dim)
    first, length = slice_range(x.shape[axis], start, end, step)
    source = assigned(source, (*x.shape[:axis], length, *x.shape[axis + 1 :]), x.dtype)
    if source.shape == x.shape:
        return source
    if step == 1 or length in (0, 1):
        return ir.overwrite(x, source, axis, first)
    offsets = ir.coordinate(x.shape, axis) - first
    nearest = ir.apply("maximum", ir.apply("minimum", offsets // step, length - 1), 0)
    spread = ir.take(source, ir.reshape(nearest, [x.shape[axis]]), axis, checked=False)
    return ir.where(ir.apply("eq", nearest * step, offsets) & (nearest < length), spread, x)


@lowers("aten.select_scatter")
def select_scatter(x: Value, source: Value, dim: int, index: Size) -> Value:
    axis = ir.axis_of(x, dim)
    source = assigned(source, ir.select(x, axis, index).shape, x.dtype)
    return ir.overwrite(x, ir.unsqueeze(source, axis), axis, from_end(index, x.shape[axis]))


def assigned(source: Value, shape: Shape, dtype: DType) -> Value:
    """What an assignment stores. Unlike other broadcasts, it may drop leading axes of size 1."""
    kept = source.shape[max(source.rank - len(shape), 0) :]
    return ir.broadcast_to(ir.reshape(rounded(ir.cast(source, dtype)), kept), shape)
