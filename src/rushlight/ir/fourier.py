"""The discrete Fourier transform of rows of complex numbers, held as `[rows, n, 2]`, in n log n."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial

import numpy as np

from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import UnsupportedError
from rushlight.core.expr import Size
from rushlight.ir.elementwise import apply, where, widen
from rushlight.ir.graph import Live, Primitive, Type, Value
from rushlight.ir.leaves import Constant, iota
from rushlight.ir.movement import concat, pad
from rushlight.ir.views import flip, narrow, reshape

# Best first. A pass moves all the data once, and does arithmetic that grows as the radix does.
_RADICES = (8, 10, 9, 6, 7, 5, 4, 3, 2, 11, 13)
# Keeps the chirp's modular arithmetic within int32.
LONGEST_IRREGULAR = 1 << 20


@dataclass(frozen=True)
class Butterflies(Primitive):
    """One pass of Stockham's algorithm: it merges `radix` transforms of length `span` into one, everywhere.

    The second operand holds `exp(-2 pi i k / n)` for each k.
    """

    radix: int
    span: int

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].type

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        x, roots = (pairs[..., 0] + 1j * pairs[..., 1] for pairs in arrays)
        merged = x.shape[1] // (self.radix * self.span)
        twiddles = roots[np.arange(self.radix)[:, None] * np.arange(self.span) * merged]
        twisted = x.reshape(len(x), self.radix, merged, self.span).swapaxes(1, 2) * twiddles
        result = np.fft.fft(twisted, axis=2).reshape(x.shape)
        return np.stack([result.real, result.imag], -1)


def transform(x: Value, *, inverse: bool = False) -> Value:
    """Without any scaling."""
    if inverse:  # Swapping the two parts before and after reverses the direction of the roots.
        return flip(transform(flip(x, -1)), -1)
    length = x.shape[1]
    if not isinstance(length, int) or (radices := _radices(length)) is None:
        return _by_convolution(x)
    roots = Constant(f"the roots of unity of {length}", (length, 2), DType.F32, partial(_roots, length))()
    span = 1
    for radix in radices:
        x, span = Butterflies(radix, span)(x, roots), span * radix
    return x


def _radices(length: int) -> list[int] | None:
    found = []
    while length > 1:
        if not (radix := next((r for r in _RADICES if length % r == 0), 0)):
            return None
        found.append(radix)
        length //= radix
    return found


def _roots(length: int) -> Array:
    return np.asarray(np.exp(np.arange(length) * (-1j * math.tau / length)), np.complex64).view(np.float32)


def _by_convolution(x: Value) -> Value:
    """Bluestein's algorithm, for a length that is dynamic or has a large prime factor."""
    length = x.shape[1]
    if (longest := expr.upper(length)) > LONGEST_IRREGULAR:
        raise UnsupportedError(
            f"a transform of {longest} points must have a fixed length with no prime factor above 13; "
            f"pad the signal, or keep it within {LONGEST_IRREGULAR}"
        )
    padded = 1 << (2 * longest - 1).bit_length()
    chirp, places = _chirp(iota(length), length, -1), iota(padded)
    # Lags of the signal's length or more never meet it, so what stands there does not matter.
    kernel = _chirp(apply("minimum", places, padded - places), length, 1)
    spectrum = transform(pad(_multiply(x, chirp), [0, 0, 0], [0, padded - length, 0]))
    convolved = transform(_multiply(spectrum, transform(kernel)), inverse=True)
    return _multiply(narrow(convolved, 1, 0, length), chirp) * (1 / padded)


def _chirp(k: Value, length: Size, sign: int) -> Value:
    """`exp(sign * pi * i * k * k / length)`. Whole turns leave the square exactly, in two steps."""
    period = 2 * expr.maximum(length, 1)
    square = (k * (k // 1024) % period * 1024 % period + k * (k % 1024)) % period
    angle = reshape(widen(square) / period * (sign * math.tau), (1, k.numel, 1))
    return concat([apply("cos", angle), apply("sin", angle)], -1)


def _multiply(x: Value, y: Value) -> Value:
    real, imaginary = (narrow(y, -1, part, 1) for part in (0, 1))
    return x * real + flip(x, -1) * where(iota(2) > 0, imaginary, -imaginary)
