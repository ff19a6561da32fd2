"""Tensors made from nothing but numbers and sizes."""

from __future__ import annotations

from collections.abc import Sequence

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType, fits_device
from rushlight.core.errors import ShapeError
from rushlight.core.expr import Expr, Size
from rushlight.ir import Operand, Value
from rushlight.ops import sizes
from rushlight.ops.registry import lowers, whole_if_possible


@lowers("aten.full")
def full(shape: Sequence[Size], value: Operand, *_: object, dtype: DType) -> Value:
    for size in shape:
        ir.require_le(0, size, "a tensor cannot have a size of {right}")
    return ir.broadcast_to(ir.cast(value, dtype), shape)


@lowers("aten.full_like", "aten.fill.Scalar", "aten.fill.Tensor")
def full_like(x: Value, value: Operand, *_: object, dtype: DType) -> Value:
    return full(x.shape, value, dtype=dtype)


@lowers("aten.zeros", "aten.empty.memory_format", "aten.empty_strided", "aten.empty_permuted")
@lowers("dim_order_ops._empty_dim_order")
def zeros(shape: Sequence[Size], *_: object, dtype: DType) -> Value:
    return full(shape, 0, dtype=dtype)


@lowers("aten.ones")
def ones(shape: Sequence[Size], *_: object, dtype: DType) -> Value:
    return full(shape, 1, dtype=dtype)


@lowers("aten.zeros_like")
def zeros_like(x: Value, *_: object, dtype: DType) -> Value:
    return full(x.shape, 0, dtype=dtype)


@lowers("aten.ones_like")
def ones_like(x: Value, *_: object, dtype: DType) -> Value:
    return full(x.shape, 1, dtype=dtype)


@lowers("aten.scalar_tensor")
def scalar_tensor(value: Operand, *_: object, dtype: DType) -> Value:
    return ir.cast(value, dtype)


@lowers("aten.arange")
def arange_to(end: Operand, *_: object, dtype: DType) -> Value:
    return arange(0, end, dtype=dtype)


@lowers("aten.arange.start_step")
def arange(start: Operand, end: Operand, step: Operand = 1, *_: object, dtype: DType) -> Value:
    if dtype is DType.I64:  # PyTorch then drops the fractions before it counts.
        start, end, step = map(sizes.trunc, (start, end, step))
    start, end, step = map(whole_if_possible, (start, end, step))
    if step == 0:
        raise ShapeError("a range's step cannot be zero")
    span = sizes.sub(end, start)
    if isinstance(span, int | Expr) and isinstance(step, int | Expr):
        count = -(-span // step) if expr.upper(step) < 0 else expr.ceildiv(span, step)
    else:
        count = sizes.ceil(sizes.truediv(span, step))
    ir.require_le(0, count, "a range's step leads away from its end")
    if not dtype.is_float:
        start, end, step = map(sizes.trunc, (start, end, step))
    # int32 has no overflow check, which would cost the kernel a binding.
    is_small = all(
        isinstance(x, int | Expr) and all(map(fits_device, expr.bounds(x))) for x in (start, end, step)
    )
    working = DType.I32 if is_small else DType.F32 if dtype.is_float else DType.I64
    values = ir.cast(ir.iota(expr.maximum(count, 0)), working)
    values = values if step == 1 else values * step
    return values if start == 0 else values + start
