"""Images at other resolutions and places: interpolation, grid sampling and pixel shuffles."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from fractions import Fraction
from functools import partial
from typing import NamedTuple

import numpy as np

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import ShapeError, UnsupportedError
from rushlight.core.expr import Size
from rushlight.ir import Operand, Value
from rushlight.ir.quantization import clamp
from rushlight.ops.registry import lowers
from rushlight.ops.windows import along, gathered

# ATen's numbers for what lies beyond an image. 1 repeats the border.
_ZEROS, _REFLECTION = 0, 2
_LONGEST_CHECKED_AXIS = 1 << 22
# Up to this height plus width, PyTorch's `nearest` ignores a factor that keeps or doubles an axis's length.
_SMALL_IMAGE = 128


class Filter(NamedTuple):
    """How neighbours are mixed: how many along an axis, and the weight of one at some distance."""

    taps: int
    weight: Callable[[Value], Value]


def _tent(distance: Value) -> Value:
    return ir.apply("maximum", 1 - distance, 0)


def _cubic(distance: Value, a: float) -> Value:
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    far = (((distance - 5) * distance + 8) * distance - 4) * a
    return ir.where(distance <= 1, near, ir.where(distance < 2, far, 0))


_LINEAR = Filter(2, _tent)
_CUBIC = Filter(4, partial(_cubic, a=-0.75))
_ANTIALIASED_CUBIC = Filter(4, partial(_cubic, a=-0.5))


class Resize(NamedTuple):
    """One axis of an interpolation."""

    axis: int
    old: Size
    new: Size
    factor: float | None

    def step(self, align_corners: bool = False) -> Operand:
        """How far apart neighbouring results lie in the input."""
        if align_corners:
            return _ratio((self.old - 1) * expr.minimum(self.new - 1, 1), expr.maximum(self.new - 1, 1))
        return 1 / self.factor if self.factor else _ratio(self.old, self.new)


@lowers("aten.upsample_nearest1d.vec", "aten.upsample_nearest2d.vec", "aten.upsample_nearest3d.vec")
def upsample_nearest(x: Value, sizes: Sequence[Size] | None, factors: Sequence[float] | None) -> Value:
    return _nearest(x, _resizes(x, sizes, factors), 0.0)


@lowers(*(f"aten._upsample_nearest_exact{rank}d.vec" for rank in (1, 2, 3)))
def upsample_nearest_exact(x: Value, sizes: Sequence[Size] | None, factors: Sequence[float] | None) -> Value:
    return _nearest(x, _resizes(x, sizes, factors), 0.5)


@lowers("aten.upsample_linear1d.vec", "aten.upsample_bilinear2d.vec", "aten.upsample_trilinear3d.vec")
def upsample_linear(
    x: Value, sizes: Sequence[Size] | None, align_corners: bool, factors: Sequence[float] | None
) -> Value:
    return _interpolate(x, _resizes(x, sizes, factors), align_corners, _LINEAR)


@lowers("aten.upsample_bicubic2d.vec")
def upsample_cubic(
    x: Value, sizes: Sequence[Size] | None, align_corners: bool, factors: Sequence[float] | None
) -> Value:
    return _interpolate(x, _resizes(x, sizes, factors), align_corners, _CUBIC)


@lowers("aten._upsample_bilinear2d_aa")
def antialiased_linear(x: Value, sizes: Sequence[Size], align_corners: bool, *factors: float | None) -> Value:
    return _antialiased(x, _resizes(x, sizes, factors), align_corners, _LINEAR)


@lowers("aten._upsample_bicubic2d_aa")
def antialiased_cubic(x: Value, sizes: Sequence[Size], align_corners: bool, *factors: float | None) -> Value:
    return _antialiased(x, _resizes(x, sizes, factors), align_corners, _ANTIALIASED_CUBIC)


@lowers("aten.grid_sampler_2d", "aten.grid_sampler_3d")
def grid_sampler(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    sizes, spatial = x.shape[2:], x.rank - 2
    if grid.rank != x.rank or grid.shape[-1] != spatial:
        raise ShapeError(f"cannot sample {x} at the grid {grid}")
    ir.require_le(1, expr.product(sizes), "cannot sample an empty image")
    mixer = {0: _LINEAR, 1: None, 2: _CUBIC}[mode]
    rank, tap_axes = x.rank + spatial, range(x.rank, x.rank + spatial)
    positions, weights = [], []
    for axis, size in enumerate(sizes):
        place = ir.widen(ir.select(grid, -1, spatial - 1 - axis)) + 1
        place = place / 2 * (size - 1) if align_corners else (place * size - 1) / 2
        place = along(place, [0, *range(2, x.rank)], rank)
        confine = partial(_confined, size=size, padding=padding, align_corners=align_corners)
        if mixer is None:
            positions.append(ir.apply("round", confine(place)))
            continue
        # A cubic filter's taps are brought back inside one by one; for the others it is their centre.
        taps, weight = _taps(place if mixer is _CUBIC else confine(place), tap_axes[axis], mixer)
        positions.append(confine(taps) if mixer is _CUBIC else taps)
        weights.append(weight)
    values = gathered(x, [_inside(taps, size) for taps, size in zip(positions, sizes, strict=True)])
    for taps, size in zip(positions, sizes, strict=True):
        values = ir.where((taps >= 0) & (taps < size), values, 0)
    return _mixed(values, weights, tap_axes) if weights else ir.reshape(values, values.shape[: x.rank])


@lowers("aten.pixel_shuffle")
def pixel_shuffle(x: Value, factor: int) -> Value:
    *outer, channels, height, width = x.shape
    planes = channels // factor**2
    split = ir.reshape(x, (expr.product(outer) * planes, factor, factor, height, width))
    return ir.reshape(ir.permute(split, (0, 3, 1, 4, 2)), (*outer, planes, height * factor, width * factor))


@lowers("aten.pixel_unshuffle")
def pixel_unshuffle(x: Value, factor: int) -> Value:
    *outer, channels, height, width = x.shape
    rows, columns = height // factor, width // factor
    split = ir.reshape(x, (expr.product(outer) * channels, rows, factor, columns, factor))
    return ir.reshape(ir.permute(split, (0, 2, 4, 1, 3)), (*outer, channels * factor**2, rows, columns))


@lowers("et_vk.grid_priors")
def grid_priors(x: Value, stride: int, offset: float) -> Value:
    """Each pixel's column and row, in the image that `x` is a feature map of."""
    height, width = x.shape[-2:]
    places = ir.where(ir.iota(2) < 1, *(ir.coordinate((height, width, 2), axis) for axis in (1, 0)))
    return ir.reshape((places + offset) * stride, (height * width, 2))


