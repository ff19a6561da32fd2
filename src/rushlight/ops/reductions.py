"""Reductions. Where an op takes a list of axes, an empty or missing list means all of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir import Value
from rushlight.ir.leaves import is_empty
from rushlight.ops.arithmetic import power
from rushlight.ops.registry import lowers

Axes: TypeAlias = int | Sequence[int] | None


def _axes(x: Value, dims: Axes) -> list[int]:
    if dims is None or isinstance(dims, Sequence):
        return list(dims or range(x.rank))
    return [int(dims)]


def _plain(name: str) -> Callable[..., Value]:
    def lowering(x: Value, dims: Axes = None, keep: bool = False) -> Value:
        return ir.reduce(name, x, _axes(x, dims), keep=keep)

    return lowering


def _with_position(name: str) -> Callable[..., list[Value]]:
    def lowering(x: Value, dim: int, keep: bool = False) -> list[Value]:
        return [ir.reduce(kind, x, [dim], keep=keep) for kind in (name, f"arg{name}")]

    return lowering


for _name in ("max", "min"):
    lowers(f"aten.a{_name}", f"aten.{_name}")(_plain(_name))
    lowers(f"aten.arg{_name}")(_plain(f"arg{_name}"))
    lowers(f"aten.{_name}.dim")(_with_position(_name))


@lowers("aten.sum.dim_IntList")
def sum_(x: Value, dims: Axes = None, keep: bool = False, *_: object, dtype: DType) -> Value:
    return ir.reduce("sum", ir.cast(x, dtype), _axes(x, dims), keep=keep)


@lowers("aten.prod.dim_int")
def prod(x: Value, dims: Axes, keep: bool = False, *_: object, dtype: DType) -> Value:
    return ir.reduce("prod", ir.cast(x, dtype), _axes(x, dims), keep=keep)


@lowers("aten.prod")
def prod_of_all(x: Value, *_: object, dtype: DType) -> Value:
    return prod(x, None, dtype=dtype)


@lowers("aten.mean.dim")
def mean(x: Value, dims: Axes = None, keep: bool = False, *_: object) -> Value:
    return ir.mean(ir.widen(x), _axes(x, dims), keep=keep)


@lowers("aten.mean")
def mean_of_all(x: Value, *_: object) -> Value:
    return mean(x)


@lowers("aten.any", "aten.any.dim", "aten.any.dims", "aten._is_any_true")
def any_(x: Value, dims: Axes = None, keep: bool = False) -> Value:
    """A count, since it is defined over an empty axis. Here an empty list of axes means none."""
    axes = dims if isinstance(dims, Sequence) else _axes(x, dims)
    return ir.reduce("sum", ir.cast(x, DType.BOOL), axes, keep=keep)


@lowers("aten._is_all_true")
def all_true(x: Value) -> Value:
    return ir.apply("not", any_(ir.apply("not", x)))


@lowers("aten.var_mean.correction")
def var_mean(x: Value, dims: Axes = None, correction: float | None = None, keep: bool = False) -> list[Value]:
    """In two passes, since the mean of the squares loses everything where the mean is large."""
    x, axes = ir.widen(x), _axes(x, dims)
    center = ir.mean(x, axes, keep=True)
    deviations = x - center
    squares = ir.reduce("sum", deviations * deviations, axes, keep=keep)
    count = expr.product(x.shape[axis] for axis in axes) if x.rank else 1
    freedom = ir.apply("maximum", ir.widen(count) - (1.0 if correction is None else correction), 0)
    return [squares / freedom, ir.reshape(center, squares.shape)]


@lowers("aten.var.correction", "aten.var.dim")
def var(x: Value, dims: Axes = None, correction: float | None = None, keep: bool = False) -> Value:
    """`var.dim` passes `unbiased`, which is a correction of 1 or 0."""
    return var_mean(x, dims, correction, keep)[0]


@lowers("aten.linalg_vector_norm")
def vector_norm(x: Value, order: float = 2.0, dims: Axes = None, keep: bool = False, *_: object) -> Value:
    sizes, axes = ir.apply("abs", ir.widen(x)), _axes(x, dims)
    if math.isinf(order) and not is_empty(x):
        return ir.reduce("max" if order > 0 else "min", sizes, axes, keep=keep)
    if order == 0 or is_empty(x):
        return ir.reduce("sum", ir.widen(ir.apply("ne", sizes, 0)), axes, keep=keep)
    total = ir.reduce("sum", power(sizes, order, dtype=DType.F32), axes, keep=keep)
    return power(total, 1 / order, dtype=DType.F32)


@lowers("aten.cumsum")
def cumsum(x: Value, dim: int, *_: object, dtype: DType) -> Value:
    return ir.scan("add", ir.cast(x, dtype), dim)


@lowers("aten.cumprod")
def cumprod(x: Value, dim: int, *_: object, dtype: DType) -> Value:
    return ir.scan("mul", ir.cast(x, dtype), dim)


@lowers("aten.logcumsumexp", "aten._logcumsumexp")
def logcumsumexp(x: Value, dim: int) -> Value:
    return ir.scan("log_add_exp", ir.widen(x), dim)


def _running_extreme(name: str) -> Callable[[Value, int], list[Value]]:
    def lowering(x: Value, dim: int) -> list[Value]:
        """The position is that of the latest element to equal the extreme."""
        extremes = ir.scan(name, x, dim)
        positions = ir.coordinate(x.shape, ir.axis_of(x, dim)) if x.rank else 0
        reached = ir.apply("eq", x, extremes) | ir.apply("isnan", x)
        return [extremes, ir.scan("maximum", ir.where(reached, positions, 0), dim)]

    return lowering


lowers("aten.cummax")(_running_extreme("maximum"))
lowers("aten.cummin")(_running_extreme("minimum"))
