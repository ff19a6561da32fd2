"""Comparisons, logic and choosing between tensors."""

from __future__ import annotations

from collections.abc import Callable

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir import Operand, Value
from rushlight.ops.registry import lowers


def _direct(name: str) -> Callable[..., Value]:
    return lambda *operands: ir.apply(name, *operands)


def _mirrored(name: str) -> Callable[[Value, Operand], Value]:
    return lambda x, y: ir.apply(name, y, x)


def _logical(name: str) -> Callable[..., Value]:
    return lambda *operands: ir.apply(name, *(ir.cast(x, DType.BOOL) for x in operands))


for _name in ("eq", "ne", "lt", "le"):
    lowers(f"aten.{_name}.Tensor", f"aten.{_name}.Scalar")(_direct(_name))
lowers("aten.gt.Tensor", "aten.gt.Scalar")(_mirrored("lt"))
lowers("aten.ge.Tensor", "aten.ge.Scalar")(_mirrored("le"))
for _name in ("and", "or", "xor", "not"):
    lowers(f"aten.logical_{_name}")(_logical(_name))
lowers("aten.bitwise_not")(_direct("not"))


@lowers("aten.where.self")
def where(condition: Value, x: Operand, y: Operand, *, dtype: DType) -> Value:
    return ir.where(condition, ir.cast(x, dtype), ir.cast(y, dtype))


@lowers("aten.masked_fill.Scalar", "aten.masked_fill.Tensor")
def masked_fill(x: Value, mask: Value, value: Operand) -> Value:
    return where(mask, value, x, dtype=x.dtype)


@lowers("aten.tril")
def tril(x: Value, diagonal: Size = 0) -> Value:
    rows, columns = (ir.coordinate(x.shape[-2:], axis) for axis in (0, 1))
    return where(columns - rows <= diagonal, x, 0, dtype=x.dtype)
