"""Sampling tokens from their scores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from rushlight.core.batch import Settings
from rushlight.core.dtypes import Array, DType
from rushlight.core.expr import Size
from rushlight.ir.graph import Live, Primitive, Type, Value


@dataclass(frozen=True)
class Sample(Primitive):
    """For each row of `scores [R, V]`, a token; or -1 if the highest score is NaN or infinite.

    The second operand holds each row's `Settings`, whose penalties have been applied already. A greedy row
    takes the first of its highest scores. A cut keeps whatever ties with its last token.

    A draw is the highest score after Gumbel noise. Unlike a walk along the cumulative distribution, that
    seldom changes when scores are rounded differently, so a seed survives a change of route or of batch.
    """

    draws: Size
    """0 promises that every row is greedy."""

    def infer(self, *inputs: Value) -> Type:
        return Type(inputs[0].shape[:1], DType.I64)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        rows = zip(*arrays, strict=True)
        return np.array([_sample(scores, Settings(*settings)) for scores, settings in rows])


@dataclass(frozen=True)
class Likeliest(Primitive):
    """`[R, 1 + count, 2]`: ids and their log-probabilities under `scores [R, V]`, none below `UNLIKELY`.

    First comes each row's token in the second operand, and then its likeliest, with the lower id first in a
    tie. Where too few scores are finite, the id is V.
    """

    UNLIKELY: ClassVar[float] = -9999.0
    count: int

    def infer(self, *inputs: Value) -> Type:
        return Type((inputs[0].shape[0], 1 + self.count, 2), DType.F32)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        scores, tokens = arrays
        logprobs = scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)
        logprobs = np.pad(logprobs, ((0, 0), (0, self.count)), constant_values=-np.inf)
        ranked = np.argsort(-logprobs, axis=1, kind="stable")[:, : self.count]
        ranked[np.isinf(np.take_along_axis(logprobs, ranked, 1))] = scores.shape[1]
        ids = np.column_stack([np.maximum(tokens, 0), ranked])
        return np.stack([ids, np.maximum(np.take_along_axis(logprobs, ids, 1), self.UNLIKELY)], axis=2)


def _sample(scores: Array, settings: Settings) -> int:
    if not np.isfinite(scores.max()):
        return -1
    if settings.noise:
        scores = (scores - scores.max()) / settings.temperature
        kept = scores >= _lowest_kept(scores, int(settings.top_k), settings.top_p)
        kept &= np.exp(scores) >= settings.min_p
        seeds = int(settings.first_seed), int(settings.second_seed)
        noise = _gumbel(len(scores), *seeds, int(settings.position))
        scores = np.where(kept, scores + noise, -np.inf)
    return int(scores.argmax())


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
