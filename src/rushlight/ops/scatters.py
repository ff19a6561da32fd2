"""Stores through index tensors. Where indices repeat and nothing combines them, the last wins."""

from __future__ import annotations

from collections.abc import Sequence

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import ShapeError
from rushlight.core.expr import Shape, Size
from rushlight.ir import Operand, Value
from rushlight.ir.leaves import is_empty
from rushlight.ir.movement import places_along
from rushlight.ir.views import around
from rushlight.ops.indexing import is_mask, select
from rushlight.ops.ordering import searchsorted
from rushlight.ops.registry import lowers
from rushlight.ops.shapes import as_strided, diagonal
from rushlight.ops.updates import assigned

_COMBINES = {"sum": "add", "mean": "add", "prod": "mul", "amax": "maximum", "amin": "minimum"}
_BAG_MODES = ("sum", "mean", "amax")


@lowers("aten.index_put", "aten._unsafe_index_put")
@lowers("aten.index_put_", mutates=(0,))
def index_put(x: Value, indices: Sequence[Value | None], values: Value, accumulate: bool = False) -> Value:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if len(given) == 1 and is_mask(given[0][1]):
        return _put_by_mask(x, *given[0], ir.cast(values, x.dtype), accumulate)
    selection = select(x, indices)
    updates = assigned(values, tuple(selection.shape[axis] for axis in selection.order), x.dtype)
    updates = ir.permute(updates, [selection.order.index(axis) for axis in range(updates.rank)])
    return ir.scatter(x, selection.folded, selection.positions, updates, "add" if accumulate else None)


@lowers("aten.index_copy")
def index_copy(x: Value, dim: int, indices: Value, source: Value) -> Value:
    """Kept whole, so that the host can check a cache's positions before anything is written."""
    folded = around(x, dim)
    return ir.scatter(x, folded, ir.checked_index(indices, folded[1]), source)


@lowers("aten.scatter.src", "aten.scatter.value")
def scatter(x: Value, dim: int, indices: Value, source: Operand) -> Value:
    return ir.scatter(x, (1, x.numel, 1), places_along(x, dim, indices), _corner(source, indices, x.dtype))


@lowers("aten.scatter.reduce", "aten.scatter.value_reduce")
def scatter_combined(x: Value, dim: int, indices: Value, source: Operand, reduction: str) -> Value:
    return scatter_reduce(x, dim, indices, source, {"add": "sum", "multiply": "prod"}[reduction])


@lowers("aten.scatter_add")
def scatter_add(x: Value, dim: int, indices: Value, source: Value) -> Value:
    return scatter_reduce(x, dim, indices, source, "sum")


@lowers("aten.scatter_reduce.two")
def scatter_reduce(
    x: Value, dim: int, indices: Value, source: Operand, reduction: str, include_self: bool = True
) -> Value:
    places, updates = places_along(x, dim, indices), _corner(source, indices, x.dtype)
    return _reduce_into(x, (1, x.numel, 1), places, updates, reduction, include_self=include_self)


@lowers("aten.index_reduce")
def index_reduce(
    x: Value, dim: int, indices: Value, source: Value, reduction: str, include_self: bool = True
) -> Value:
    folded = around(x, dim)
    positions = ir.checked_index(indices, folded[1])
    return _reduce_into(x, folded, positions, source, reduction, include_self=include_self)


@lowers("aten.put")
def put(x: Value, indices: Value, source: Value, accumulate: bool = False) -> Value:
    flat, places, updates = (ir.reshape(v, [v.numel]) for v in (x, indices, source))
    return ir.reshape(index_put(flat, [places], updates, accumulate), x.shape)


