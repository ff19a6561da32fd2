"""Matrix products."""

from __future__ import annotations

from rushlight import ir
from rushlight.ir import Number, Value
from rushlight.ops.registry import lowers


@lowers("aten.linear")
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = ir.linear(x, weight)
    return product if bias is None else product + bias


@lowers("aten.mm", "aten.bmm")
def mm(x: Value, y: Value) -> Value:
    return ir.matmul(x, y)


@lowers("aten.addmm")
def addmm(bias: Value, x: Value, y: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    product = ir.matmul(x, y) if alpha == 1 else ir.matmul(x, y) * alpha
    if beta == 0:  # PyTorch ignores the bias then, even NaNs in it.
        return product
    return product + (bias if beta == 1 else bias * beta)
