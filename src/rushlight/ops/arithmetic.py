"""Arithmetic."""

from __future__ import annotations

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir import Operand, Value
from rushlight.ops.registry import lowers


def _as(x: Operand, dtype: DType) -> Operand:
    """An operand in the result's type. A number stays a number, since it may be beyond an f16's range."""
    if isinstance(x, Value):
        return ir.cast(x, dtype)
    return (bool, int, float)[dtype.category](x) if isinstance(x, int | float) else x


def _scaled(x: Operand, alpha: Operand, dtype: DType) -> Operand:
    return _as(x, dtype) if alpha == 1 else ir.apply("mul", _as(x, dtype), _as(alpha, dtype))


@lowers("aten.add.Tensor", "aten.add.Scalar")
def add(x: Value, y: Operand, alpha: Operand = 1, *, dtype: DType) -> Value:
    return ir.apply("add", _as(x, dtype), _scaled(y, alpha, dtype))


@lowers("aten.sub.Tensor", "aten.sub.Scalar")
def sub(x: Value, y: Operand, alpha: Operand = 1, *, dtype: DType) -> Value:
    return ir.apply("sub", _as(x, dtype), _scaled(y, alpha, dtype))


@lowers("aten.mul.Tensor", "aten.mul.Scalar")
def mul(x: Value, y: Operand, *, dtype: DType) -> Value:
    return ir.apply("mul", _as(x, dtype), _as(y, dtype))


@lowers("aten.div.Tensor", "aten.div.Scalar")
def div(x: Value, y: Operand, *, dtype: DType) -> Value:
    return ir.apply("div", _as(x, dtype), _as(y, dtype))
