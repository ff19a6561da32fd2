"""What the passes that recognise a formula need to see it, however its steps are shaped and typed."""

from __future__ import annotations

from rushlight.core.expr import Size
from rushlight.ir.elementwise import is_map, is_widening
from rushlight.ir.graph import Number, Value
from rushlight.ir.leaves import as_number
from rushlight.ir.reductions import Reduce
from rushlight.ir.views import View, dense_strides, is_reshape, layout, reshape, select


def plain(x: Value) -> Value:
    """What `x` is beneath reshapes, and beneath casts from one float type to another."""
    while is_reshape(x) or (is_map(x, "cast") and x.dtype.is_float and x.inputs[0].dtype.is_float):
        x = x.inputs[0]
    return x


def unchanged(x: Value) -> Value:
    """As `plain`, but it stops at a cast to a narrower type, which rounds and may overflow."""
    while is_reshape(x) or (is_widening(x) and x.inputs[0].dtype.is_float):
        x = x.inputs[0]
    return x


def operands(x: Value, name: str) -> tuple[Value, ...]:
    """The operands of the scalar op `name`, if `x` is that; otherwise none."""
    return plain(x).inputs if is_map(plain(x), name) else ()


def either_way(x: Value, name: str) -> list[tuple[Value, Value]]:
    """Both orders of the operands of the commutative op `name`, if `x` is that."""
    return [(pair[0], pair[1]), (pair[1], pair[0])] if (pair := operands(x, name)) else []


def with_number(x: Value, name: str) -> tuple[Value, Number] | None:
    """`(y, number)` if `x` is the op `name` on those two: in that order, unless it commutes."""
    pairs = either_way(x, name)[: 2 if name in ("add", "mul", "eq") else 1]
    return next(((y, number) for y, other in pairs if (number := as_number(other)) is not None), None)


def reduced(x: Value, name: str) -> Value | None:
    """The matrix whose rows `x` reduces by `name`, if it does."""
    return plain(x).inputs[0] if plain(x).op == Reduce(name) else None


def spread_along_rows(x: Value, rows: Size, width: Size) -> Value | None:
    """The value with one number for each row, if `x`, seen as a matrix, repeats those."""
    return _repeated(x, View((rows, width), (*dense_strides((rows,)), 0), 0), rows)


def spread_over_rows(x: Value, rows: Size, width: Size) -> Value | None:
    """The one row, if `x`, seen as a matrix, repeats it."""
    return _repeated(x, View((rows, width), (0, *dense_strides((width,))), 0), width)


def is_position_table(x: Value) -> bool:
    """Whether `x [B, S, H, D]` is the same for every sequence and head, as RoPE's cos and sin are."""
    strides = layout(x)[1].strides
    return strides[0] == strides[2] == 0


def position_table(x: Value) -> Value:
    """The `[S, D]` that such an `x` repeats."""
    return select(select(x, 2, 0), 0, 0)


def _repeated(x: Value, wanted: View, count: Size) -> Value | None:
    if x.numel != wanted.shape[0] * wanted.shape[1]:
        return None
    base, view = layout(reshape(plain(x), wanted.shape))
    return base if view == wanted and base.numel == count else None