@lowers("aten.diagonal_scatter")
def diagonal_scatter(x: Value, source: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    return _put(x, diagonal(ir.reshape(ir.iota(x.numel), x.shape), offset, dim1, dim2), source)


@lowers("aten.as_strided_scatter")
def as_strided_scatter(
    x: Value, source: Value, size: Sequence[Size], stride: Sequence[Size], offset: Size | None = None
) -> Value:
    return _put(x, as_strided(ir.iota(x.numel), size, stride, offset), source)


@lowers("aten.masked_scatter")
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    shape = ir.broadcast_shapes(x.shape, mask.shape)
    chosen = ir.broadcast_to(mask, shape)
    return ir.where(chosen, _dealt(ir.reshape(source, [source.numel]), chosen, 0), x)


@lowers("aten._embedding_bag", "aten._embedding_bag_forward_only")
def embedding_bag(
    weight: Value,
    indices: Value,
    offsets: Value,
    _scale_gradients: bool = False,
    mode: int = 0,
    _sparse: bool = False,
    sample_weights: Value | None = None,
    include_last_offset: bool = False,
    padding_index: int = -1,
) -> list[Value]:
    """The three further results serve only the backward pass, and are left empty."""
    count, width = indices.shape[0], weight.shape[1]
    bags = offsets.shape[0] - int(include_last_offset)
    ir.require_le(expr.minimum(count, 1), bags, "there are indices, but no offset opens a bag for them")
    bag = searchsorted(ir.checked_index(offsets, count + 1), ir.iota(count), right=True) - 1
    rows = ir.widen(ir.take(weight, indices))
    # The last bag runs to the end whatever the last offset says, but PyTorch's plain sums stop adding there.
    is_plain_sum = _BAG_MODES[mode] != "amax" and padding_index < 0 and weight.dtype is not DType.F64
    if include_last_offset and is_plain_sum:
        rows = ir.where(ir.unsqueeze(bag < bags, 1), rows, 0)
    is_padding = (bag < 0) | ir.apply("eq", indices, padding_index)
    bag = ir.where(is_padding, bags, ir.apply("minimum", bag, bags - 1))  # One more bag takes the padding.
    if sample_weights is not None:
        rows = rows * ir.unsqueeze(ir.widen(sample_weights), 1)
    empty = ir.full((bags + 1, width), 0, DType.F32)
    filled = _reduce_into(empty, (1, bags + 1, width), bag, rows, _BAG_MODES[mode], include_self=False)
    return [ir.narrow(filled, 0, 0, bags), *[ir.full((0,), 0, DType.I64)] * 3]


def _put(x: Value, places: Value, source: Value) -> Value:
    """`x` with `source` stored at row-major positions."""
    return ir.scatter(x, (1, x.numel, 1), places, assigned(source, places.shape, x.dtype))


def _reduce_into(
    x: Value, folded: Shape, positions: Value, updates: Value, reduction: str, *, include_self: bool
) -> Value:
    combine = _COMBINES[reduction]
    if not include_self:  # Start from what changes nothing. For an extreme, any of the updates does.
        neutral = {"add": 0, "mul": 1}.get(combine)
        start = updates if neutral is None else ir.full(updates.shape, neutral, x.dtype)
        x = ir.scatter(x, folded, positions, start)
    if reduction != "mean":
        return ir.scatter(x, folded, positions, updates, combine)
    totals = ir.reshape(ir.scatter(x, folded, positions, updates, combine), folded)
    line, ones = (1, folded[1], 1), ir.full(positions.shape, 1, DType.I32)
    counts = ir.scatter(ir.full(line, 0, DType.I32), line, positions, ones, "add")
    counts = counts + 1 if include_self else ir.apply("maximum", counts, 1)
    return ir.reshape(totals / counts if x.dtype.is_float else totals // counts, x.shape)


def _put_by_mask(x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value:
    """`x[..., mask] = values`, where the mask's axes start at `axis`."""
    stop = axis + mask.rank
    outer, inner = x.shape[:axis], x.shape[stop:]
    mask = ir.broadcast_to(ir.cast(mask, DType.BOOL), x.shape[axis:stop])
    count = values.shape[-len(inner) - 1] if values.rank > len(inner) else 1
    values = assigned(values, (*outer, count, *inner), x.dtype)
    if count == 1:
        spread = ir.reshape(values, (*outer, *[1] * mask.rank, *inner))
    else:
        spread = _dealt(values, mask, axis)
    chosen = ir.reshape(mask, mask.shape + (1,) * len(inner))
    return ir.where(chosen, x + spread if accumulate else spread, x)


def _dealt(source: Value, mask: Value, axis: int) -> Value:
    """`source` with an axis replaced by the mask's, handing the next element to each true one."""
    if is_empty(source):
        return ir.full((), 0, source.dtype)
    flat = ir.reshape(ir.cast(mask, DType.I32), [mask.numel])
    turns = ir.reshape(ir.apply("maximum", ir.scan("add", flat, 0) - 1, 0), mask.shape)
    if expr.bounds(source.shape[axis])[0] > 0:
        return ir.take(source, turns, axis)
    # It may have no element at all, so the false ones are handed a spare.
    spare = ir.full((*source.shape[:axis], 1, *source.shape[axis + 1 :]), 0, source.dtype)
    turns = ir.where(mask, turns + 1, 0)
    return ir.take(ir.concat([spare, source], axis), turns, axis)


def _corner(source: Operand, indices: Value, dtype: DType) -> Value:
    """As much of `source` as there are indices."""
    source = ir.cast(source, dtype)
    if source.rank and source.rank != max(indices.rank, 1):
        raise ShapeError(f"the source {source} must have the same rank as the indices {indices}")
    for axis, size in enumerate(indices.shape if source.rank else ()):
        ir.require_le(size, source.shape[axis], f"axis {axis} has {{left}} indices for {{right}} values")
        source = ir.narrow(source, axis, 0, size)
    return assigned(source, indices.shape, dtype)
