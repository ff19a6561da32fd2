"""Convolution, as the product of a weight with a view of the input's patches."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import ShapeError
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ir.views import dense_strides
from rushlight.ops.registry import lowers
from rushlight.ops.windows import Slide, along, per_axis, slides, windows

# With fewer outputs a group, most of each tile of a product would be empty.
_FEWEST_TILED_OUTPUTS = 4


@lowers("aten.convolution")
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
) -> Value:
    if x.rank != weight.rank or x.rank < 3 or groups < 1 or not expr.divides(groups, weight.shape[0]):
        raise ShapeError(f"cannot convolve {x} with {weight} in {groups} groups")
    axes = slides(weight.shape[2:], stride, padding, dilation)
    if transposed:
        y = _scatter(x, weight, axes, per_axis(output_padding, len(axes)), groups)
    else:
        y = _correlate(x, weight, axes, groups)
    return y if bias is None else y + along(bias, [1], y.rank)


@lowers("et_vk.conv_with_clamp")
def conv_with_clamp(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    transposed: bool,
    output_padding: Sequence[int],
    groups: int,
    low: float | None,
    high: float | None,
) -> Value:
    y = convolution(x, weight, bias, stride, padding, dilation, transposed, output_padding, groups)
    # The exporter spells an open bound as an infinity, or as the largest number of some type.
    largest = float(np.finfo(np.float32).max)
    y = y if low is None or low <= -largest else ir.apply("maximum", y, low)
    return y if high is None or high >= largest else ir.apply("minimum", y, high)


@lowers("aten.im2col")
def im2col(
    x: Value, kernel: Sequence[int], dilation: Sequence[int], padding: Sequence[int], stride: Sequence[int]
) -> Value:
    patches = windows(x, slides(per_axis(kernel, 2), stride, padding, dilation))
    depth, places = expr.product(patches.shape[-5:-2]), expr.product(patches.shape[-2:])
    return ir.reshape(patches, [*x.shape[:-3], depth, places])


@lowers("aten.col2im")
def col2im(
    x: Value,
    sizes: Sequence[Size],
    kernel: Sequence[int],
    dilation: Sequence[int],
    padding: Sequence[int],
    stride: Sequence[int],
) -> Value:
    """Each tap's plane is spread out by the stride and shifted by the tap's place. The planes are summed."""
    taps = per_axis(kernel, 2)
    axes = slides(taps, stride, padding, dilation)
    outer = [*x.shape[:-2], x.shape[-2] // expr.product(taps)]
    counts = [axis.places(size) for axis, size in zip(axes, sizes, strict=True)]
    planes = ir.reshape(x, [expr.product(outer), *taps, *counts])
    before = [axis.span - 1 - axis.before for axis in axes]
    after = [size + a.before - (n - 1) * a.stride - 1 for a, size, n in zip(axes, sizes, counts, strict=True)]
    spread = ir.pad(planes, [0, 0, 0, *before], [0, 0, 0, *after], 0, [1, 1, 1, *(a.stride for a in axes)])
    steps = dense_strides(spread.shape)
    shifts = [steps[1 + i] - axis.dilation * steps[3 + i] for i, axis in enumerate(axes)]
    start = sum((axis.span - 1) * steps[3 + i] for i, axis in enumerate(axes))
    terms = ir.strided(spread, [spread.shape[0], *taps, *sizes], [steps[0], *shifts, *steps[3:]], start)
    return ir.reshape(ir.reduce("sum", terms, [1, 2]), [*outer, *sizes])


def _correlate(x: Value, weight: Value, axes: Sequence[Slide], groups: int) -> Value:
    ir.require_equal(x.shape[1], weight.shape[1] * groups, "the input channels and those of the weight")
    patches = windows(x, axes)
    batch, places = x.shape[0], patches.shape[x.rank :]
    outputs, depth = weight.shape[0] // groups, expr.product(weight.shape[1:])
    filters = ir.reshape(weight, (groups, outputs, depth))
    patches = ir.reshape(patches, (batch, groups, depth, expr.product(places)))
    if groups > 1 and expr.upper(outputs) < _FEWEST_TILED_OUTPUTS:
        # With the summed axis first, neighbouring threads take neighbouring pixels.
        pixels = ir.unsqueeze(ir.move_axis(patches, 2, 0), 3)
        factors = along(ir.move_axis(filters, 2, 0), [0, 2, 3], 5)
        wide = DType.F32 if x.dtype.is_float else x.dtype
        y = ir.reduce("sum", ir.cast(pixels, wide) * factors, [0])
    else:
        y = ir.matmul(filters, patches)
    return ir.reshape(y, (batch, weight.shape[0], *places))


def _scatter(x: Value, weight: Value, axes: Sequence[Slide], extra: Sequence[int], groups: int) -> Value:
    """A transposed convolution, without multiplying the zeros that its stride would put between inputs.

    Outputs a whole stride apart use the same taps. So each phase of the stride is an ordinary convolution
    with a share of the taps, and the phases are interleaved afterwards.
    """
    rank, (inputs, outputs) = len(axes), weight.shape[:2]
    inner = [_phase_slide(axis, more) for axis, more in zip(axes, extra, strict=True)]
    spacing = [axis.dilation // phase.dilation for axis, phase in zip(axes, inner, strict=True)]
    slack = [p.taps * a.stride - (a.taps - 1) * s - 1 for a, p, s in zip(axes, inner, spacing, strict=True)]
    whole = ir.pad(weight, [0] * weight.rank, [0, 0, *slack], 0, [1, 1, *spacing])
    split = [size for axis, phase in zip(axes, inner, strict=True) for size in (phase.taps, axis.stride)]
    filters = ir.reshape(whole, (groups, inputs // groups, outputs, *split))
    taps = range(3, filters.rank, 2)
    for tap in taps:
        filters = ir.flip(filters, tap)
    filters = ir.permute(filters, (0, 2, *(tap + 1 for tap in taps), 1, *taps))
    filters = ir.reshape(filters, (expr.product(filters.shape[: 2 + rank]), *filters.shape[2 + rank :]))

    y = _correlate(x, filters, inner, groups)
    outer, places = (x.shape[0], groups * outputs), y.shape[2:]
    y = ir.reshape(y, (*outer, *(axis.stride for axis in axes), *places))
    y = ir.permute(y, (0, 1, *(2 + i + half for i in range(rank) for half in (rank, 0))))
    y = ir.reshape(y, (*outer, *(count * axis.stride for count, axis in zip(places, axes, strict=True))))
    for i, (axis, size, more) in enumerate(zip(axes, x.shape[2:], extra, strict=True)):
        length = (size - 1) * axis.stride + axis.span - 2 * axis.before + more
        ir.require_le(1, length, "a transposed convolution's padding leaves nothing of its result")
        y = ir.narrow(y, 2 + i, axis.before % axis.stride, length)
    return y


def _phase_slide(axis: Slide, extra: int) -> Slide:
    """The window of one phase, padded to give just the strides that the result touches."""
    reach = expr.ceildiv(axis.span, axis.stride)
    before = reach - 1 - axis.before // axis.stride
    after = expr.ceildiv(axis.span - axis.before + extra, axis.stride) - 1
    if axis.stride == 1:
        return Slide(axis.taps, 1, axis.dilation, before, after)
    return Slide(reach, 1, 1, before, after)
