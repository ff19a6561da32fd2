"""Sizes that depend on data. The host waits for the device to compute one, and then knows it as a symbol."""

from __future__ import annotations

import operator
from collections.abc import Callable

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir.elementwise import Map, cast
from rushlight.ir.graph import Value
from rushlight.ir.leaves import Constant, Fill, Input
from rushlight.ir.reductions import reduce
from rushlight.ir.tracing import current_trace
from rushlight.ir.views import reshape, unreshaped

# For a number with no known bounds. It leaves room for arithmetic within int32.
ANY_INTEGER = -(1 << 24), 1 << 24

_ON_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_divide": lambda a, b: a // b,
    "minimum": expr.minimum,
    "maximum": expr.maximum,
}
_DEEPEST = 32


def read_number(x: Value, low: int = ANY_INTEGER[0], high: int | None = ANY_INTEGER[1]) -> Value:
    """Note that the model reads a 0-d integer as a number. It is measured only if it comes to be a size."""
    current_trace().frame.numbers[x] = low, high
    return x


def as_size(x: Value, depth: int = 0) -> Size:
    """A 0-d integer. Arithmetic on numbers is redone on their symbols, so that related sizes stay related."""
    trace, op = current_trace(), x.op
    sizes, numbers = trace.frame.sizes, trace.frame.numbers
    if isinstance(op, Fill) and not isinstance(op.value, float):
        return op.value
    if x not in sizes:
        if x not in numbers and isinstance(op, Map) and op.name in _ON_SIZES and depth < _DEEPEST:
            sizes[x] = _ON_SIZES[op.name](*(as_size(operand, depth + 1) for operand in x.inputs))
        else:
            sizes[x] = trace.measure(reshape(x, ()), *numbers.get(x, ANY_INTEGER))
    return sizes[x]


def truth(x: Value | Size) -> Size:
    """A condition as 0 or 1."""
    if not isinstance(x, Value):
        return int(x) if isinstance(x, bool) else x
    if x.dtype is DType.BOOL and isinstance(unreshaped(x).op, Input) and x.numel == 1:
        return current_trace().element(unreshaped(x), 0)
    return as_size(read_number(cast(cast(reshape(x, ()), DType.BOOL), DType.I32), 0, 1))


def count_true(mask: Value) -> Size:
    """Each mask is counted once, so that all that it selects has one size."""
    if isinstance(mask.op, Constant):
        return int(mask.op.array().astype(bool).sum())
    counts = current_trace().frame.counts
    if mask not in counts:
        total = reduce("sum", cast(cast(mask, DType.BOOL), DType.I32), range(mask.rank))
        counts[mask] = as_size(read_number(total, 0, expr.upper(mask.numel)))
    return counts[mask]
