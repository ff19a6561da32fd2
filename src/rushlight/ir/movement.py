"""Moving elements about: padding, joining, looking up and overwriting."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

import numpy as np

from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import InputError, ShapeError
from rushlight.core.expr import Shape, Size
from rushlight.ir.elementwise import apply, cast, result_type
from rushlight.ir.graph import Live, Number, Primitive, Type, Value
from rushlight.ir.leaves import full, iota, is_empty
from rushlight.ir.tracing import require_equal, require_le
from rushlight.ir.views import axis_of, layout, move_axis, narrow, permute, reshape, strided

# Longer joins become trees, which the scheduler can cut where a kernel would bind too many buffers.
_WIDEST_CONCAT = 4


@dataclass(frozen=True)
class Pad(Primitive):
    """The first operand, with the second (0-d) before, after and between its elements on each axis."""

    inlines = True
    before: Shape
    after: Shape
    spacing: tuple[int, ...]
    """How far apart the operand's elements land: 1 leaves no gaps."""

    def infer(self, *inputs: Value) -> Type:
        axes = zip(inputs[0].shape, self.before, self.after, self.spacing, strict=True)
        return Type(tuple(b + (size - 1) * step + 1 + a for size, b, a, step in axes), inputs[0].dtype)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        x, filler = arrays
        spans = [(size - 1) * step + 1 for size, step in zip(x.shape, self.spacing, strict=True)]
        spread = np.full(spans, filler)
        spread[tuple(slice(None, None, step) for step in self.spacing)] = x
        widths = [(live(b), live(a)) for b, a in zip(self.before, self.after, strict=True)]
        return np.pad(spread, widths, constant_values=filler)


@dataclass(frozen=True)
class Concat(Primitive):
    inlines = True
    axis: int

    def infer(self, *inputs: Value) -> Type:
        shape = list(inputs[0].shape)
        shape[self.axis] = sum(x.shape[self.axis] for x in inputs)
        return Type(tuple(shape), inputs[0].dtype)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        return np.concatenate(arrays, self.axis)


@dataclass(frozen=True)
class Take(Primitive):
    """`table[positions]` along the first axis. A position out of range fails the call."""

    inlines = True
    checked: bool = True
    """False where the positions are within range by construction, which spares the fault buffer."""

    def infer(self, *inputs: Value) -> Type:
        table, positions = inputs
        if not table.rank or not positions.dtype.is_integer:
            raise ShapeError(f"cannot index {table} with {positions}")
        return Type(positions.shape + table.shape[1:], table.dtype)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        table, positions = arrays
        if np.any((positions < 0) | (positions >= len(table))):
            raise InputError("an index is out of range")
        return np.asarray(table[positions])


@dataclass(frozen=True)
class Write(Primitive):
    """The first operand with the second written over it from `start` along `axis`, in place if possible."""

    overwrites: ClassVar[Mapping[int, int]] = {0: 0}
    axis: int
    start: Size

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].type

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        result, start = arrays[0].copy(), live(self.start)
        update = np.moveaxis(arrays[1], self.axis, 0)
        np.moveaxis(result, self.axis, 0)[start : start + len(update)] = update
        return result


@dataclass(frozen=True)
class Copy(Primitive):
    """Its operand, in a buffer of its own."""

    identity: object = field(default_factory=object, repr=False)
    """Keeps two copies of one value from being merged."""

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].type

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        return arrays[0]


def pad(
    x: Value,
    before: Sequence[Size],
    after: Sequence[Size],
    value: Number = 0,
    spacing: Sequence[int] | None = None,
) -> Value:
    """Pad every axis. A negative amount crops."""
    op = Pad(
        tuple(expr.maximum(size, 0) for size in before),
        tuple(expr.maximum(size, 0) for size in after),
        tuple(spacing or [1] * x.rank),
    )
    if any(size != 0 for size in op.before + op.after) or any(step != 1 for step in op.spacing):
        padded = op(x, full((), value, x.dtype))
        x = full(padded.shape, value, x.dtype) if is_empty(x) else padded
    for axis, (b, a) in enumerate(zip(before, after, strict=True)):
        start, cut = op.before[axis] - b, op.after[axis] - a
        require_le(start + cut, x.shape[axis], "cannot crop {left} elements from an axis of {right}")
        x = narrow(x, axis, start, x.shape[axis] - start - cut)
    return x


def concat(values: Sequence[Value], axis: int) -> Value:
    first, dtype = values[0], result_type(*values)
    axis = axis_of(first, axis)
    parts = [cast(_matching(x, first, axis, "joined tensors"), dtype) for x in values]
    parts = [x for x in parts if x.shape[axis] != 0] or parts[:1]
    while len(parts) > 1:
        groups = [parts[i : i + _WIDEST_CONCAT] for i in range(0, len(parts), _WIDEST_CONCAT)]
        parts = [Concat(axis)(*group) if len(group) > 1 else group[0] for group in groups]
    return parts[0]


