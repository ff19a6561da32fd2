"""The backward ops of convolution and pooling. Each input gathers from the windows that held it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from typing import NamedTuple

from rushlight import ir
from rushlight.core import expr
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ops.convolution import convolution
from rushlight.ops.registry import lowers
from rushlight.ops.windows import Slide, along, gathered, per_axis, slides, windows


@lowers("aten.convolution_backward")
def convolution_backward(
    dy: Value,
    x: Value,
    weight: Value,
    _bias_shape: object,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    _output_padding: Sequence[int],
    groups: int,
    _mask: object,
) -> list[Value]:
    """A convolution and its transpose are each other's gradients."""
    axes = slides(weight.shape[2:], stride, padding, dilation)
    sizes = zip(axes, x.shape[2:], dy.shape[2:], strict=True)
    missed = [size + 2 * axis.before - (count - 1) * axis.stride - axis.span for axis, size, count in sizes]
    # Adding the most that any size can miss keeps the options static.
    extra = [min(expr.upper(size), axis.stride - 1) for size, axis in zip(missed, axes, strict=True)]
    dx = convolution(dy, weight, None, stride, padding, dilation, not transposed, extra, groups)
    dweight = _filter_gradient(*((x, dy) if transposed else (dy, x)), axes, groups)
    dbias = ir.reduce("sum", ir.widen(dy), [0, *range(2, dy.rank)])
    return [_corner(dx, x.shape[2:]), ir.reshape(dweight, weight.shape), dbias]


def _filter_gradient(dy: Value, x: Value, axes: Sequence[Slide], groups: int) -> Value:
    batch, places = x.shape[0], expr.product(dy.shape[2:])
    outputs, depth = dy.shape[1] // groups, x.shape[1] // groups * expr.product(axis.taps for axis in axes)
    rows = ir.reshape(ir.widen(dy), (batch, groups, outputs, places))
    patches = ir.reshape(_corner(windows(ir.widen(x), axes), dy.shape[2:]), (batch, groups, depth, places))
    # A small filter gives few tiles a long sum. So each image gets its own, if those take little memory.
    if expr.upper(batch * groups * outputs * depth) <= expr.upper(x.numel + dy.numel):
        return ir.reduce("sum", ir.matmul(rows, ir.transpose(patches)), [0])
    rows, patches = (
        ir.reshape(ir.move_axis(v, 0, 2), (*v.shape[1:3], batch * places)) for v in (rows, patches)
    )
    return ir.matmul(rows, ir.transpose(patches))


def _corner(x: Value, sizes: Sequence[Size]) -> Value:
    """The start of each of the last axes."""
    for axis, size in enumerate(sizes, x.rank - len(sizes)):
        x = ir.narrow(x, axis, 0, size)
    return x


class _Holders(NamedTuple):
    """The windows along one axis that may hold each of its positions, as `[candidates, positions]`."""

    windows: Value
    holds: Value
    lengths: Value
    """What an average divides by."""


def _sliding(axis: Slide, size: Size, count: Size, *, count_padding: bool = True) -> _Holders:
    position = ir.iota(size)
    steps_back = ir.unsqueeze(ir.iota(expr.minimum(expr.ceildiv(axis.span, axis.stride), count)), 1)
    window = ir.apply("minimum", (position + axis.before) // axis.stride, count - 1) - steps_back
    start, margin = window * axis.stride - axis.before, axis.before if count_padding else 0
    length = ir.apply("minimum", start + axis.span, size + margin) - ir.apply("maximum", start, -margin)
    return _Holders(ir.apply("maximum", window, 0), (window >= 0) & (position < start + axis.span), length)


def _adaptive(size: Size, count: Size) -> _Holders:
    position = ir.iota(size)
    candidates = 1 if expr.exact_quotient(size, count) is not None else expr.ceildiv(count, size) + 1
    window = position * count // size + ir.unsqueeze(ir.iota(candidates), 1)
    start, stop = window * size // count, ((window + 1) * size + (count - 1)) // count
    holds = (window < count) & (start <= position)
    return _Holders(ir.apply("minimum", window, count - 1), holds, stop - start)


def _unpooled(
    dy: Value, x: Value, axes: Sequence[_Holders], *, winners: Value | None = None, divisor: int | None = None
) -> Value:
    """Each window's gradient goes to its winner, or else to all its elements in equal shares."""
    lead, rank = x.rank - len(axes), x.rank + len(axes)
    placed = [[along(v, [at, at + len(axes)], rank) for v in axis] for at, axis in enumerate(axes, lead)]
    places, holds, lengths = zip(*placed, strict=True)
    terms, is_held = gathered(ir.widen(dy), places), reduce(Value.__and__, holds)
    if winners is None:
        terms = terms / (divisor or reduce(Value.__mul__, lengths))
    else:
        own = ir.reshape(ir.iota(expr.product(x.shape[lead:])), x.shape[lead:])
        is_held = is_held & ir.apply("eq", gathered(winners, places), own)
    return ir.reduce("sum", ir.where(is_held, terms, 0.0), range(lead, x.rank))


def _max_pool_backward_of_rank(rank: int) -> Callable[..., Value]:
    def lowering(
        dy: Value,
        x: Value,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        dilation: Sequence[int],
        _ceil_mode: bool,
        winners: Value,
    ) -> Value:
        axes = slides(per_axis(kernel, rank), stride or kernel, padding, dilation)
        return _unpooled(dy, x, list(map(_sliding, axes, x.shape[-rank:], dy.shape[-rank:])), winners=winners)

    return lowering


def _avg_pool_backward_of_rank(rank: int) -> Callable[..., Value]:
    def lowering(
        dy: Value,
        x: Value,
        kernel: Sequence[int],
        stride: Sequence[int],
        padding: Sequence[int],
        _ceil_mode: bool,
        count_padding: bool,
        divisor: int | None,
    ) -> Value:
        axes = slides(per_axis(kernel, rank), stride or kernel, padding, (1,))
        sizes = zip(axes, x.shape[-rank:], dy.shape[-rank:], strict=True)
        holders = [_sliding(*each, count_padding=count_padding) for each in sizes]
        return _unpooled(dy, x, holders, divisor=divisor)

    return lowering


def _adaptive_pool_backward_of_rank(rank: int) -> Callable[..., Value]:
    def lowering(dy: Value, x: Value, winners: Value | None = None) -> Value:
        return _unpooled(dy, x, list(map(_adaptive, x.shape[-rank:], dy.shape[-rank:])), winners=winners)

    return lowering


for _rank in (2, 3):
    lowers(f"aten.max_pool{_rank}d_with_indices_backward")(_max_pool_backward_of_rank(_rank))
    lowers(f"aten.avg_pool{_rank}d_backward")(_avg_pool_backward_of_rank(_rank))
    lowers(f"aten._adaptive_avg_pool{_rank}d_backward")(_adaptive_pool_backward_of_rank(_rank))
    lowers(f"aten.adaptive_max_pool{_rank}d_backward")(_adaptive_pool_backward_of_rank(_rank))
