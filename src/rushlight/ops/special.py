"""Special functions. Each is good to about a millionth, and fuses as any other elementwise chain does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache
from statistics import NormalDist

import numpy as np

from rushlight import ir
from rushlight.ir import Value
from rushlight.ops.registry import lowers

# erfc is 0 in f32 from here on.
_ERFC_REACH = 10.5
# In terms of `-log(1 - x * x)`: where erfinv's tails begin, and where f32 has no smaller probability.
_TAIL, _DEEPEST = 5.0, 104.0
_STIRLING = (1 / 12, -1 / 360, 1 / 1260, -1 / 1680)
_DIGAMMA = (0.0, 1 / 12, -1 / 120, 1 / 252)
_DIGAMMA_SHIFT = 6
# The Bessel function's series in x squared over 4, and from `_BESSEL_FAR` on, its series in 1 / x.
_BESSEL_FAR = 9.0
_BESSEL = [1 / math.factorial(k) ** 2 for k in range(16)]
_BESSEL_ASYMPTOTE = [math.prod((2 * j + 1) ** 2 / (8 * (j + 1)) for j in range(k)) for k in range(9)]


@lowers("aten.erfc")
def erfc(x: Value) -> Value:
    x = ir.widen(x)
    size = ir.apply("minimum", ir.apply("abs", x), _ERFC_REACH)
    t = 2.0 / (2.0 + size)
    tail = t * ir.apply("exp", _fitted(_erfc_excess, t, 2 / (2 + _ERFC_REACH), 1, degree=9) - size * size)
    return ir.where(x < 0, 2.0 - tail, tail)


@lowers("aten.erfinv")
def erfinv(x: Value) -> Value:
    x = ir.widen(x)
    return x * _erfinv_ratio(1.0 - x, 1.0 + x)


@lowers("aten.special_ndtri")
def normal_quantile(p: Value) -> Value:
    p = ir.widen(p)
    return (2.0 * p - 1.0) * math.sqrt(2) * _erfinv_ratio(2.0 * p, 2.0 * (1.0 - p))


@lowers("aten.lgamma")
def lgamma(x: Value) -> Value:
    """The roots at 1 and 2 are factored out, and a negative number is reflected."""
    x = ir.widen(x)
    size = ir.apply("abs", x)
    log, is_small = ir.apply("log", size), size < 1
    roots = (size - 1.0) * ir.where(is_small, size, size - 2.0)
    shifted = ir.where(is_small, size + 1.0, size)
    near = roots * _fitted(_lgamma_without_roots, shifted, 1, 3, degree=11) - ir.where(is_small, log, 0)
    series = _polynomial(_STIRLING, 1.0 / (size * size)) / size
    far = (size - 0.5) * (log - 1.0) + (math.log(math.tau) - 1) / 2 + series
    positive = ir.where(size < 3, near, far)
    sine = ir.apply("abs", ir.apply("sin", _half_turns(x)))
    reflected = math.log(math.pi) - ir.apply("log", sine) - log - positive
    return ir.where(ir.apply("isinf", x), math.inf, ir.where(x < 0, reflected, positive))


@lowers("aten.digamma")
def digamma(x: Value) -> Value:
    """The recurrence leads up to where the asymptotic series holds."""
    x = ir.widen(x)
    start = ir.where(x < 0, 1.0 - x, x)
    far = start + _DIGAMMA_SHIFT
    steps = sum((1.0 / (start + k) for k in range(1, _DIGAMMA_SHIFT)), 1.0 / start)
    positive = ir.apply("log", far) - 0.5 / far - _polynomial(_DIGAMMA, 1.0 / (far * far)) - steps
    angle = _half_turns(x)
    reflected = positive - math.pi * ir.apply("cos", angle) / ir.apply("sin", angle)
    return ir.where(x < 0, ir.where(ir.apply("eq", angle, 0), math.nan, reflected), positive)


@lowers("aten.i0")
def i0(x: Value) -> Value:
    size = ir.apply("abs", ir.widen(x))
    root = ir.apply("exp", 0.5 * size)
    return ir.where(size < _BESSEL_FAR, _near_i0(size), root * _far_i0e(size) * root)


@lowers("aten.special_i0e")
def i0e(x: Value) -> Value:
    size = ir.apply("abs", ir.widen(x))
    return ir.where(size < _BESSEL_FAR, _near_i0(size) * ir.apply("exp", -size), _far_i0e(size))


@lowers("aten.hypot")
def hypot(x: Value, y: Value) -> Value:
    """From the ratio of the two, since their squares could overflow or vanish."""
    sizes = [ir.apply("abs", ir.widen(leg)) for leg in (x, y)]
    long, short = ir.apply("maximum", *sizes), ir.apply("minimum", *sizes)
    ratio = ir.where(long > 0, short / long, 0)
    is_infinite = ir.apply("isinf", x) | ir.apply("isinf", y)
    return ir.where(is_infinite, math.inf, long * ir.apply("sqrt", 1.0 + ratio * ratio))


def _polynomial(coefficients: Sequence[float], x: Value) -> Value:
    """The constant term comes first."""
    total = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        total = total * x + coefficient
    return total


def _fitted(function: Callable[[float], float], x: Value, low: float, high: float, *, degree: int) -> Value:
    """A smooth function from `low` to `high`, as the polynomial that meets it at Chebyshev's points."""
    within_unit = (x - (low + high) / 2) * (2 / (high - low))
    return _polynomial(_coefficients(function, low, high, degree), within_unit)


@cache
def _coefficients(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return [float(coefficient) for coefficient in np.polynomial.chebyshev.cheb2poly(series.coef)]


def _erfc_excess(t: float) -> float:
    x = 2 / t - 2
    return math.log(math.erfc(x) / t) + x * x


def _lgamma_without_roots(x: float) -> float:
    return math.lgamma(x) / ((x - 1) * (x - 2))


def _erfinv_ratio(below: Value, above: Value) -> Value:
    """`erfinv(x) / x`, given x's distances from 1 and -1, which keep their precision in the tails."""
    depth = -ir.apply("log", below * above)
    middle = _fitted(_ratio_at_depth, depth, 0, _TAIL, degree=8)
    tail = _fitted(_ratio_in_tail, ir.apply("rsqrt", depth), _DEEPEST**-0.5, _TAIL**-0.5, degree=9)
    far = ir.where(ir.apply("isinf", depth), depth, tail * ir.apply("sqrt", depth))
    return ir.where(depth < _TAIL, middle, far)


def _ratio_at_depth(depth: float) -> float:
    """`erfinv(x) / x` where `-log(1 - x * x)` is `depth`."""
    x = math.sqrt(-math.expm1(-depth))
    return -NormalDist().inv_cdf(math.exp(-depth) / (2 + 2 * x)) / (math.sqrt(2) * x)


def _ratio_in_tail(inverse_root: float) -> float:
    return _ratio_at_depth(inverse_root**-2) * inverse_root


def _half_turns(x: Value) -> Value:
    """Pi times x, less the nearest multiple of pi. Whole numbers give exactly 0."""
    return (x - ir.apply("round", x)) * math.pi


def _near_i0(size: Value) -> Value:
    return _polynomial(_BESSEL, 0.25 * size * size)


def _far_i0e(size: Value) -> Value:
    return _polynomial(_BESSEL_ASYMPTOTE, 1.0 / size) * ir.apply("rsqrt", math.tau * size)