def _resizes(x: Value, sizes: Sequence[Size] | None, factors: Sequence[float | None] | None) -> list[Resize]:
    given = factors or [None] * (x.rank - 2)
    if not sizes:
        sizes = [_scaled(size, factor or 0) for size, factor in zip(x.shape[2:], given, strict=True)]
    for size in (*x.shape[2:], *sizes):
        ir.require_le(1, size, "cannot interpolate from or to an empty axis")
    return [Resize(*axis) for axis in zip(range(2, x.rank), x.shape[2:], sizes, given, strict=True)]


def _scaled(size: Size, factor: float) -> Size:
    """`floor(size * factor)` in float64, as an integer expression that agrees at every size in bounds."""
    if isinstance(size, int):
        return math.floor(size * factor)
    ratio = Fraction(factor).limit_denominator(1 << 12)
    if ratio != factor and not _floors_alike(factor, ratio, expr.upper(size)):
        raise UnsupportedError(f"a dynamic axis cannot be scaled by {factor}; pass the size instead")
    return size * ratio.numerator // ratio.denominator


def _floors_alike(factor: float, ratio: Fraction, largest: int) -> bool:
    if largest > _LONGEST_CHECKED_AXIS:
        return False
    sizes = np.arange(largest + 1)
    return np.array_equal(np.floor(sizes * factor), sizes * ratio.numerator // ratio.denominator)


def _ratio(a: Size, b: Size) -> Operand:
    """`a / b` as the host rounds it. A GPU's quotient may be a little short, and name the wrong pixel."""
    if isinstance(a, int) and isinstance(b, int):
        return a / b
    if isinstance(whole := expr.exact_quotient(a, b), int):
        return float(whole)
    shift = 1 << min(16, 30 - expr.upper(a).bit_length())
    high, rest, divisor = (ir.full((), size, DType.F32) for size in (a * shift // b, a * shift % b, b))
    return (high + rest / divisor) * (1 / shift)


def _places(resize: Resize, offset: float, align_corners: bool = False) -> Value:
    return (ir.iota(resize.new) + offset) * resize.step(align_corners)


def _nearest(x: Value, resizes: Sequence[Resize], offset: float) -> Value:
    repeats = [expr.exact_quotient(r.new, r.old) for r in resizes]
    if all(n in (1, 2, 4, 8) and r.factor in (None, n) for n, r in zip(repeats, resizes, strict=True)):
        # These steps are exact in f32, so each pixel is simply repeated.
        split = [size for r in resizes for size in (r.old, r.new // r.old)]
        spread = along(x, [0, 1, *range(2, 2 + len(split), 2)], 2 + len(split))
        shape = (*x.shape[:2], *(r.new for r in resizes))
        return ir.reshape(ir.broadcast_to(spread, (*x.shape[:2], *split)), shape)
    sources = [_inside(_places(r, offset), r.old) for r in resizes]
    if offset == 0 and len(resizes) == 2:
        is_small = ir.apply("le", resizes[0].new + resizes[1].new, _SMALL_IMAGE)
        for axis, r in enumerate(resizes):
            if r.factor and r.factor % 1:
                kept, doubled = (is_small & ir.apply("eq", r.new, n * r.old) for n in (1, 2))
                places = ir.iota(r.new)
                sources[axis] = ir.where(kept, places, ir.where(doubled, places // 2, sources[axis]))
    return gathered(x, [along(source, [r.axis], x.rank) for source, r in zip(sources, resizes, strict=True)])


def _interpolate(x: Value, resizes: Sequence[Resize], align_corners: bool, mixer: Filter) -> Value:
    if not x.dtype.is_float and len(resizes) > 1:
        # PyTorch makes pixels again after each axis, which cuts off a cubic filter's overshoot.
        wider = _interpolate(x, resizes[-1:], align_corners, mixer)
        return _interpolate(wider, resizes[:-1], align_corners, mixer)
    rank = x.rank + len(resizes)
    positions = [along(ir.iota(size), [axis], rank) for axis, size in enumerate(x.shape)]
    weights = []
    for tap_axis, resize in enumerate(resizes, x.rank):
        places = _places(resize, 0.0, True) if align_corners else _places(resize, 0.5) - 0.5
        if mixer is _LINEAR and resize.factor:  # PyTorch copies an axis that its factor leaves as long.
            places = ir.where(ir.apply("eq", resize.old, resize.new), ir.iota(resize.new), places)
        taps, weight = _taps(along(places, [resize.axis], rank), tap_axis, mixer)
        positions[resize.axis] = _inside(taps, resize.old)
        weights.append(weight)
    return _as_pixels(_mixed(gathered(x, positions[2:]), weights, range(x.rank, rank)), x.dtype)


def _antialiased(x: Value, resizes: Sequence[Resize], align_corners: bool, mixer: Filter) -> Value:
    """One axis at a time. To shrink, the filter is stretched over as many more pixels."""
    y = x
    for resize in reversed(resizes):
        step, rank = resize.step(align_corners), x.rank + 1
        stretch = ir.apply("maximum", step, 1.0)
        centres = along(_places(resize, 0.5, align_corners), [resize.axis], rank)
        # A dynamic step has no number yet, but it is at most this ratio.
        bound = expr.ceildiv(resize.old, expr.maximum(resize.new - 1, 1))
        widest = max(math.ceil(step), 1) if isinstance(step, float) else bound
        count = expr.minimum(mixer.taps * widest + 1, resize.old)
        first = ir.apply("maximum", ir.apply("floor", centres - stretch * (mixer.taps / 2) + 0.5), 0)
        taps = first + along(ir.iota(count), [x.rank], rank)
        weight = mixer.weight(ir.apply("abs", (taps + 0.5 - centres) / stretch))
        weight = ir.where(taps < resize.old, weight, 0)
        positions = [along(ir.iota(size), [axis], rank) for axis, size in enumerate(y.shape)]
        positions[resize.axis] = _inside(taps, resize.old)
        values = ir.where(ir.apply("eq", weight, 0), 0, gathered(y, positions[2:]))
        y = _as_pixels(_mixed(values, [weight], [x.rank]) / ir.reduce("sum", weight, [x.rank]), x.dtype)
    return y


def _taps(places: Value, axis: int, mixer: Filter) -> tuple[Value, Value]:
    """The whole coordinates around each place, along a new `axis` of size 1, and their weights."""
    offsets = along(ir.iota(mixer.taps) - (mixer.taps // 2 - 1), [axis], places.rank)
    taps = ir.apply("floor", places) + offsets
    return taps, mixer.weight(ir.apply("abs", places - taps))


def _mixed(values: Value, weights: Sequence[Value], axes: Sequence[int]) -> Value:
    values = ir.widen(values)
    for weight in weights:
        values = values * weight
    return ir.reduce("sum", values, axes)


def _inside(places: Value, size: Size) -> Value:
    """The pixel that holds each place, or the nearest. The integer is clamped too, for a NaN's sake."""
    return clamp(ir.cast(clamp(places, 0, size), DType.I32), 0, size - 1)


def _confined(places: Value, size: Size, padding: int, align_corners: bool) -> Value:
    if padding == _REFLECTION:
        edge, span = (0.0, expr.maximum(size - 1, 1)) if align_corners else (0.5, size)
        places = span - ir.apply("abs", ir.apply("abs", places + edge) % (2 * span) - span) - edge
    return places if padding == _ZEROS else clamp(places, 0, size - 1)


def _as_pixels(y: Value, dtype: DType) -> Value:
    if dtype.is_float:
        return y
    limits = np.iinfo(dtype.numpy)
    return ir.cast(clamp(ir.apply("floor", y + 0.5), int(limits.min), int(limits.max)), dtype)
