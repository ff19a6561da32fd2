"""Lookups by index tensors. An index out of range fails the call."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import ShapeError
from rushlight.core.expr import Shape, Size
from rushlight.ir import Value
from rushlight.ir.leaves import is_empty
from rushlight.ir.movement import as_indices, join_coordinates
from rushlight.ops.registry import lowers
from rushlight.ops.selection import coordinates_of, true_places


@dataclass(frozen=True)
class Selection:
    """Advanced indexing, as a lookup on the middle axis of a tensor seen as `[outer, length, inner]`."""

    folded: Shape
    positions: Value
    shape: Shape
    """Of what is looked up: the outer axes, those of `positions`, and the inner axes."""
    order: list[int]
    """The permutation of those axes that PyTorch returns."""


def select(x: Value, indices: Sequence[Value | None]) -> Selection:
    indices = _without_masks(x, indices)
    given = {axis: index for axis, index in enumerate(indices) if index is not None}
    if not given or len(indices) > x.rank:
        raise ShapeError(f"cannot index {x} with {list(indices)}")
    first, stop = min(given), max(given) + 1
    shared = ir.broadcast_shapes(*(index.shape for index in given.values()))
    skipped = [axis for axis in range(first, stop) if axis not in given]
    shape = (*shared, *(x.shape[axis] for axis in skipped))
    coordinates = [
        ir.reshape(_wrapped(given[axis], x.shape[axis]), given[axis].shape + (1,) * len(skipped))
        if axis in given
        else ir.coordinate(shape, len(shared) + skipped.index(axis))
        for axis in range(first, stop)
    ]
    outer, middle, inner = x.shape[:first], x.shape[first:stop], x.shape[stop:]
    positions = ir.broadcast_to(join_coordinates(coordinates, middle), shape)
    order = list(range(len(outer + shape + inner)))
    if skipped:  # Where the indexed axes are not neighbours, the indices' own axes come first.
        order[: first + len(shared)] = order[first : first + len(shared)] + order[:first]
    folded = tuple(map(expr.product, (outer, middle, inner)))
    return Selection(folded, positions, outer + shape + inner, order)


def is_mask(index: Value) -> bool:
    return index.dtype in (DType.BOOL, DType.U8)


def _without_masks(x: Value, indices: Sequence[Value | None]) -> list[Value | None]:
    """A mask stands for the coordinates of its true elements, on as many axes as it has."""
    plain: list[Value | None] = []
    for index in indices:
        if index is None or not is_mask(index):
            plain.append(index)
            continue
        if not 0 < index.rank <= x.rank - len(plain):
            raise ShapeError(f"cannot index {x} with the mask {index}")
        for size, indexed in zip(index.shape, x.shape[len(plain) :], strict=False):
            ir.require_equal(size, indexed, "the sizes of a mask and of what it indexes")
        plain += coordinates_of(true_places(index), index.shape)
    return plain


def _wrapped(index: Value, size: Size) -> Value:
    """A negative index counts from the end."""
    index = as_indices(index)
    return ir.checked_index(ir.where(index < 0, ir.cast(index, DType.I32) + size, index), size)


@lowers("aten.index.Tensor")
def index(x: Value, indices: Sequence[Value | None]) -> Value:
    selection = select(x, indices)
    taken = ir.take(ir.reshape(x, selection.folded), selection.positions, 1, checked=False)
    return ir.permute(ir.reshape(taken, selection.shape), selection.order)


@lowers("aten.embedding")
def embedding(weight: Value, indices: Value, *_: object) -> Value:
    return ir.take(weight, indices)


@lowers("aten.index_select")
def index_select(x: Value, dim: int, indices: Value) -> Value:
    taken = ir.take(ir.reshape(x, x.shape or (1,)), ir.reshape(indices, [indices.numel]), dim)
    return taken if x.rank else ir.reshape(taken, ())


@lowers("aten.gather")
def gather(x: Value, dim: int, indices: Value, *_: object) -> Value:
    return ir.full(indices.shape, 0, x.dtype) if is_empty(indices) else ir.take_along(x, dim, indices)
