"""Mathematical functions of one tensor."""

from __future__ import annotations

import math
from collections.abc import Callable

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir import Value
from rushlight.ir.scalar_ops import ROUNDINGS
from rushlight.ops.registry import lowers

_POWERS = ("sqrt", "rsqrt", "exp", "expm1", "log", "log2", "log1p")
# From here on x * x + 1 is x * x in f32, and further on it would overflow.
_LARGE = 1e4


def _unary(name: str) -> Callable[[Value], Value]:
    return lambda x: ir.apply(name, x)


for _name in (*ROUNDINGS, *_POWERS, "abs", "sin", "cos", "tanh", "sigmoid", "erf", "isnan", "isinf"):
    lowers(f"aten.{_name}")(_unary(_name))


@lowers("aten.neg")
def neg(x: Value) -> Value:
    return -x


@lowers("aten.reciprocal")
def reciprocal(x: Value) -> Value:
    return 1.0 / x


@lowers("aten.sign")
def sign(x: Value) -> Value:
    return ir.cast(x > 0, DType.I32) - ir.cast(x < 0, DType.I32)


@lowers("aten.signbit")
def signbit(x: Value) -> Value:
    return ir.apply("copy_sign", 1.0, x) < 0


@lowers("aten.round.decimals")
def round_to_decimals(x: Value, decimals: int) -> Value:
    x, scale = ir.widen(x), 10.0 ** abs(decimals)
    return ir.apply("round", x * scale) / scale if decimals >= 0 else ir.apply("round", x / scale) * scale


@lowers("aten.exp2")
def exp2(x: Value) -> Value:
    return ir.apply("pow", 2.0, x)


@lowers("aten.log10")
def log10(x: Value) -> Value:
    return ir.apply("log2", ir.widen(x)) / math.log2(10)


@lowers("aten.logit")
def logit(x: Value, eps: float | None = None) -> Value:
    x = ir.widen(x)
    if eps is not None and eps >= 0:
        x = ir.where(x < eps, eps, ir.where(x > 1 - eps, 1 - eps, x))
    return ir.apply("log", x / (1.0 - x))


@lowers("aten.tan")
def tan(x: Value) -> Value:
    x = ir.widen(x)
    return ir.apply("sin", x) / ir.apply("cos", x)


@lowers("aten.atan")
def atan(x: Value) -> Value:
    return ir.apply("atan2", x, 1.0)


@lowers("aten.asin")
def asin(x: Value) -> Value:
    x = ir.widen(x)
    return ir.apply("atan2", x, _other_leg(x))


@lowers("aten.acos")
def acos(x: Value) -> Value:
    x = ir.widen(x)
    return ir.apply("atan2", _other_leg(x), x)


@lowers("aten.sinh")
def sinh(x: Value) -> Value:
    x = ir.widen(x)
    near_zero = 0.5 * (ir.apply("expm1", x) - ir.apply("expm1", -x))
    return ir.where(ir.apply("abs", x) < 1, near_zero, _half_exp(x) - _half_exp(-x))


@lowers("aten.cosh")
def cosh(x: Value) -> Value:
    x = ir.widen(x)
    return _half_exp(x) + _half_exp(-x)


@lowers("aten.asinh")
def asinh(x: Value) -> Value:
    x = ir.widen(x)
    size, square = ir.apply("abs", x), x * x
    excess = size + square / (1.0 + ir.apply("sqrt", 1.0 + square))
    return ir.apply("copy_sign", _inverse_hyperbolic(size, excess), x)


@lowers("aten.acosh")
def acosh(x: Value) -> Value:
    x = ir.widen(x)
    excess = x - 1.0 + ir.apply("sqrt", x - 1.0) * ir.apply("sqrt", x + 1.0)
    return _inverse_hyperbolic(x, excess)


@lowers("aten.atanh")
def atanh(x: Value) -> Value:
    x = ir.widen(x)
    return 0.5 * (ir.apply("log1p", x) - ir.apply("log1p", -x))


def _other_leg(x: Value) -> Value:
    """Of a right triangle whose hypotenuse is 1."""
    return ir.apply("sqrt", (1.0 - x) * (1.0 + x))


def _half_exp(x: Value) -> Value:
    """Finite for a little longer than `exp(x) / 2`."""
    return ir.apply("exp", x - math.log(2))


def _inverse_hyperbolic(x: Value, excess: Value) -> Value:
    """`log(1 + excess)`, where that sum tends to `2 * x`."""
    return ir.where(x > _LARGE, ir.apply("log", x) + math.log(2), ir.apply("log1p", excess))
