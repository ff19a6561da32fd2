"""Ops on sizes. They become integer expressions, and run no kernel."""

from __future__ import annotations

from rushlight import ir
from rushlight.core.errors import UnsupportedError
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ir.views import layout
from rushlight.ops.registry import lowers


@lowers("sym_size.int", "aten.sym_size.int")
def sym_size(x: Value, dim: int) -> Size:
    return x.shape[ir.axis_of(x, dim)]


@lowers("et_vk.select_as_symint")
def select_as_symint(x: Value, dim: int, index: int) -> Size:
    return item(ir.select(x, dim, index))


@lowers("aten._local_scalar_dense")
def item(x: Value) -> Size:
    base, view = layout(x)
    if not isinstance(view.offset, int):
        raise UnsupportedError("a size or position is read from a place that depends on a dynamic shape")
    return ir.host_element(base, view.offset)


@lowers("add", "executorch_prim.add.Scalar")
def add(a: Size, b: Size) -> Size:
    return a + b


@lowers("sub", "executorch_prim.sub.Scalar")
def sub(a: Size, b: Size) -> Size:
    return a - b


@lowers("mul", "executorch_prim.mul.Scalar")
def mul(a: Size, b: Size) -> Size:
    return a * b


@lowers("floordiv", "executorch_prim.floordiv.Scalar")
def floordiv(a: Size, b: Size) -> Size:
    return a // b
