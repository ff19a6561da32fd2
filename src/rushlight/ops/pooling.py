"""Maxima and averages over windows: sliding ones, and adaptive ones that cut an axis into so many parts."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir import Number, Operand, Value
from rushlight.ir.movement import join_coordinates
from rushlight.ops.registry import lowers
from rushlight.ops.windows import Slide, along, gathered, leading_axes, per_axis, slides, windows


def _max_pool_of_rank(rank: int, *, indices: bool) -> Callable[..., list[Value]]:
    def lowering(
        x: Value,
        kernel: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        dilation: Sequence[int] = (1,),
        ceil_mode: bool = False,
    ) -> list[Value]:
        results = _max_pool(x, _sliding(per_axis(kernel, rank), stride, padding, dilation, ceil_mode))
        return results if indices else results[:1]

    return lowering


def _avg_pool_of_rank(rank: int) -> Callable[..., Value]:
    def lowering(
        x: Value,
        kernel: Sequence[int],
        stride: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        ceil_mode: bool = False,
        count_padding: bool = True,
        divisor: int | None = None,
    ) -> Value:
        axes = _sliding(per_axis(kernel, rank), stride, padding, (1,), ceil_mode)
        return _avg_pool(x, axes, count_padding, divisor)

    return lowering


# A list of one number serves every axis, so only an op's name tells how many axes it pools.
for _rank in (2, 3):
    lowers(f"aten.max_pool{_rank}d_with_indices")(_max_pool_of_rank(_rank, indices=True))
    lowers(f"aten.avg_pool{_rank}d")(_avg_pool_of_rank(_rank))
lowers("aten.max_pool2d")(_max_pool_of_rank(2, indices=False))


@lowers("aten._adaptive_avg_pool2d", "aten._adaptive_avg_pool3d")
def adaptive_avg_pool(x: Value, sizes: Sequence[Size]) -> Value:
    lead = leading_axes(x, len(sizes))
    if all(size == 1 for size in sizes):
        return ir.mean(x, range(lead, x.rank), keep=True)
    values, parts = _adaptive_windows(x, sizes)
    count: Operand = 1
    for axis, (start, stop) in enumerate(parts, lead):
        within = ir.coordinate(values.shape, axis)
        values = ir.where(within < along(stop - start, [axis + len(sizes)], values.rank), values, 0)
        count = along(stop - start, [axis], x.rank) * count
    return ir.reduce("sum", ir.widen(values), range(lead, x.rank)) / count


@lowers("aten.adaptive_max_pool2d", "aten.adaptive_max_pool3d")
def adaptive_max_pool(x: Value, sizes: Sequence[Size]) -> list[Value]:
    values, parts = _adaptive_windows(x, sizes)
    largest, taps = _largest(values, len(sizes))
    lead = x.rank - len(sizes)
    starts = [along(start, [axis], x.rank) for axis, (start, _) in enumerate(parts, lead)]
    coordinates = [start + tap for start, tap in zip(starts, taps, strict=True)]
    return [largest, join_coordinates(coordinates, x.shape[lead:])]


def _sliding(
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    ceil_mode: bool,
) -> list[Slide]:
    axes = slides(kernel, stride or kernel, padding, dilation)
    if not ceil_mode:
        return axes
    # Enough more padding for a last, partial window, unless that would start beyond the input.
    return [a._replace(after=expr.minimum(a.after + a.stride - 1, a.span - 1)) for a in axes]


def _pooled_windows(x: Value, axes: Sequence[Slide], filler: Number) -> Value:
    """A window may be far larger than the input. Taps that only ever see padding are left out."""
    trimmed = []
    for axis, size in zip(axes, x.shape[leading_axes(x, len(axes)) :], strict=True):
        reaching = expr.ceildiv(expr.upper(axis.before + size), axis.dilation)
        taps = expr.minimum(axis.taps, expr.maximum(reaching, 1))
        trimmed.append(axis._replace(taps=taps, after=axis.after - (axis.taps - taps) * axis.dilation))
    return windows(x, trimmed, filler)


def _max_pool(x: Value, axes: Sequence[Slide]) -> list[Value]:
    largest, taps = _largest(_pooled_windows(x, axes, _lowest(x.dtype)), len(axes))
    coordinates = []
    for at, (axis, tap) in enumerate(zip(axes, taps, strict=True), x.rank - len(axes)):
        place = _starts(largest, at, axis) + tap * axis.dilation
        # The padding ties with a window of nothing but the lowest number: take its first real element.
        coordinates.append(ir.where(place < 0, place % axis.dilation, place))
    return [largest, join_coordinates(coordinates, x.shape[-len(axes) :])]


def _avg_pool(x: Value, axes: Sequence[Slide], count_padding: bool, divisor: int | None) -> Value:
    lead = leading_axes(x, len(axes))
    wide = ir.widen(x) if x.dtype.is_float else x
    total = ir.reduce("sum", _pooled_windows(wide, axes, 0), range(lead, x.rank))
    count: Value | Size = 1
    for at, axis in enumerate(axes, lead):
        counted = axis.before if count_padding else 0
        if axis.before == axis.after == counted:
            count = count * axis.taps
        else:
            start = _starts(total, at, axis)
            stop = ir.apply("minimum", start + axis.taps, x.shape[at] + counted)
            count = (stop - ir.apply("maximum", start, -counted)) * count
    return ir.apply("div" if x.dtype.is_float else "trunc_divide", total, divisor or count)


def _starts(result: Value, at: int, axis: Slide) -> Value:
    return ir.coordinate(result.shape, at) * axis.stride - axis.before


def _adaptive_windows(x: Value, counts: Sequence[Size]) -> tuple[Value, list[tuple[Value, Value]]]:
    """`[..., *taps, *windows]`, where a short window repeats its last element; and each axis's bounds."""
    lead, rank = leading_axes(x, len(counts)), x.rank + len(counts)
    positions, parts = [], []
    for axis, count in enumerate(counts, lead):
        size = x.shape[axis]
        ir.require_le(1, size, "cannot pool an empty axis")
        start, stop = ir.iota(count) * size // count, ((ir.iota(count) + 1) * size + (count - 1)) // count
        longest = expr.exact_quotient(size, count)
        taps = ir.iota(expr.ceildiv(size, count) + 1 if longest is None else longest)
        first, last = (along(bound, [axis + len(counts)], rank) for bound in (start, stop - 1))
        positions.append(ir.apply("minimum", first + along(taps, [axis], rank), last))
        parts.append((start, stop))
    return gathered(x, positions), parts


def _largest(values: Value, spatial: int) -> tuple[Value, list[Value]]:
    """The maximum of each window of `[..., *taps, *windows]`, and its tap along each axis."""
    axes = range(values.rank - 2 * spatial, values.rank - spatial)
    winner = ir.cast(ir.reduce("argmax", values, axes), DType.I32)
    taps = [winner // expr.product(values.shape[a + 1 : axes.stop]) % values.shape[a] for a in axes]
    return ir.reduce("max", values, axes), taps


def _lowest(dtype: DType) -> Number:
    if dtype.is_integer:
        return max(int(np.iinfo(dtype.numpy).min), -(2**31))
    return -math.inf if dtype.is_float else False
