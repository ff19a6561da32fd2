"""Sorting, and what is read off a sorted axis or searched for in one. Equal elements keep their order."""

from __future__ import annotations

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir import Operand, Value
from rushlight.ir.measuring import as_size, read_number
from rushlight.ops.registry import lowers


@lowers("aten.sort")
def sort(x: Value, dim: int = -1, descending: bool = False) -> list[Value]:
    return _with_values(x, dim, ir.argsort(x, dim, descending=descending))


@lowers("aten.sort.stable")
def stable_sort(x: Value, _stable: bool | None, dim: int = -1, descending: bool = False) -> list[Value]:
    return sort(x, dim, descending)


@lowers("aten.topk")
def topk(x: Value, k: Size, dim: int = -1, largest: bool = True, *_: object) -> list[Value]:
    return _with_values(x, dim, ir.argsort(x, dim, descending=largest, count=k))


@lowers("aten.kthvalue")
def kthvalue(x: Value, k: Size, dim: int = -1, keep: bool = False) -> list[Value]:
    ir.require_le(1, k, "kthvalue counts from 1, not {right}")
    order = ir.argsort(x, dim, count=k)
    return _picked(x, dim, ir.narrow(order, dim, k - 1, 1) if x.rank else order, keep)


@lowers("aten.median.dim")
def median(x: Value, dim: int, keep: bool = False) -> list[Value]:
    """The lower of two middles, or the first NaN if there is one."""
    size = x.shape[ir.axis_of(x, dim)] if x.rank else 1
    ir.require_le(1, size, "cannot take the median over an empty axis")
    nans = ir.reduce("sum", ir.cast(ir.apply("isnan", x), DType.I32), [dim], keep=True)
    rank = ir.where(nans > 0, size - nans, (size - 1) // 2)
    return _picked(x, dim, ir.take_along(ir.argsort(x, dim), dim, rank, checked=False), keep)


@lowers("aten.median")
def median_of_all(x: Value) -> Value:
    return median(ir.reshape(x, [x.numel]), 0)[0]


@lowers("aten.searchsorted.Tensor", "aten.searchsorted.Scalar")
def searchsorted(
    ordered: Value,
    needles: Operand,
    _as_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """A binary search, written out step by step. Each row of `ordered` has its own needles."""
    if sorter is not None:
        ordered = ir.take_along(ordered, -1, sorter)
    length = ordered.shape[-1]
    shape = needles.shape if isinstance(needles, Value) else ()
    found = ir.full(shape, 0, DType.I32)
    for bit in reversed(range(expr.upper(length).bit_length())):
        further = ir.apply("minimum", found + (1 << bit), length)
        place = ir.apply("maximum", further - 1, 0)
        if ordered.rank == 1:
            passed = ir.take(ordered, place, checked=False)
        else:
            passed = ir.take_along(ordered, -1, place, checked=False)
        found = ir.where(passed > needles if right or side == "right" else passed >= needles, found, further)
    return found


@lowers("aten.bucketize.Tensor", "aten.bucketize.Scalar")
def bucketize(x: Operand, boundaries: Value, _as_int32: bool = False, right: bool = False) -> Value:
    return searchsorted(boundaries, x, right=right)


@lowers("aten.repeat_interleave.Tensor")
def repeat_interleave(counts: Value, total: Size | None = None) -> Value:
    """Each position in `counts`, as many times as its count says."""
    if total is None:
        total = as_size(read_number(ir.reduce("sum", counts, [0]), 0, None))
    ends = ir.scan("add", ir.checked_index(counts, total + 1), 0)
    # An index among one fails the call unless it is 0, that is, unless the counts add up to the total.
    excess = ir.checked_index(ir.reduce("sum", counts, [0]) - total, 1)
    return searchsorted(ends, ir.iota(total), right=True) + excess


def _with_values(x: Value, dim: int, positions: Value) -> list[Value]:
    return [ir.take_along(x, dim, positions, checked=False), positions]


def _picked(x: Value, dim: int, positions: Value, keep: bool) -> list[Value]:
    results = _with_values(x, dim, positions)
    return results if keep or not x.rank else [ir.select(result, dim, 0) for result in results]
