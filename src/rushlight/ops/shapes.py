"""Views and copies, none of which moves any data here."""

from __future__ import annotations

from collections.abc import Sequence

from rushlight import ir
from rushlight.core import expr
from rushlight.core.errors import ShapeError
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ops.registry import lowers


@lowers(
    "aten.alias_copy",
    "aten.clone",
    "aten._to_copy",
    "dim_order_ops._clone_dim_order",
    "dim_order_ops._to_dim_order_copy",
    "et_vk.prepack",
)
def identity(x: Value, *_: object) -> Value:
    """Values have no layout, and the registry casts the result."""
    return x


@lowers("aten.view_copy", "executorch_prim.et_view")
def view(x: Value, size: Sequence[Size]) -> Value:
    return ir.reshape(x, size)


@lowers("aten.permute_copy")
def permute(x: Value, dims: Sequence[int]) -> Value:
    return ir.permute(x, dims)


@lowers("aten.unsqueeze_copy")
def unsqueeze(x: Value, dim: int) -> Value:
    return ir.unsqueeze(x, dim)


@lowers("aten.select_copy.int")
def select(x: Value, dim: int, index: Size) -> Value:
    return ir.select(x, dim, index)


@lowers("aten.slice_copy.Tensor")
def slice_(
    x: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1
) -> Value:
    if step < 1:
        raise ShapeError(f"a slice's step must be positive, not {step}")
    size = x.shape[ir.axis_of(x, dim)]
    first = 0 if start is None else _clamped(start, size)
    stop = size if end is None else _clamped(end, size)
    return ir.narrow(x, dim, first, expr.ceildiv(expr.maximum(stop - first, 0), step), step)


def _clamped(position: Size, size: Size) -> Size:
    """A slice's bound in `0..size`. A negative one counts from the end."""
    negative = expr.minimum(expr.maximum(-position, 0), 1)
    return expr.minimum(expr.maximum(position + negative * size, 0), size)
