"""The layers that treat each token by itself."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir import Value, weights
from rushlight.nn.weights import Weights


def embedding(w: Weights, tokens: Value, vocab_size: int, hidden_size: int) -> Value:
    """The host has checked the tokens."""
    x = ir.cast(ir.take(w.matrix("weight", vocab_size, hidden_size), tokens, checked=False), DType.F32)
    if low_rank := w.low_rank((vocab_size, hidden_size), is_embedding=True):
        x = x + ir.linear(
            ir.take(ir.constant(low_rank.up), tokens, checked=False), ir.constant(low_rank.down.T)
        )
    return x


def linear(
    w: Weights,
    x: Value,
    out_features: int,
    *,
    bias: bool = False,
    order: Callable[[Value], Value] | None = None,
) -> Value:
    """If a file has moved the weight's columns, `order` moves x's alike. An adapter's stay in place."""
    shape = out_features, _width(x)
    moved = order(x) if order and not w.replacement("weight", shape) else None
    return _project(w, x, w.matrix("weight", *shape), [out_features], bias=bias, moved=moved)[0]


def linears(w: Weights, x: Value, sizes: Sequence[int], *, bias: bool = False) -> list[Value]:
    """Projections that a checkpoint stores as one, end to end."""
    return _project(w, x, w.matrix("weight", sum(sizes), _width(x)), sizes, bias=bias)


def lm_head(w: Weights, x: Value, vocab_size: int, tied_to: Weights | None) -> Value:
    """As in Transformers, a head that was saved with values of its own outranks a tie to the embedding."""
    shape = vocab_size, _width(x)
    matrix = w.matrix if tied_to is None or "weight" in w else tied_to.tied_matrix
    weight = w.replacement("weight", shape) or matrix("weight", *shape)
    return _project(w, x, weight, [vocab_size], bias=False)[0]


def gain(w: Weights, size: int, *, plus_one: bool = False) -> Value:
    """A norm's. With `plus_one`, the checkpoint holds its difference from 1."""
    weight = w.array("weight", size)
    return weight + 1.0 if plus_one else weight


def rms_norm(w: Weights, x: Value, eps: float, *, plus_one: bool = False) -> Value:
    return ir.norm(x, gain(w, _width(x), plus_one=plus_one), eps)


def gated_mlp(
    w: Weights,
    x: Value,
    intermediate_size: int,
    *,
    bias: bool = False,
    activation: Callable[[Value], Value] = ir.silu,
) -> Value:
    gate, up = (linear(w[name], x, intermediate_size, bias=bias) for name in ("gate_proj", "up_proj"))
    return linear(w["down_proj"], activation(gate) * up, _width(x), bias=bias)


def _project(
    w: Weights, x: Value, weight: Value, sizes: Sequence[int], *, bias: bool, moved: Value | None = None
) -> list[Value]:
    """An adapter's factors stay apart from the weight, which may be quantised."""
    low_rank, results = w.low_rank((sum(sizes), _width(x))), []
    for start, stop in pairwise(accumulate(sizes, initial=0)):
        y = ir.linear(moved or x, weight if len(sizes) == 1 else weights.rows(weight, start, stop))
        if bias:
            y = y + ir.narrow(w.array("bias", sum(sizes)), 0, start, stop - start)
        if low_rank:
            y = y + ir.linear(ir.linear(x, ir.constant(low_rank.down)), ir.constant(low_rank.up[start:stop]))
            y = y if low_rank.bias is None else y + ir.constant(low_rank.bias[start:stop])
        results.append(y)
    return results


def _width(x: Value) -> int:
    return expr.upper(x.shape[-1])
