"""Elementwise operations, with PyTorch's broadcasting and type promotion."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

import numpy as np

from rushlight.core.dtypes import Array, DType, promote
from rushlight.core.errors import ShapeError
from rushlight.core.expr import Expr
from rushlight.ir.graph import Live, Operand, Primitive, Type, Value, refuse_complex
from rushlight.ir.leaves import Complex, as_number, full, is_empty
from rushlight.ir.scalar_ops import ROUNDINGS, SCALAR_OPS, Typing
from rushlight.ir.tracing import require_le
from rushlight.ir.views import View, broadcast_shapes, broadcast_to


@dataclass(frozen=True)
class Map(Primitive):
    """A scalar op on operands of one shape. Floats are computed in f32 and rounded when cast or stored."""

    inlines = True
    name: str
    dtype: DType

    def infer(self, *inputs: Value) -> Type:
        if any(value.shape != inputs[0].shape for value in inputs):
            raise ShapeError(f"{self.name} needs operands of one shape, not {list(inputs)}")
        return Type(inputs[0].shape, self.dtype)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        return np.asarray(SCALAR_OPS[self.name].numpy(*arrays))


def is_map(x: Value, name: str) -> bool:
    return isinstance(x.op, Map) and x.op.name == name


def is_widening(x: Value) -> bool:
    """Whether `x` is a cast to a type that is no narrower, in its kind or its bits."""
    if not is_map(x, "cast"):
        return False
    source = x.inputs[0].dtype
    return x.dtype.bits >= source.bits and promote(source, x.dtype) is x.dtype


def result_type(*operands: Operand) -> DType:
    """PyTorch's rule: a 0-d tensor, and after it a number, counts only if it is of a higher category."""
    tensors = [x.dtype for x in operands if isinstance(x, Value) and x.rank]
    scalars = [x.dtype for x in operands if isinstance(x, Value) and not x.rank]
    numbers = [_number_type(x) for x in operands if not isinstance(x, Value)]
    tiers = [reduce(promote, tier) for tier in (tensors, scalars, numbers) if tier]
    return max(tiers, key=lambda dtype: dtype.category)


def cast(x: Operand, dtype: DType) -> Value:
    if isinstance(x, Expr):
        for size in (x, -1 - x):
            require_le(size, 2**31 - 1, "a number computed from sizes is outside the device's 32-bit range")
    if not isinstance(x, Value):
        return full((), x, dtype)
    if x.dtype is dtype:
        return x
    if x.dtype.is_complex and dtype.is_complex:
        return Complex(dtype)(cast(x.inputs[0], dtype.part))
    refuse_complex(dtype)
    if (number := as_number(x)) is not None:
        return full(x.shape, number, dtype)
    return _map("cast", dtype, [x if dtype.is_float else rounded(x)])


def rounded(x: Value) -> Value:
    """`x` with no more precision or range than its type, for a use in which the last bit decides a step."""
    source = x
    while isinstance(source.op, View):
        source = source.inputs[0]
    is_computed = source.op.inlines and bool(source.inputs) and not is_map(source, "cast")
    return Map("cast", x.dtype)(x) if is_computed and x.dtype.is_float and x.dtype.bits < 32 else x


def widen(x: Operand) -> Value:
    """`x` as f32. A formula of several steps needs that, or a step that is stored could overflow an f16."""
    return cast(x, DType.F32)


def apply(name: str, *operands: Operand) -> Value:
    """A scalar op from the table, on promoted and broadcast operands."""
    typing = SCALAR_OPS[name].typing
    dtype = result_type(*operands)
    refuse_complex(dtype)
    if typing is Typing.FLOAT and not dtype.is_float:
        dtype = DType.F32
    if dtype.category not in SCALAR_OPS[name].categories:
        raise ShapeError(f"{name} is not defined for {dtype} tensors")
    is_step = typing is Typing.TEST or name in ROUNDINGS
    values = _broadcast([rounded(cast(x, dtype)) if is_step else _operand(x, dtype) for x in operands])
    return _map(name, DType.BOOL if typing is Typing.TEST else dtype, values)


Value.apply = staticmethod(apply)


def where(condition: Value, a: Operand, b: Operand) -> Value:
    dtype = result_type(a, b)
    return _map("where", dtype, _broadcast([cast(condition, DType.BOOL), cast(a, dtype), cast(b, dtype)]))


def _map(name: str, dtype: DType, values: Sequence[Value]) -> Value:
    return full(values[0].shape, 0, dtype) if is_empty(values[0]) else Map(name, dtype)(*values)


def _operand(x: Operand, dtype: DType) -> Value:
    # In arithmetic, a number keeps f32's precision and range beside an f16 tensor, as in PyTorch.
    if dtype.is_float and dtype.bits < 32 and not isinstance(x, Value):
        return cast(x, DType.F32)
    return cast(x, dtype)


def _broadcast(values: Sequence[Value]) -> list[Value]:
    shape = broadcast_shapes(*(value.shape for value in values))
    return [value if value.shape == shape else broadcast_to(value, shape) for value in values]


def _number_type(number: Operand) -> DType:
    if isinstance(number, bool):
        return DType.BOOL
    return DType.F32 if isinstance(number, float) else DType.I64
