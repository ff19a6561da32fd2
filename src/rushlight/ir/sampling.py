"""Choosing a token from its scores."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.ir.graph import Live, Primitive, Type, Value


@dataclass(frozen=True)
class Choose(Primitive):
    """The token with the first highest score, as `[1]`; or -1 if that score is NaN or infinite.

    Operands: `logits [V]`, the `seen [V]` tokens that the penalty applies to, `SETTINGS` as f32, and a 0-d
    counter that gives each draw from one seed its own noise. Only a draw reads more than the penalty. Top-k
    is 0 for all, and the seeds are integers below 2^24. A cut keeps whatever ties with its last token.

    A draw is the highest score after Gumbel noise. Unlike a walk along the cumulative distribution, that
    seldom changes when scores are rounded differently, so a seed survives a change of route.
    """

    draws: bool

    def infer(self, *inputs: Value) -> Type:
        return Type((1,), DType.I64)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        logits, seen, settings, counter = (array.astype(np.float64) for array in arrays)
        penalty, temperature, top_k, top_p, min_p, *seeds = settings
        scores = np.where(seen, np.where(logits < 0, logits * penalty, logits / penalty), logits)
        if not np.isfinite(scores.max()):
            return np.array([-1])
        if self.draws:
            scores = (scores - scores.max()) / temperature
            kept = scores >= _lowest_kept(scores, int(top_k), top_p)
            kept &= np.exp(scores) >= min_p
            scores = np.where(kept, scores + _gumbel(len(scores), *map(int, [*seeds, counter])), -np.inf)
        return np.array([scores.argmax()])


def _lowest_kept(scores: Array, top_k: int, top_p: float) -> float:
    ranked = np.sort(scores)[::-1]
    if 0 < top_k < len(ranked):
        ranked = ranked[ranked >= ranked[top_k - 1]]
    mass = np.cumsum(np.exp(ranked))
    return float(ranked[np.searchsorted(mass, top_p * mass[-1]) if top_p < 1 else -1])


def _gumbel(count: int, first: int, second: int, counter: int) -> Array:
    seeds = _scramble(np.array([first, second], np.uint32))
    keys = _scramble(seeds + _scramble(seeds[::-1] ^ np.array([counter, counter + 2**31], np.uint32)))
    bits = _scramble(_scramble(np.arange(count, dtype=np.uint32) + keys[0]) ^ keys[1])
    return np.asarray(-np.log(-np.log1p(-(bits + 0.5) / 2**32)))


def _scramble(bits: Array) -> Array:
    """MurmurHash3's finalising constants."""
    bits = (bits ^ (bits >> 16)) * np.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * np.uint32(0xC2B2AE35)
    return np.asarray(bits ^ (bits >> 16))
