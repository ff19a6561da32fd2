"""Which values occur, and how often."""

from __future__ import annotations

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ir.leaves import is_empty
from rushlight.ir.measuring import as_size, read_number
from rushlight.ir.tracing import require_true
from rushlight.ops.registry import lowers
from rushlight.ops.selection import true_places

# Up to this many pairs of a bin and an element, comparing them all is one dispatch, where sorting is several.
_MOST_PAIRS = 1 << 22
_MOST_COLUMNS = 32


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


@lowers("aten.bincount")
def bincount(x: Value, weights: Value | None = None, least: Size = 0) -> Value:
    highest = ir.reduce("max", ir.pad(ir.cast(x, DType.I64), [1], [0], -1), [0])
    bins = expr.maximum(as_size(read_number(highest + 1, 0, None)), least)
    places = ir.checked_index(x, bins)
    if weights is None:
        return tally(places, bins)
    return ir.scatter(ir.full([bins], 0, DType.F32), (1, bins, 1), places, weights, "add")


@lowers("aten._unique2")
def unique(x: Value, _sorted: bool = True, inverse: bool = False, counts: bool = False) -> list[Value]:
    return _unique(x, None, sort=True, inverse=inverse, counts=counts)


@lowers("aten.unique_dim")
def unique_slices(
    x: Value, dim: int, _sorted: bool = True, inverse: bool = False, counts: bool = False
) -> list[Value]:
    return _unique(x, dim, sort=True, inverse=inverse, counts=counts)


@lowers("aten.unique_consecutive")
def unique_consecutive(
    x: Value, inverse: bool = False, counts: bool = False, dim: int | None = None
) -> list[Value]:
    return _unique(x, dim, sort=False, inverse=inverse, counts=counts)


def _unique(x: Value, dim: int | None, *, sort: bool, inverse: bool, counts: bool) -> list[Value]:
    """The first of each run of equal slices, each slice's run, and the runs' lengths, where asked for."""
    slices = ir.reshape(x, [x.numel]) if dim is None else ir.move_axis(x, dim, 0)
    length = slices.shape[0]
    rows = ir.reshape(slices, (length, expr.product(slices.shape[1:])))
    order = _sorted_rows(rows) if sort else ir.iota(length)
    rows = ir.take(rows, order, checked=False)
    differs = ir.reduce("sum", ir.apply("ne", rows, previous(rows, 0)), [1])
    opens = differs | ir.apply("eq", ir.iota(length), 0)
    starts = true_places(opens)
    kept = ir.take(slices, ir.take(order, starts, checked=False), checked=False)
    runs = ir.scatter(order, (1, length, 1), order, ir.scan("add", ir.cast(opens, DType.I32), 0) - 1)
    lengths = ir.narrow(ir.concat([starts, ir.full([1], length, DType.I32)], 0), 0, 1, starts.numel) - starts
    nothing = ir.full([0], 0, DType.I64)
    return [
        ir.move_axis(kept, 0, dim or 0),
        ir.reshape(runs, x.shape if dim is None else [length]) if inverse else nothing,
        lengths if counts else nothing,
    ]


def _sorted_rows(rows: Value) -> Value:
    """The rows' positions in dictionary order: a stable sort by each column, from the last."""
    width = expr.upper(rows.shape[1])
    ir.require_le(width, _MOST_COLUMNS, "it compares slices of {left} elements, and the limit is {right}")
    ir.require_equal(rows.shape[1], width, "a slice's size and its bound")
    order = ir.iota(rows.shape[0])
    for column in reversed(range(width)):
        keys = ir.take(ir.select(rows, 1, column), order, checked=False)
        order = ir.take(order, ir.argsort(keys, 0), checked=False)
    return order


def tally(places: Value, bins: Size) -> Value:
    """How many of a vector of `places` name each bin. The caller keeps them within range."""
    if expr.upper(bins * places.numel) <= _MOST_PAIRS:
        matches = ir.apply("eq", ir.unsqueeze(ir.iota(bins), 1), places)
        return ir.reduce("sum", ir.cast(matches, DType.I32), [1])
    ones = ir.full(places.shape, 1, DType.I32)
    return ir.scatter(ir.full([bins], 0, DType.I32), (1, bins, 1), places, ones, "add")


def previous(x: Value, dim: int) -> Value:
    """Each element's predecessor on an axis. The first is its own."""
    places = ir.apply("maximum", ir.iota(x.shape[ir.axis_of(x, dim)]) - 1, 0)
    return ir.take(x, places, dim, checked=False)
