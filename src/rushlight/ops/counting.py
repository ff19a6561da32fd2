"""How often values occur."""

from __future__ import annotations

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ir.leaves import is_empty
from rushlight.ir.tracing import require_true
from rushlight.ops.registry import lowers

# Up to this many pairs of a bin and an element, comparing them all is one dispatch, where sorting is several.
_MOST_PAIRS = 1 << 22


@lowers("aten.histc")
def histc(x: Value, bins: int = 100, low: float = 0, high: float = 0) -> Value:
    """Equal bounds stand for the data's own. What lies outside the bounds is left out."""
    ir.require_le(1, bins, "a histogram needs at least one bin")
    x = ir.widen(ir.reshape(x, [x.numel]))
    first, last = ir.widen(low), ir.widen(high)
    if low == high and not is_empty(x):
        first, last = ir.reduce("min", x, [0]), ir.reduce("max", x, [0])
        require_true(last - first < float("inf"))
        margin = ir.widen(ir.apply("eq", first, last))
        first, last = first - margin, last + margin
    places = ir.apply("minimum", ir.cast((x - first) * bins / (last - first), DType.I32), bins - 1)
    return ir.narrow(tally(ir.where((x >= first) & (x <= last), places, bins), bins + 1), 0, 0, bins)


@lowers("aten.mode")
def mode(x: Value, dim: int = -1, keep: bool = False) -> list[Value]:
    """The least of the commonest values, and the last place at which it stands."""
    if not x.rank:
        return [x, ir.full((), 0, DType.I64)]
    order = ir.argsort(x, dim)
    ordered, places = ir.take_along(x, dim, order, checked=False), ir.coordinate(x.shape, ir.axis_of(x, dim))
    starts = ir.scan("maximum", ir.where(ir.apply("ne", ordered, previous(ordered, dim)), places, 0), dim)
    end = ir.reduce("argmax", places - starts, [dim], keep=True)
    results = [ir.take_along(v, dim, end, checked=False) for v in (ordered, order)]
    return results if keep else [ir.select(result, dim, 0) for result in results]


def tally(places: Value, bins: Size) -> Value:
    """How many of a vector of `places` name each bin. The caller keeps them within range."""
    if expr.upper(bins * places.numel) <= _MOST_PAIRS:
        return ir.reduce(
            "sum", ir.cast(ir.apply("eq", ir.unsqueeze(ir.iota(bins), 1), places), DType.I32), [1]
        )
    ones = ir.full(places.shape, 1, DType.I32)
    return ir.scatter(ir.full([bins], 0, DType.I32), (1, bins, 1), places, ones, "add")


def previous(x: Value, dim: int) -> Value:
    """Each element's predecessor on an axis. The first is its own."""
    places = ir.apply("maximum", ir.iota(x.shape[ir.axis_of(x, dim)]) - 1, 0)
    return ir.take(x, places, dim, checked=False)