def take(table: Value, positions: Value, axis: int = 0, *, checked: bool = True) -> Value:
    """`table` with one of its axes replaced by the axes of `positions`."""
    axis = axis_of(table, axis)
    taken = Take(checked)(move_axis(table, axis, 0), positions)
    if is_empty(taken):
        taken = full(taken.shape, 0, taken.dtype)
    picked, others = list(range(positions.rank)), list(range(positions.rank, taken.rank))
    return permute(taken, others[:axis] + picked + others[axis:])


def take_along(x: Value, axis: int, positions: Value, *, checked: bool = True) -> Value:
    """For each of `positions`, the element of `x` at the same coordinates but for that one on `axis`."""
    return take(reshape(x, [x.numel]), places_along(x, axis, positions, checked=checked), checked=False)


def places_along(x: Value, axis: int, positions: Value, *, checked: bool = True) -> Value:
    """The row-major positions of the elements that `take_along` reads."""
    axis = axis_of(x, axis)
    shape, extents = x.shape or (1,), positions.shape or (1,)
    if len(shape) != len(extents):
        raise ShapeError(f"the indices {positions} must have the same rank as {x}")
    coordinates = [coordinate(extents, other) for other in range(len(shape))]
    coordinates[axis] = checked_index(positions, shape[axis]) if checked else positions
    for other in set(range(len(shape))) - {axis}:
        require_le(extents[other], shape[other], f"axis {other} has {{left}} indices for {{right}} elements")
    return reshape(join_coordinates(coordinates, shape), positions.shape)


def coordinate(shape: Sequence[Size], axis: int) -> Value:
    """Each element's position on one axis, in a shape that broadcasts to `shape`."""
    return reshape(iota(shape[axis]), [size if other == axis else 1 for other, size in enumerate(shape)])


def as_indices(positions: Value) -> Value:
    """Integers in a type that can also hold any size."""
    if not positions.dtype.is_integer:
        raise ShapeError(f"indices must be integers, not {positions}")
    return positions if positions.dtype.bits >= 32 else cast(positions, DType.I32)


def checked_index(positions: Value, size: Size) -> Value:
    """`positions`, of which one outside `range(size)` fails the call."""
    return apply("checked_index", as_indices(positions), size)


def join_coordinates(coordinates: Sequence[Value], shape: Sequence[Size]) -> Value:
    """Row-major positions. The coordinates are within `shape`, so int32 holds them with no check."""
    position = cast(coordinates[0], DType.I32)
    for inner, size in zip(coordinates[1:], shape[1:], strict=True):
        position = position * size + cast(inner, DType.I32)
    return position


def write(cache: Value, update: Value, axis: int, start: Size) -> Value:
    """A cache with `update` written into it. The host checks that it fits before anything is written."""
    _require_room(cache.shape[axis], start, update.shape[axis])
    return overwrite(cache, update, axis, start)


def overwrite(x: Value, update: Value, axis: int, start: Size) -> Value:
    """`x` with `update` written over it from `start` along an axis. The caller keeps it within bounds."""
    update = _matching(update, x, axis, "a tensor and its update")
    return x if is_empty(update) else Write(axis, start)(x, update)


def positions(table: Value, axis: int, start: Size, count: Size) -> Value:
    """`count` positions of a cache or a rotary table, which the host checks are there."""
    _require_room(table.shape[axis], start, count)
    # The minimum gives a count that depends on a position an upper bound to allocate by.
    return narrow(table, axis, start, expr.minimum(count, table.shape[axis]))


def _require_room(capacity: Size, start: Size, count: Size) -> None:
    require_le(0, start, "a cache position cannot be negative")
    require_le(
        start + count,
        capacity,
        "the cache is full: this call needs {left} positions and the context holds {right}; "
        "start again from position 0, or use a longer context",
    )


def _matching(x: Value, other: Value, axis: int, what: str) -> Value:
    """`x`, with its sizes spelled as `other`'s on every axis but one."""
    if x.rank != other.rank or not x.rank:
        raise ShapeError(f"{what} must have the same rank, at least 1, but are {other} and {x}")
    shape = (*other.shape[:axis], x.shape[axis], *other.shape[axis + 1 :])
    for a, b in zip(x.shape, shape, strict=True):
        require_equal(a, b, f"the other sizes of {what}")
    base, view = layout(x)
    return strided(base, shape, view.strides, view.offset)
