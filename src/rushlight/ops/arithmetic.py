"""Arithmetic on two or three operands."""

from __future__ import annotations

import sys
from collections.abc import Callable

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.core.errors import UnsupportedError
from rushlight.ir import Operand, Value
from rushlight.ir.leaves import as_number
from rushlight.ops.registry import lowers

_DIVISIONS = {None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}

# The powers that PyTorch also computes without `pow`.
_SIMPLE_POWERS: dict[object, Callable[[Value], Value]] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: ir.apply("sqrt", x),
    -0.5: lambda x: ir.apply("rsqrt", x),
    -1: lambda x: 1.0 / x,
    -2: lambda x: 1.0 / (x * x),
}


def _as(x: Operand, dtype: DType) -> Operand:
    """An operand in the result's type. A number stays a number, since it may be beyond an f16's range."""
    if isinstance(x, Value):
        return ir.cast(x, dtype)
    return (bool, int, float)[dtype.category](x) if isinstance(x, int | float) else x


def _scaled(x: Operand, alpha: Operand, dtype: DType) -> Operand:
    return _as(x, dtype) if alpha == 1 else ir.apply("mul", _as(x, dtype), _as(alpha, dtype))


def _binary(name: str) -> Callable[..., Value]:
    def lowering(x: Operand, y: Operand, *, dtype: DType) -> Value:
        return ir.apply(name, _as(x, dtype), _as(y, dtype))

    return lowering


for _name in ("mul", "div", "fmod", "remainder"):
    lowers(f"aten.{_name}.Tensor", f"aten.{_name}.Scalar")(_binary(_name))
lowers("aten.remainder.Scalar_Tensor")(_binary("remainder"))
for _name in ("minimum", "maximum", "floor_divide", "atan2"):
    lowers(f"aten.{_name}")(_binary(_name))
for _name in ("and", "or", "xor"):
    _overloads = [f"aten.bitwise_{_name}.{form}" for form in ("Tensor", "Scalar", "Scalar_Tensor")]
    lowers(*_overloads)(_binary(_name))
for _name in ("left", "right"):
    _overloads = [
        *(f"aten.bitwise_{_name}_shift.{form}" for form in ("Tensor", "Tensor_Scalar", "Scalar_Tensor")),
        *(f"aten.__{_name[0]}shift__.{form}" for form in ("Tensor", "Scalar")),
    ]
    lowers(*_overloads)(_binary(f"shift_{_name}"))
lowers("aten.copysign.Tensor", "aten.copysign.Scalar")(_binary("copy_sign"))


@lowers("aten.add.Tensor", "aten.add.Scalar")
def add(x: Operand, y: Operand, alpha: Operand = 1, *, dtype: DType) -> Value:
    return ir.apply("add", _as(x, dtype), _scaled(y, alpha, dtype))


@lowers("aten.sub.Tensor", "aten.sub.Scalar")
def sub(x: Operand, y: Operand, alpha: Operand = 1, *, dtype: DType) -> Value:
    return ir.apply("sub", _as(x, dtype), _scaled(y, alpha, dtype))


@lowers("aten.rsub.Scalar")
def rsub(x: Value, y: Operand, alpha: Operand = 1, *, dtype: DType) -> Value:
    return sub(y, x, alpha, dtype=dtype)


@lowers("aten.div.Tensor_mode", "aten.div.Scalar_mode")
def rounded_div(x: Value, y: Operand, rounding_mode: str | None = None, *, dtype: DType) -> Value:
    if rounding_mode == "trunc" and dtype.is_float:
        return ir.apply("trunc", ir.apply("div", _as(x, dtype), _as(y, dtype)))
    return ir.apply(_DIVISIONS[rounding_mode], _as(x, dtype), _as(y, dtype))


@lowers("aten.pow.Tensor_Tensor", "aten.pow.Tensor_Scalar", "aten.pow.Scalar")
def power(base: Operand, exponent: Operand, *, dtype: DType) -> Value:
    base, exponent = _as(base, dtype), _as(exponent, dtype)
    number = as_number(exponent) if isinstance(exponent, Value) and not exponent.rank else exponent
    if dtype.is_float and isinstance(base, Value) and number in _SIMPLE_POWERS:
        return _SIMPLE_POWERS[number](ir.widen(base))
    return ir.apply("pow", base, exponent)


@lowers("aten.fmax")
def fmax(x: Value, y: Value) -> Value:
    return ir.where((x > y) | ir.apply("isnan", y), x, y)


@lowers("aten.fmin")
def fmin(x: Value, y: Value) -> Value:
    return ir.where((x < y) | ir.apply("isnan", y), x, y)


@lowers("aten.clamp", "aten.clamp.Tensor")
def clamp(x: Value, low: Operand | None = None, high: Operand | None = None, *, dtype: DType) -> Value:
    if low is None and high is None:
        raise UnsupportedError("clamp needs a lower or an upper bound")
    x = ir.cast(x, dtype)
    for name, bound, sign in (("maximum", low, -1), ("minimum", high, 1)):
        # A delegate spells an open bound as the largest double.
        is_open = bound is None or (isinstance(bound, float) and sign * bound >= sys.float_info.max)
        if bound is not None and not is_open:
            x = ir.apply(name, x, _as(bound, dtype))
    return x
