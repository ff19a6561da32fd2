"""Attention's backward pass. It computes each score again where it is needed, and stores none."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir.elementwise import apply, cast, where, widen
from rushlight.ir.graph import Type, Value
from rushlight.ir.leaves import full, iota
from rushlight.ir.matmul import matmul
from rushlight.ir.movement import Copy
from rushlight.ir.reductions import Composite, reduce
from rushlight.ir.views import broadcast_to, move_axis, reshape, transpose, unsqueeze


@dataclass(frozen=True)
class Scoring(Composite):
    """An op on the scores of `q [B, S, H, D]` against `k [B, T, H, D]`, its first two operands.

    The last two are `firsts [S]`, the first key that each query sees, which never decreases, and a mask
    `[B, H, S, T]`, which is added to the scores.
    """

    scale: float
    causal: bool
    softcap: float | None
    rounds_terms: bool
    """Set if the operands are f16, and scaled so that f16 holds the terms that a gradient sums."""

    def scores(self, inputs: Sequence[Value]) -> tuple[Value, Value | float]:
        """`[B, H, S, T]`, and their slopes against the products that they come from."""
        q, k, *_, firsts, mask = inputs
        scores, keys = _products(q, k) * self.scale, iota(k.shape[1])
        slopes: Value | float = self.scale
        if self.softcap is not None:
            squashed = apply("tanh", scores / self.softcap)
            scores, slopes = squashed * self.softcap, (1 - squashed * squashed) * self.scale
        is_seen = keys >= unsqueeze(firsts, 1)
        if self.causal:
            is_seen = is_seen & (keys <= unsqueeze(iota(q.shape[1]), 1))
        return where(is_seen, scores + mask, -math.inf), slopes


@dataclass(frozen=True)
class LogTotals(Scoring):
    """`[B, H, S]`: the log of each softmax's denominator, or 0 for a query that sees nothing."""

    def infer(self, *inputs: Value) -> Type:
        return Type(inputs[-1].shape[:3], DType.F32)

    def decompose(self, *inputs: Value) -> Value:
        scores = self.scores(inputs)[0]
        largest = reduce("max", scores, [3])
        total = reduce("sum", apply("exp", scores - unsqueeze(largest, 3)), [3])
        return where(apply("eq", largest, -math.inf), 0.0, largest + apply("log", total))


@dataclass(frozen=True)
class AttentionGradient(Scoring):
    """The gradient of one operand, with a head for each query head.

    After q and k come v, the result's gradient, the `LogTotals`, and the dot products `[B, H, S]` of the
    result and its gradient.
    """

    of: Literal["q", "k", "v"]

    def infer(self, *inputs: Value) -> Type:
        return Type(inputs["qkv".index(self.of)].shape, DType.F32)

    def decompose(self, *inputs: Value) -> Value:
        q, k, v, dy, log_totals, overlaps = inputs[:6]
        scores, slopes = self.scores(inputs)
        weights = apply("exp", scores - unsqueeze(log_totals, 3))
        if self.of != "v":
            weights = weights * (_products(dy, v) - unsqueeze(overlaps, 3)) * slopes
        mixed = move_axis(widen({"q": k, "k": q, "v": dy}[self.of]), 1, 2)
        return move_axis(matmul(weights if self.of == "q" else transpose(weights), mixed), 2, 1)


@dataclass(frozen=True)
class Attended:
    """One use of attention, with its operands as `ir.attention` takes them."""

    q: Value
    k: Value
    v: Value
    scale: float
    causal: bool
    mask: Value | None = None
    firsts: Value | None = None
    softcap: float | None = None
    in_halves: bool = False
    """Whether the products' operands may be rounded to f16, for tensor cores."""

    def log_totals(self) -> Value:
        return LogTotals(*self._settings)(*map(self._by_head, (self.q, self.k)), *self._limits())

    def gradients(self, y: Value, dy: Value, log_totals: Value) -> list[Value]:
        """Of q, k and v, in f32."""
        dy, v = widen(dy), widen(self.v)
        dy_unit, v_unit = self._units(dy, v) if self.in_halves else (widen(1.0), widen(1.0))
        if self.in_halves:
            y, dy, v = widen(y) / v_unit, dy / dy_unit, v / v_unit
        overlaps = reduce("sum", move_axis(widen(y) * dy, 1, 2), [3])
        operands = *map(self._by_head, (self.q, self.k, v, dy)), widen(log_totals), overlaps, *self._limits()
        dq, dk, dv = (AttentionGradient(*self._settings, of)(*operands) for of in ("q", "k", "v"))
        dk, dv = _summed_heads(dk, self.k.shape[2]), _summed_heads(dv, self.v.shape[2])
        if not self.in_halves:
            return [dq, dk, dv]
        return [dq * (dy_unit * v_unit), dk * (dy_unit * v_unit), dv * dy_unit]

    @property
    def _settings(self) -> tuple[float, bool, float | None, bool]:
        return self.scale, self.causal, self.softcap, self.in_halves

    def _units(self, dy: Value, v: Value) -> tuple[Value, Value]:
        """What to divide them by, so that the terms are as large as can be, and none overflows f16.

        With values of at most 1, a term is at most twice the head's size times the scale times dy's peak.
        """
        dy_peak, v_peak = (apply("maximum", reduce("max", apply("abs", x), range(4)), 1e-30) for x in (dy, v))
        return dy_peak * (max(1, expr.upper(v.shape[3]) * abs(self.scale)) / 2**14), v_peak

    def _by_head(self, x: Value) -> Value:
        return _repeated_heads(self._halved(x) if self.in_halves else widen(x), self.q.shape[2])

    def _halved(self, x: Value) -> Value:
        return x if x.dtype is DType.F16 else Copy("halved")(cast(x, DType.F16))

    def _limits(self) -> tuple[Value, Value]:
        batch, queries, heads, _ = self.q.shape
        mask = broadcast_to(widen(self.mask or 0.0), (batch, heads, queries, self.k.shape[1]))
        return self.firsts or full((queries,), 0, DType.I32), mask


def _products(a: Value, b: Value) -> Value:
    return matmul(move_axis(widen(a), 1, 2), move_axis(widen(b), 1, 3))


def _repeated_heads(x: Value, heads: Size) -> Value:
    batch, length, groups, channels = x.shape
    copies = broadcast_to(unsqueeze(x, 3), (batch, length, groups, heads // groups, channels))
    return reshape(copies, (batch, length, heads, channels))


def _summed_heads(x: Value, groups: Size) -> Value:
    batch, length, heads, channels = x.shape
    if heads == groups:
        return x
    return reduce("sum", reshape(x, (batch, length, groups, heads // groups, channels)), [3])
