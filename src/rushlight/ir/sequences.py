"""Ops in which an element's result depends on those around it: running totals, sorting and scattering."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.core.expr import Shape, Size
from rushlight.ir.elementwise import apply, cast, rounded, where
from rushlight.ir.graph import Live, Primitive, Type, Value
from rushlight.ir.leaves import full, is_empty
from rushlight.ir.movement import Pad, coordinate, take
from rushlight.ir.reductions import working_type
from rushlight.ir.scalar_ops import SCALAR_OPS
from rushlight.ir.tracing import require_le
from rushlight.ir.views import around, as_rows, broadcast_to, move_axis, narrow, reshape

# One thread walks each line of a `Scan`, so longer lines are cut into pieces.
_LONGEST_SCAN = 256
_PIECE = 64


@dataclass(frozen=True)
class Scan(Primitive):
    """A scalar op's running result along the middle axis of three.

    A second operand holds a key for each element, and the result starts afresh wherever that changes.
    """

    combine: str

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].type

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        totals = arrays[0].copy()
        for i in range(1, totals.shape[1]):
            continues = len(arrays) == 1 or arrays[1][:, i] == arrays[1][:, i - 1]
            combined = SCALAR_OPS[self.combine].numpy(totals[:, i - 1], totals[:, i])
            totals[:, i] = np.where(continues, combined, totals[:, i])
        return totals


@dataclass(frozen=True)
class Sort(Primitive):
    """The positions of each row's first `count` elements in a stable order, in which NaN is greatest."""

    count: Size
    descending: bool

    def infer(self, *inputs: Value) -> Type:
        return Type((inputs[0].shape[0], self.count), DType.I32)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        [x] = arrays
        if self.descending:
            order = x.shape[1] - 1 - np.argsort(x[:, ::-1], kind="stable")[:, ::-1]
        else:
            order = np.argsort(x, kind="stable")
        return np.asarray(order[:, : live(self.count)])


@dataclass(frozen=True)
class Scatter(Primitive):
    """`x[:, positions] = updates`, with `x` seen as `folded`. The last of equal positions wins."""

    overwrites: ClassVar[Mapping[int, int]] = {0: 0}
    folded: Shape

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].type

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        x, positions, updates = arrays
        result = x.reshape([live(size) for size in self.folded]).copy()
        result[:, positions] = updates
        return result.reshape(x.shape)


def scan(combine: str, x: Value, axis: int) -> Value:
    """The running result of an associative scalar op along an axis."""
    if is_empty(x) or not x.rank:
        return x
    lines = reshape(cast(x, working_type(x.dtype)), around(x, axis))
    return cast(reshape(_scan(combine, lines), x.shape), x.dtype)


def argsort(x: Value, axis: int, *, descending: bool = False, count: Size | None = None) -> Value:
    """The positions along an axis, in a stable order of their elements; all of them, or the first `count`."""
    last = move_axis(rounded(x), axis, -1)
    rows = as_rows(cast(last, working_type(x.dtype)))
    count = rows.shape[1] if count is None else count
    require_le(0, count, "cannot pick {right} elements")
    require_le(count, rows.shape[1], "cannot pick {left} elements from an axis of {right}")
    shape = (*last.shape[:-1], expr.minimum(count, expr.upper(rows.shape[1]))) if x.rank else ()
    if 0 in shape or not shape:
        return move_axis(full(shape, 0, DType.I32), -1, axis)
    return move_axis(reshape(Sort(shape[-1], descending)(rows), shape), -1, axis)


def scatter(x: Value, folded: Shape, positions: Value, updates: Value, combine: str | None = None) -> Value:
    """`x`, seen as three axes, with `updates` stored at `positions` on the middle one.

    The caller keeps the positions within range. Updates that meet are combined, with each other and with
    `x`, by a scalar op; without one the last wins. Either way the result is the same on every run.
    """
    positions = reshape(cast(positions, DType.I32), [positions.numel])
    updates = reshape(cast(updates, x.dtype), (folded[0], positions.numel, folded[2]))
    if is_empty(updates):
        return x
    if combine:
        # Sorting makes one position's updates neighbours, and the last one's running result is their total.
        order = argsort(positions, 0)
        positions = take(positions, order, checked=False)
        updates = take(cast(updates, working_type(x.dtype)), order, 1, checked=False)
        totals = _scan(combine, updates, broadcast_to(reshape(positions, (1, order.numel, 1)), updates.shape))
        updates = cast(apply(combine, take(reshape(x, folded), positions, 1, checked=False), totals), x.dtype)
    return Scatter(folded)(x, positions, updates)


def _scan(combine: str, x: Value, *keys: Value) -> Value:
    """Scan pieces, then their totals, and carry those over. Equal keys must all be neighbours."""
    outer, length, inner = x.shape
    if expr.upper(length) <= _LONGEST_SCAN:
        return Scan(combine)(x, *keys)
    count = expr.ceildiv(length, _PIECE)
    shape = outer, count, _PIECE, inner
    pieces = [
        reshape(_padded(v, 0, count * _PIECE - length), (outer * count, _PIECE, inner)) for v in (x, *keys)
    ]
    within = [reshape(v, shape) for v in (Scan(combine)(*pieces), *pieces[1:])]
    ends = [reshape(narrow(v, 2, _PIECE - 1, 1), (outer, count, inner)) for v in within]
    carried = [
        reshape(narrow(_padded(v, 1, 0), 1, 0, count), (outer, count, 1, inner))
        for v in (_scan(combine, *ends), *ends[1:])
    ]
    continues = apply("eq", carried[1], within[1]) if keys else True
    totals = where((coordinate(shape, 1) > 0) & continues, apply(combine, carried[0], within[0]), within[0])
    return narrow(reshape(totals, (outer, count * _PIECE, inner)), 1, 0, length)


def _padded(x: Value, before: Size, after: Size) -> Value:
    if before == 0 and after == 0:
        return x
    return Pad((0, before, 0), (0, after, 0), (1, 1, 1))(x, full((), 0, x.dtype))
