"""RMS and layer norms that a model spells out step by step become one op."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from rushlight.core.dtypes import DType
from rushlight.core.expr import Shape
from rushlight.ir.elementwise import cast
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.leaves import as_number
from rushlight.ir.reductions import norm
from rushlight.ir.views import reshape
from rushlight.passes.patterns import (
    either_way,
    operands,
    plain,
    reduced,
    spread_along_rows,
    spread_over_rows,
    unchanged,
    with_number,
)


class _Found(NamedTuple):
    rows: Value
    eps: float
    center: bool


def recognize_norms(graph: Graph) -> Graph:
    uses = graph.use_counts()
    found: dict[Value, _Found] = {}
    replacements: dict[Value, Value] = {}
    for value in (node.outputs[0] for node in graph.nodes()):
        if plain(value) is not value or not value.dtype.is_float:
            continue
        if match := _normalized(value):
            found[value] = match
            replacements[value] = _norm(value, match, None)
        for normed, factor in either_way(value, "mul"):
            match = found.get(plain(normed))
            if match and _is_private(normed, uses) and (gain := spread_over_rows(factor, *match.rows.shape)):
                replacements[value] = _norm(value, match, reshape(gain, match.rows.shape[1:]))
    return substitute(graph, replacements)


def _norm(value: Value, match: _Found, gain: Value | None) -> Value:
    rows = cast(match.rows, DType.F32)
    return cast(reshape(norm(rows, gain, match.eps, center=match.center), value.shape), value.dtype)


def _is_private(x: Value, uses: Counter[Value]) -> bool:
    return uses[x] == 1 and (x is plain(x) or _is_private(x.inputs[0], uses))


def _normalized(value: Value) -> _Found | None:
    """`x * rsqrt(mean(x * x) + eps)` along rows, or the same with a division by the root."""
    ways = [(x, spread, _reciprocal_root) for x, spread in either_way(value, "mul")]
    ways += [(x, spread, _root) for x, spread in either_way(value, "div")[:1]]
    for x, spread, radicand in ways:
        spread = plain(spread)
        shifted = radicand(spread.inputs[0]) if spread.inputs else None
        if not (shifted and (parts := with_number(shifted, "add")) and (squares := _averaged(parts[0]))):
            continue
        pair = operands(squares, "mul")
        if not pair or spread_along_rows(spread, *squares.shape) is not spread.inputs[0]:
            continue
        forms = [_uncentered(y, squares.shape) for y in (x, *pair)]
        if len({(unchanged(y), center) for y, center in forms}) == 1:
            return _Found(reshape(forms[0][0], squares.shape), float(parts[1]), forms[0][1])
    return None


def _root(x: Value) -> Value | None:
    return next(iter(operands(x, "sqrt")), None)


def _reciprocal_root(x: Value) -> Value | None:
    if (pair := operands(x, "div")) and as_number(pair[0]) == 1:
        return _root(pair[1])
    if (scaled := with_number(x, "mul")) and scaled[1] == 1:  # PyTorch spells `1 / y` as `reciprocal(y) * 1`.
        return _reciprocal_root(scaled[0])
    return next(iter(operands(x, "rsqrt")), None)


def _averaged(x: Value) -> Value | None:
    """The matrix whose rows `x` is the mean of."""
    quotient = with_number(x, "div")
    rows = reduced(quotient[0], "sum") if quotient else None
    return rows if quotient and rows and rows.shape[1] == quotient[1] else None


def _uncentered(x: Value, shape: Shape) -> tuple[Value, bool]:
    """`(y, True)` if `x` is `y` less the mean of each row, and otherwise `(x, False)`."""
    if (pair := operands(x, "sub")) and (mean := spread_along_rows(pair[1], *shape)):
        rows = _averaged(mean)
        if rows and rows.shape == shape and unchanged(rows) is unchanged(pair[0]):
            return pair[0], True
    return x, False
