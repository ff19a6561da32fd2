"""Fourier transforms. All of `torch.fft`, `stft` and `istft` come down to these."""

from __future__ import annotations

from collections.abc import Sequence

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ir.complex import join, parts
from rushlight.ir.fourier import transform
from rushlight.ir.leaves import Complex, is_empty
from rushlight.ir.views import dense_strides
from rushlight.ops.registry import lowers


@lowers("aten._fft_c2c")
def complex_to_complex(z: Value, dims: Sequence[int], normalization: int, forward: bool) -> Value:
    """`normalization` is 0, 1 or 2, to divide by 1, by the root of the length, or by the length."""
    for dim in dims:
        last = ir.move_axis(z, dim, -1)
        length = last.shape[-1]
        rows = ir.reshape(ir.widen(last.inputs[0]), (expr.product(last.shape[:-1]), length, 2))
        ir.require_le(1, length, "a Fourier transform needs at least one point")
        if not is_empty(rows):
            rows = transform(rows, inverse=not forward)
        if normalization:
            rows = rows * (ir.apply("rsqrt", length) if normalization == 1 else 1.0 / ir.widen(length))
        z = ir.move_axis(Complex(DType.C64)(ir.reshape(rows, (*last.shape, 2))), -1, dim)
    return z


@lowers("aten._fft_r2c")
def real_to_complex(x: Value, dims: Sequence[int], normalization: int, onesided: bool) -> Value:
    *others, last = dims
    z = complex_to_complex(join(x, 0.0), [last], normalization, forward=True)
    z = ir.narrow(z, last, 0, x.shape[last] // 2 + 1) if onesided else z
    return complex_to_complex(z, others, normalization, forward=True)


@lowers("aten._fft_c2r")
def complex_to_real(z: Value, dims: Sequence[int], normalization: int, length: Size) -> Value:
    """The last of `dims` holds half of a spectrum, whose other half is its mirrored conjugate."""
    *others, last = dims
    ir.require_le(length // 2 + 1, z.shape[last], "it needs {left} frequencies, but is given {right}")
    half = ir.move_axis(complex_to_complex(z, others, normalization, forward=False), last, -1)
    k = ir.iota(length)
    real, imaginary = (ir.take(x, ir.apply("minimum", k, length - k), -1, checked=False) for x in parts(half))
    whole = join(real, ir.where(2 * k > length, -imaginary, imaginary))
    return ir.move_axis(parts(complex_to_complex(whole, [-1], normalization, forward=False))[0], -1, last)


@lowers("aten.unfold_backward")
def overlap_add(frames: Value, shape: Sequence[Size], dim: int, size: int, hop: int) -> Value:
    """The sum of frames that begin `hop` apart on an axis, as in `istft`. Samples are the last axis."""
    if not shape:
        return ir.reshape(frames, ())
    ir.require_le(1, min(size, hop), "a frame and its step must be at least 1, not {right}")
    axis, overlaps = range(len(shape))[dim], -(-size // hop)
    *outer, count, _ = (frames := ir.move_axis(frames, axis, -2)).shape
    # Each stretch of `hop` samples sums its own frame's first, the previous frame's second, and so on.
    width, hops, kept = overlaps * hop, count + overlaps - 1, [0] * len(outer)
    padded = ir.pad(frames, [*kept, overlaps - 1, 0], [*kept, overlaps - 1, width - size])
    strides = (*dense_strides(padded.shape)[:-2], width, 1, hop - width)
    terms = ir.strided(padded, (*outer, hops, hop, overlaps), strides, (overlaps - 1) * width)
    signal = ir.reshape(ir.reduce("sum", terms, [-1]), (*outer, hops * hop))
    signal = ir.pad(signal, [*kept, 0], [*kept, shape[axis] - hops * hop])
    return ir.broadcast_to(ir.move_axis(signal, -1, axis), shape)


@lowers("aten.fft_fftfreq")
def frequencies(length: Size, spacing: float = 1.0, *_: object) -> Value:
    k = ir.iota(length)
    return ir.where(2 * k < length, k, k - length) / (ir.widen(length) * spacing)


@lowers("aten.fft_rfftfreq")
def one_sided_frequencies(length: Size, spacing: float = 1.0, *_: object) -> Value:
    return ir.iota(length // 2 + 1) / (ir.widen(length) * spacing)
