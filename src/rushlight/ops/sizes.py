"""Ops on sizes and other scalars. None of them runs a kernel.

An integer is a `Size`, and a truth value is one that is 0 or 1. A float that depends on sizes is a 0-d
tensor, which is turned back into a ratio of sizes where it is rounded. So is any number that is read from a
computed tensor, until something needs it as a size.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import UnsupportedError
from rushlight.core.expr import Expr, Size
from rushlight.ir import Constant, Operand, Value
from rushlight.ir.elementwise import Map, is_map
from rushlight.ir.leaves import Fill, Input
from rushlight.ir.measuring import as_size, read_number
from rushlight.ir.tracing import require_true
from rushlight.ir.views import layout
from rushlight.ops.registry import lowers, whole_if_possible

# A float with a longer fraction may have been rounded to f32, as 0.1 is, and so no longer floors the same.
_FINEST_FRACTION = 1024


@lowers("sym_size.int", "aten.sym_size.int", "aten.sym_numel")
def sym_size(x: Value, dim: int | None = None) -> Size:
    return x.numel if dim is None else x.shape[ir.axis_of(x, dim)]


@lowers("et_vk.select_as_symint")
def select_as_symint(x: Value, dim: int, index: int) -> Operand:
    return item(ir.select(x, dim, index))


@lowers("aten._local_scalar_dense")
def item(x: Value) -> Operand:
    if x.dtype.is_float:
        return ir.widen(ir.reshape(x, ()))
    base, view = layout(x)
    on_device = read_number(ir.cast(ir.reshape(x, ()), DType.I64))
    if not isinstance(view.offset, int):
        return on_device
    if isinstance(base.op, Fill):
        return base.op.value
    if isinstance(base.op, Constant):
        return int(base.op.array().flat[view.offset])
    if is_map(base, "cast") and base.inputs[0].dtype.is_integer and base.dtype.bits >= 32:
        [source] = base.inputs
        return item(ir.select(ir.reshape(source, [source.numel]), 0, view.offset))
    return ir.host_element(base, view.offset) if isinstance(base.op, Input) else on_device


def _compute(name: str, on_sizes: Callable[[Any, Any], Any], a: Operand, b: Operand) -> Operand:
    operands = whole_if_possible(a), whole_if_possible(b)
    if all(isinstance(x, int | Expr) for x in operands) or all(isinstance(x, int | float) for x in operands):
        result: Operand = on_sizes(*operands)
        return result
    return ir.apply(name, *_on_device(a, b))


def _on_device(*operands: Operand) -> list[Value]:
    dtype = DType.F32 if ir.result_type(*operands).is_float else DType.I64
    return [ir.cast(x, dtype) for x in operands]


@lowers("add", "executorch_prim.add.Scalar")
def add(a: Operand, b: Operand) -> Operand:
    return _compute("add", operator.add, a, b)


@lowers("sub", "executorch_prim.sub.Scalar")
def sub(a: Operand, b: Operand) -> Operand:
    return _compute("sub", operator.sub, a, b)


@lowers("mul", "executorch_prim.mul.Scalar")
def mul(a: Operand, b: Operand) -> Operand:
    return _compute("mul", operator.mul, a, b)


@lowers("executorch_prim.neg.Scalar")
def neg(a: Operand) -> Operand:
    return sub(0, a)


@lowers("floordiv", "executorch_prim.floordiv.Scalar")
def floordiv(a: Operand, b: Operand) -> Operand:
    if isinstance(b, int | Expr):
        ir.require_le(1, expr.maximum(b, -b), "a size is divided by zero")
    return _compute("floor_divide", operator.floordiv, a, b)


@lowers("executorch_prim.mod.Scalar")
def mod(a: Operand, b: Operand) -> Operand:
    return sub(a, mul(b, floordiv(a, b)))


@lowers("executorch_prim.truediv.Scalar")
def truediv(a: Operand, b: Operand) -> Operand:
    if isinstance(a, int | float) and isinstance(b, int | float):
        return a / b
    return ir.widen(a) / ir.widen(b)


@lowers("executorch_prim.sym_float.Scalar")
def sym_float(a: Operand) -> Operand:
    """An integer stays one, which is exact. The op that uses it casts it."""
    return a


@lowers("executorch_prim.sym_max.Scalar")
def sym_max(a: Operand, b: Operand) -> Operand:
    return _compute("maximum", expr.maximum, a, b)


@lowers("executorch_prim.sym_min.Scalar")
def sym_min(a: Operand, b: Operand) -> Operand:
    return _compute("minimum", expr.minimum, a, b)


def floor(a: Operand) -> Size:
    if isinstance(a, float):
        return math.floor(a)
    numerator, denominator = _ratio(a)
    return numerator // denominator


@lowers("executorch_prim.ceil.Scalar")
def ceil(a: Operand) -> Size:
    return -floor(neg(a))


@lowers("executorch_prim.trunc.Scalar", "executorch_prim.sym_int.Scalar")
def trunc(a: Operand) -> Size:
    if isinstance(a, int | Expr):
        return a
    if isinstance(a, Value) and a.dtype.is_integer:
        return as_size(a)
    return expr.maximum(floor(a), 0) + expr.minimum(ceil(a), 0)


@lowers("executorch_prim.round.Scalar")
def round_to_even(a: Operand) -> Size:
    """Rounding halves up and rounding them down differ only at a tie, where the even one is taken."""
    up, down = floor(add(a, 0.5)), ceil(sub(a, 0.5))
    return expr.minimum(up, down + down % 2)


@lowers("executorch_prim.le.Scalar")
def le(a: Operand, b: Operand) -> Operand:
    return _compare("le", a, b)


@lowers("executorch_prim.lt.Scalar")
def lt(a: Operand, b: Operand) -> Operand:
    return _compare("lt", a, b)


def _compare(name: str, a: Operand, b: Operand) -> Operand:
    a, b = whole_if_possible(a), whole_if_possible(b)
    if isinstance(a, int | Expr) and isinstance(b, int | Expr):
        return expr.minimum(expr.maximum(b - a + int(name == "le"), 0), 1)
    return ir.cast(ir.apply(name, *_on_device(a, b)), DType.I64)


@lowers("executorch_prim.ge.Scalar")
def ge(a: Operand, b: Operand) -> Operand:
    return le(b, a)


@lowers("executorch_prim.gt.Scalar")
def gt(a: Operand, b: Operand) -> Operand:
    return lt(b, a)


@lowers("executorch_prim.eq.Scalar")
def eq(a: Operand, b: Operand) -> Operand:
    return sym_min(le(a, b), le(b, a))


@lowers("executorch_prim.sym_not.Scalar")
def sym_not(a: Operand) -> Operand:
    return sub(1, a)


@lowers("executorch_prim.sym_ite.Scalar")
def sym_ite(condition: Operand, a: Operand, b: Operand) -> Operand:
    return add(mul(condition, a), mul(sym_not(condition), b))


@lowers("aten._assert_scalar", "aten._assert_async", "aten._assert_async.msg")
def assert_true(condition: Operand, message: str = "") -> list[Value]:
    """The host checks what depends on sizes alone, and the device the rest."""
    if isinstance(condition, Value):
        require_true(ir.cast(ir.reshape(condition, ()), DType.BOOL))
    else:
        holds = int(condition) if isinstance(condition, float) else condition
        ir.require_le(1, holds, f"the inputs break one of the model's assertions: {message}")
    return []


@lowers("aten.sym_constrain_range")
def constrain_range(size: Operand, low: int | None = None, high: int | None = None) -> list[Value]:
    if isinstance(size, Value):
        above, below = 1 if low is None else le(low, size), 1 if high is None else le(size, high)
        return assert_true(sym_min(above, below))
    assert not isinstance(size, float)
    if low is not None:
        ir.require_le(low, size, "the model needs a number of at least {left}, but it is {right}")
    if high is not None:
        ir.require_le(size, high, "the model needs a number of at most {right}, but it is {left}")
    return []


@lowers("aten.sym_constrain_range_for_size")
def constrain_size(size: Operand, low: int | None = None, high: int | None = None) -> list[Value]:
    return constrain_range(size, low or 0, high)


def _ratio(x: Operand) -> tuple[Size, Size]:
    """The exact value of a number that was computed from sizes."""
    if isinstance(x, int | Expr):
        return x, 1
    if isinstance(x, float):
        if x.as_integer_ratio()[1] <= _FINEST_FRACTION:
            return x.as_integer_ratio()
    elif isinstance(x.op, Fill):
        return _ratio(x.op.value)
    elif x.dtype.is_integer:
        return as_size(x), 1
    elif is_map(x, "cast") and x.inputs[0].dtype.is_integer:
        return _ratio(x.inputs[0])
    elif isinstance(x.op, Map) and x.op.name in ("add", "sub", "mul", "div"):
        (a, b), (c, d) = map(_ratio, x.inputs)
        numerators = {"add": a * d + c * b, "sub": a * d - c * b, "mul": a * c, "div": a * d}
        return numerators[x.op.name], b * (c if x.op.name == "div" else d)
    raise UnsupportedError(
        "a size is rounded from a float that is no simple ratio of sizes; compute it with integers instead"
    )
