"""Matrix products."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir import Number, Value
from rushlight.ops.registry import lowers


@lowers("aten.linear")
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = matmul(x, weight) if weight.rank == 1 else ir.linear(x, weight)
    return product if bias is None else product + bias


@lowers("aten.matmul", "aten.mm", "aten.bmm", "aten.mv", "aten.dot")
def matmul(x: Value, y: Value) -> Value:
    """A vector is a row on the left and a column on the right, and its axis is dropped from the result."""
    if y.rank == 1:  # As the one row of a product, it gets the kernels that read a matrix once.
        return matmul(y, ir.transpose(x)) if x.rank > 1 else ir.select(matmul(x, ir.unsqueeze(y, 1)), 0, 0)
    if x.rank == 1:
        return ir.select(ir.matmul(ir.unsqueeze(x, 0), y), -2, 0)
    return ir.matmul(x, y)


@lowers("aten._int_mm")
def int_mm(x: Value, y: Value) -> Value:
    return ir.matmul(ir.cast(x, DType.I32), ir.cast(y, DType.I32))


@lowers("aten.addmm", "aten.baddbmm", "aten.addmv")
def addmm(bias: Value, x: Value, y: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    if alpha == 1:
        product = matmul(x, y)
    else:  # A small factor may be there to bring the product within f16's range.
        product = matmul(ir.widen(x) if x.dtype.is_float else x, y) * _factor(alpha, x)
    if beta == 0:  # PyTorch ignores the bias then, even NaNs in it.
        return product
    return product + (bias if beta == 1 else bias * _factor(beta, x))


@lowers("aten.addbmm")
def addbmm(bias: Value, x: Value, y: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    """The sum over the batch is one more stretch of the inner axis."""
    batch, rows, depth = x.shape
    left = ir.reshape(ir.move_axis(x, 0, 1), (rows, batch * depth))
    return addmm(bias, left, ir.reshape(y, (batch * depth, y.shape[2])), beta, alpha)


@lowers("aten.bilinear")
def bilinear(x: Value, y: Value, weight: Value, bias: Value | None = None) -> Value:
    outputs, left, right = weight.shape
    halfway = ir.linear(ir.widen(y), ir.reshape(weight, (outputs * left, right)))
    product = ir.reshape(halfway, (*y.shape[:-1], outputs, left)) * ir.unsqueeze(ir.widen(x), -2)
    return ir.reduce("sum", product, [-1]) + (0 if bias is None else bias)


@lowers("aten._trilinear")
def trilinear(
    a: Value,
    b: Value,
    c: Value,
    a_gaps: Sequence[int],
    b_gaps: Sequence[int],
    c_gaps: Sequence[int],
    summed: Sequence[int],
    *_: object,
) -> Value:
    """A sum over the product of three tensors, each given new axes at its gaps. `bilinear` becomes one."""
    if [a_gaps, b_gaps, c_gaps, summed] == [[1, 3], [0], [1, 2], [2, 3]]:
        return bilinear(a, c, b)
    a, b, c = (
        reduce(ir.unsqueeze, sorted(gaps), ir.widen(x)) for x, gaps in ((a, a_gaps), (b, b_gaps), (c, c_gaps))
    )
    return ir.reduce("sum", a * b * c, summed)


def _factor(number: Number, x: Value) -> Number:
    """A `.pte` may store 2 as 2.0, which must not take an integer product through f32."""
    return number if x.dtype.is_float else int(number)
