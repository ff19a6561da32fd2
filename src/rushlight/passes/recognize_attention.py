"""Attention that was exported as two products around a softmax becomes one op, which stores no scores."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace

from rushlight.core.expr import Shape
from rushlight.ir.attention import Attention
from rushlight.ir.elementwise import apply, is_map, where, widen
from rushlight.ir.graph import Graph, Operand, Value, substitute
from rushlight.ir.leaves import as_number
from rushlight.ir.matmul import Matmul
from rushlight.ir.reductions import Softmax
from rushlight.ir.views import broadcast_to, layout, move_axis, reshape, strided, unreshaped
from rushlight.passes.compose_views import composed
from rushlight.passes.masks import unrepeated
from rushlight.passes.patterns import (
    either_way,
    operands,
    plain,
    reduced,
    spread_along_rows,
    unchanged,
    with_number,
)


@dataclass(frozen=True)
class _Scores:
    """`product * scale` plus any `mask`, or the mask alone wherever `replaced` is true."""

    product: Value
    scale: float = 1.0
    mask: Value | None = None
    replaced: Value | None = None


def recognize_attention(graph: Graph) -> Graph:
    uses = graph.use_counts()
    products = (node.outputs[0] for node in graph.nodes() if isinstance(node.op, Matmul))
    return substitute(graph, {x: fused for x in products if (fused := _attention(x, uses))})


def _attention(mixed: Value, uses: Counter[Value]) -> Value | None:
    weights, values = mixed.inputs
    softmax = _guarded_softmax(weights) or plain(weights)
    if not isinstance(softmax.op, Softmax) or not _is_only_reader(weights, softmax, uses):
        return None
    scores = _scores(softmax.inputs[0])
    if scores is None or scores.product.shape != weights.shape or softmax.shape[1] != weights.shape[2]:
        return None

    outer = _batch_and_heads(scores)
    (q, q_scale), (k, k_scale) = (_unscaled(_by_head(x, outer)) for x in scores.product.inputs)
    v = composed(move_axis(_by_head(values, outer), 2, 3))
    shape = (*outer, *weights.shape[1:])
    masks = [broadcast_to(unrepeated(reshape(x, shape)), shape) for x in (scores.mask, scores.replaced) if x]
    op = Attention(scores.scale * q_scale * k_scale, None, safe_softmax=softmax is not plain(weights))
    heads = op(*(move_axis(x, 1, 2) for x in (q, k, v)), *masks)
    return reshape(move_axis(heads, 2, 1), mixed.shape)


def _guarded_softmax(weights: Value) -> Value | None:
    """The softmax, if `weights` is one but for zeros in the rows whose scores are all minus infinity."""
    if not (choice := operands(weights, "where")) or as_number(choice[1]) != 0:
        return None
    softmax = plain(choice[2])
    if not isinstance(softmax.op, Softmax):
        return None
    is_blind = spread_along_rows(choice[0], *softmax.shape)
    tested = _all_minus_infinity(is_blind) if is_blind else None
    return softmax if tested and plain(tested) is plain(softmax.inputs[0]) else None


def _all_minus_infinity(test: Value) -> Value | None:
    """The `x` in `max(x) == -inf` or in `not any(not (x == -inf))`, each along rows."""
    if found := with_number(test, "eq"):
        return reduced(found[0], "max") if found[1] == -math.inf else None
    for name in ("not", "cast", "sum", "cast", "not"):
        inner = reduced(test, name) if name == "sum" else next(iter(operands(test, name)), None)
        if inner is None:
            return None
        test = inner
    found = with_number(test, "eq")
    return found[0] if found and found[1] == -math.inf else None


def _is_only_reader(weights: Value, softmax: Value, uses: Counter[Value]) -> bool:
    """If the model returns its attention weights too, they have to be stored anyway."""
    while uses[weights] == 1 and weights is not softmax:
        weights = weights.inputs[-1]
    return uses[weights] == 1


def _scores(x: Value, depth: int = 8) -> _Scores | None:
    """A half-precision model's scores gain from staying in f32. Any other model rounds them on purpose."""
    scores = _last_step(plain(x), depth)
    is_rounded = unchanged(x) is not plain(x)
    return None if scores and is_rounded and scores.product.inputs[0].dtype.bits >= 32 else scores


def _last_step(x: Value, depth: int) -> _Scores | None:
    """The depth keeps the search out of what a mask was computed from."""
    if isinstance(x.op, Matmul):
        return _Scores(x)
    if depth == 0:
        return None

    def before(inner: _Scores) -> Operand:
        return unrepeated(reshape(inner.mask, x.shape)) if inner.mask else 0.0

    if (scaled := _scaling(x)) and (inner := _scores(scaled[0], depth - 1)):
        mask = broadcast_to(apply("mul", before(inner), scaled[1]), x.shape) if inner.mask else None
        return replace(inner, scale=inner.scale * scaled[1], mask=mask)
    for rest, term in either_way(x, "add"):
        if inner := _scores(rest, depth - 1):
            mask = widen(unrepeated(term)) + before(inner) if inner.mask else widen(unrepeated(term))
            return replace(inner, mask=broadcast_to(mask, x.shape))
    if is_map(x, "where"):
        condition, *sides = x.inputs
        for side, filler in enumerate(map(as_number, sides)):
            if filler is not None and (inner := _scores(sides[1 - side], depth - 1)):
                terms = (filler, before(inner)) if side == 0 else (before(inner), filler)
                mask = where(unrepeated(condition), *terms)
                replaced = unrepeated(condition) if side == 0 else apply("not", unrepeated(condition))
                if inner.replaced:
                    replaced = replaced | unrepeated(reshape(inner.replaced, x.shape))
                return replace(
                    inner, mask=broadcast_to(mask, x.shape), replaced=broadcast_to(replaced, x.shape)
                )
    return None


def _scaling(x: Value) -> tuple[Value, float] | None:
    """`(y, factor)` if `x` is `y` times a positive number."""
    for name, power in (("mul", 1), ("div", -1)):
        if (found := with_number(x, name)) and 0 < found[1] < math.inf and found[0].dtype.is_float:
            return found[0], found[1] ** power
    return None


def _batch_and_heads(scores: _Scores) -> Shape:
    """The two axes that the product's first was made of, which a mask or the queries may still show."""
    planes = scores.product.shape[0]
    for x in (scores.mask, unreshaped(scores.product.inputs[0])):
        if x and x.rank == 4 and x.shape[0] * x.shape[1] == planes and isinstance(x.shape[1], int):
            return x.shape[:2]
    return (1, planes) if isinstance(planes, int) else (planes, 1)


def _by_head(x: Value, outer: Shape) -> Value:
    return composed(reshape(x, (*outer, *x.shape[1:])))


def _unscaled(x: Value) -> tuple[Value, float]:
    """SDPA's decomposition scales queries and keys, which would give each a dispatch and a buffer."""
    base, view = layout(x)
    if (scaled := _scaling(base)) is None or unchanged(base) is not plain(base):
        return x, 1.0
    return composed(strided(scaled[0], view.shape, view.strides, view.offset)), scaled[1]
