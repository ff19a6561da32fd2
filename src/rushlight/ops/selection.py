"""The elements that a mask selects. How many they are depends on data, so the host waits to be told."""

from __future__ import annotations

from collections.abc import Sequence

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ir.measuring import count_true
from rushlight.ops.ordering import searchsorted
from rushlight.ops.registry import lowers


@lowers("aten.nonzero")
def nonzero(x: Value) -> Value:
    return _stacked(true_places(x), x.shape)


@lowers("aten.nonzero_static")
def nonzero_static(x: Value, size: Size, filler: int = -1) -> Value:
    ir.require_le(0, size, "a tensor cannot have a size of {right}")
    places = true_places(x, size)
    return ir.where(ir.unsqueeze(places < x.numel, 1), _stacked(places, x.shape), filler)


@lowers("aten.masked_select")
def masked_select(x: Value, mask: Value) -> Value:
    shape = ir.broadcast_shapes(x.shape, mask.shape)
    flat = ir.reshape(ir.broadcast_to(x, shape), [expr.product(shape)])
    return ir.take(flat, true_places(ir.broadcast_to(mask, shape)), checked=False)


def true_places(mask: Value, count: Size | None = None) -> Value:
    """The row-major positions of a mask's true elements. Any more than there are get the mask's size."""
    count = count_true(mask) if count is None else count
    totals = ir.scan("add", ir.reshape(ir.cast(ir.cast(mask, DType.BOOL), DType.I32), [mask.numel]), 0)
    return ir.broadcast_to(searchsorted(totals, ir.iota(count), right=True), [count])


def coordinates_of(places: Value, shape: Sequence[Size]) -> list[Value]:
    """Each position's coordinate on each axis."""
    coordinates = []
    for size in reversed(shape[1:]):
        outer = ir.apply("trunc_divide", places, expr.maximum(size, 1))
        coordinates.append(places - outer * size)
        places = outer
    return [places, *reversed(coordinates)][: len(shape)]


def _stacked(places: Value, shape: Sequence[Size]) -> Value:
    columns = [ir.unsqueeze(x, 1) for x in coordinates_of(places, shape)]
    return ir.concat(columns, 1) if columns else ir.full((places.numel, 0), 0, DType.I32)
