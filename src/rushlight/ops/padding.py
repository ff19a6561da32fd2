"""Padding. Each op lists two amounts an axis, from the last axis backwards, and a negative amount crops."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from rushlight import ir
from rushlight.core import expr
from rushlight.core.errors import ShapeError
from rushlight.core.expr import Size
from rushlight.ir import Number, Value
from rushlight.ops.registry import lowers


@lowers("aten.constant_pad_nd")
def constant_pad(x: Value, amounts: Sequence[Size], value: Number = 0) -> Value:
    before: list[Size] = [0] * x.rank
    after = list(before)
    for axis, first, last in _by_axis(x, amounts):
        before[axis], after[axis] = first, last
    return ir.pad(x, before, after, value)


@lowers("aten.reflection_pad1d", "aten.reflection_pad2d", "aten.reflection_pad3d")
def reflection_pad(x: Value, amounts: Sequence[Size]) -> Value:
    for axis, before, after in _by_axis(x, amounts):
        last = x.shape[axis] - 1
        widest = expr.maximum(before, after)
        ir.require_le(widest, last, "cannot reflect {left} elements where there are {right}")
        distance = ir.apply("abs", _unbounded(x, axis, before, after))
        x = ir.take(x, last - ir.apply("abs", distance - last), axis, checked=False)
    return x


@lowers("aten.replication_pad1d", "aten.replication_pad2d", "aten.replication_pad3d")
def replication_pad(x: Value, amounts: Sequence[Size]) -> Value:
    for axis, before, after in _by_axis(x, amounts):
        ir.require_le(1, x.shape[axis], "cannot replicate the edge of an empty axis")
        inside = ir.apply("maximum", _unbounded(x, axis, before, after), 0)
        x = ir.take(x, ir.apply("minimum", inside, x.shape[axis] - 1), axis, checked=False)
    return x


def _by_axis(x: Value, amounts: Sequence[Size]) -> Iterator[tuple[int, Size, Size]]:
    if len(amounts) % 2 or len(amounts) > 2 * x.rank:
        raise ShapeError(f"cannot pad {x} by {list(amounts)}")
    return zip(reversed(range(x.rank)), amounts[::2], amounts[1::2], strict=False)


def _unbounded(x: Value, axis: int, before: Size, after: Size) -> Value:
    """For each place on the padded axis, the position in `x` that it would have if `x` went on for ever."""
    size = before + x.shape[axis] + after
    ir.require_le(0, size, "padding crops more than its axis holds")
    return ir.iota(size) - before
