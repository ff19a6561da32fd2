"""Neighbourhoods along a tensor's last axes, which convolution, pooling and resampling all sum or compare."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from rushlight import ir
from rushlight.core import expr
from rushlight.core.errors import ShapeError
from rushlight.core.expr import Size
from rushlight.ir import Number, Value
from rushlight.ir.movement import join_coordinates
from rushlight.ir.views import dense_strides


class Slide(NamedTuple):
    """How a window moves along one axis. Negative padding crops."""

    taps: Size
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def span(self) -> Size:
        return (self.taps - 1) * self.dilation + 1

    def places(self, size: Size) -> Size:
        """How many windows fit along an axis of `size`."""
        padded = self.before + size + self.after
        ir.require_le(self.span, padded, "a window of {left} does not fit a padded axis of {right}")
        return expr.quotient(padded - self.span + self.stride, self.stride)


def per_axis(option: Sequence[int] | int, axes: int) -> list[int]:
    """An option that may be given once for all axes."""
    values = [option] if isinstance(option, int) else list(option)
    if len(values) not in (1, axes):
        raise ShapeError(f"{values} does not give one number for each of {axes} axes")
    return values * (axes // len(values))


def slides(
    kernel: Sequence[Size], stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int]
) -> list[Slide]:
    """PyTorch's options, which pad both ends alike."""
    options = [per_axis(option, len(kernel)) for option in (stride, dilation, padding, padding)]
    if min(options[0] + options[1]) < 1:
        raise ShapeError(f"the stride {stride} and the dilation {dilation} must be positive")
    return [Slide(*axis) for axis in zip(kernel, *options, strict=True)]


def windows(x: Value, axes: Sequence[Slide], filler: Number = 0) -> Value:
    """`[..., *sizes]` seen as `[..., *taps, *windows]`. Nothing is copied, not even to pad."""
    lead = leading_axes(x, len(axes))
    counts = [axis.places(size) for axis, size in zip(axes, x.shape[lead:], strict=True)]
    padded = ir.pad(x, [0] * lead + [a.before for a in axes], [0] * lead + [a.after for a in axes], filler)
    steps = dense_strides(padded.shape)
    within = [axis.dilation * step for axis, step in zip(axes, steps[lead:], strict=True)]
    between = [axis.stride * step for axis, step in zip(axes, steps[lead:], strict=True)]
    shape = [*x.shape[:lead], *(axis.taps for axis in axes), *counts]
    return ir.strided(padded, shape, [*steps[:lead], *within, *between])


def gathered(x: Value, positions: Sequence[Value]) -> Value:
    """`x[..., *positions]`, which the caller keeps within bounds.

    The positions share a rank, and their first axes broadcast with the axes of `x` that they leave alone.
    """
    lead = leading_axes(x, len(positions))
    planes = ir.reshape(ir.iota(expr.product(x.shape[:lead])), x.shape[:lead])
    flat = along(planes, range(lead), positions[0].rank)
    # At full size from the start, no partial sum lies under a broadcast, where it would get a buffer.
    flat = ir.broadcast_to(flat, ir.broadcast_shapes(flat.shape, *(p.shape for p in positions)))
    flat = join_coordinates([flat, *positions], (planes.numel, *x.shape[lead:]))
    return ir.take(ir.reshape(x, [x.numel]), flat, checked=False)


def along(x: Value, axes: Sequence[int], rank: int) -> Value:
    """`x` with its axes at `axes`, which ascend, and axes of size 1 around them."""
    sizes = dict(zip(axes, x.shape, strict=True))
    return ir.reshape(x, [sizes.get(axis, 1) for axis in range(rank)])


def leading_axes(x: Value, spatial: int) -> int:
    if x.rank < spatial:
        raise ShapeError(f"{x} does not have {spatial} spatial axes")
    return x.rank - spatial
