"""A batch of whole texts, as an encoder sees them, and pooling each text's tokens into one vector."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir import Value
from rushlight.ir.graph import Guard

SHORTEST = 4
"""Texts are padded to at least this length."""
POOLINGS = ("cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken")

# It is finite, since fast math promises nothing of infinity.
_HIDDEN = -1e30


class Texts:
    """`B` texts, each padded on the right to `L` tokens. Activations are `[B * L, channels]`.

    It declares three inputs:
        tokens `[B * L]`;
        positions `[L]`, which count from 0;
        spans `[B, 3]`: each text's length, the first token that is pooled, and where a pair's second starts.

    Buffers are sized for `most_tokens` in all, and not for the most texts at the greatest length.
    """

    def __init__(self, trace: ir.Trace, longest: int, most_tokens: int) -> None:
        self._trace, self._most_tokens = trace, max(most_tokens, longest)
        self.context = longest
        self.length = expr.symbol("length", SHORTEST, longest)
        self.count = expr.within_budget("texts", self.length, self._most_tokens)
        self.tokens = trace.input([self.count * self.length], DType.I32, "tokens")
        self.positions = trace.input([self.length], DType.I32, "positions")
        spans = trace.input([self.count, 3], DType.I32, "spans")
        self._lengths, self._first_pooled, self._second = (ir.narrow(spans, 1, i, 1) for i in range(3))

    def finish(self, results: Value) -> ir.Graph:
        """The graph that computes `results`, and refuses a call with too many tokens."""
        graph = self._trace.finish([results])
        budget = Guard(self.tokens.numel, self._most_tokens, "a batch holds {right} tokens, not {left}")
        return replace(graph, guards=(budget, *graph.guards))

    def by_text(self, x: Value, *inner: expr.Size) -> Value:
        """`[B * L, ...]` as `[B, L, *inner]`."""
        return ir.reshape(x, (self.count, self.length, *inner))

    def by_token(self, x: Value) -> Value:
        """`[B, L, ...]` as `[B * L, channels]`."""
        return ir.reshape(x, (self.count * self.length, expr.product(x.shape[2:])))

    @property
    def is_second(self) -> Value:
        """`[B, L]`: whether a token belongs to the second text of a pair."""
        return ir.iota(self.length) >= self._second

    @cached_property
    def mask(self) -> Value:
        """`[B, 1, 1, L]`: what attention adds to its scores, to hide the padding."""
        mask = ir.where(ir.iota(self.length) < self._lengths, 0.0, _HIDDEN)
        return ir.reshape(mask, (self.count, 1, 1, self.length))

    def pool(self, x: Value, mode: str) -> Value:
        """`[B, channels]`, by one of `POOLINGS`."""
        if mode in ("cls", "lasttoken"):
            place = self._first_pooled if mode == "cls" else self._lengths - 1
            rows = ir.iota(self.count) * self.length + ir.reshape(place, [self.count])
            return ir.take(x, rows, checked=False)
        x, places = self.by_text(x, x.shape[1]), ir.iota(self.length)
        is_pooled = ir.unsqueeze((places >= self._first_pooled) & (places < self._lengths), 2)
        if mode == "max":
            return ir.reduce("max", ir.where(is_pooled, x, _HIDDEN), [1])
        count = ir.widen(self._lengths - self._first_pooled)
        if mode == "weightedmean":  # A token weighs its position, counted from 1.
            x = x * ir.unsqueeze(places + 1, 1)
            count = count * (self._lengths + self._first_pooled + 1) * 0.5
        total = ir.reduce("sum", ir.where(is_pooled, x, 0.0), [1])
        return total / (ir.apply("sqrt", count) if mode == "mean_sqrt_len_tokens" else count)


def normalize(x: Value) -> Value:
    """Rows of length 1."""
    length = ir.apply("sqrt", ir.reduce("sum", x * x, [1], keep=True))
    return x / ir.apply("maximum", length, 1e-12)
