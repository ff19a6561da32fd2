"""Attention over a cache that many sequences share. `core.batch` explains lanes, slots and segments."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.core.expr import Size
from rushlight.ir.attention import AppendHeads
from rushlight.ir.graph import Live, Node, Primitive, Type, Value
from rushlight.ir.reductions import Composite


@dataclass(frozen=True)
class PagedAttention(Primitive):
    """Each token of `q [1, T, H, D]` attends to its own sequence, up to itself, giving `[1, T, H, E]`.

    The other operands:
        keys `[1, slots, G, D]` and values `[1, slots, G, E]`, which already hold these tokens' own;
        positions and lanes, both `[T]`;
        pages `[lanes, context]`, the slot of each position;
        segments, which let neighbouring tokens share their reading of the cache, and may have no rows;
        sinks, `[H]` or empty: for each head, a score that takes its share of the softmax and adds no value.
    """

    scale: float
    longest: Size
    """No token sees more keys."""
    window: int | None = None
    """If set, a token sees only this many of the latest keys, with its own among them."""
    softcap: float | None = None
    """If set, a score becomes `softcap * tanh(score / softcap)`."""

    def infer(self, *inputs: Value) -> Type:
        return Type((*inputs[0].shape[:3], inputs[2].shape[3]), DType.F32)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        [queries], [keys], [values], positions, lanes, pages, _, sinks = arrays
        sharing, mixed = queries.shape[1] // keys.shape[1], []
        for q, position, lane in zip(queries, positions, lanes, strict=True):
            slots = pages[lane, : position + 1][-(self.window or 0) :]
            scores = np.einsum("hd,thd->ht", q, keys[slots].repeat(sharing, axis=1)) * self.scale
            if self.softcap is not None:
                scores = self.softcap * np.tanh(scores / self.softcap)
            scores = np.column_stack([scores, sinks]) if sinks.size else scores
            weights = np.exp(scores - scores.max(axis=1, keepdims=True))
            weights = weights[:, : len(slots)] / weights.sum(axis=1, keepdims=True)
            mixed.append(np.einsum("ht,thd->hd", weights, values[slots].repeat(sharing, axis=1)))
        return np.array([mixed])


@dataclass(frozen=True)
class AppendAndAttend(Composite):
    """Both ops as one, which decoding does in one dispatch. The results are attention's, then the caches.

    The operands are `append`'s, and then those of `attend` that are not `append`'s results.
    """

    overwrites: ClassVar[Mapping[int, int]] = AppendHeads.overwrites
    append: AppendHeads
    attend: PagedAttention

    def infer(self, *inputs: Value) -> list[Type]:
        return [value.type for value in self.decompose(*inputs)]

    def decompose(self, *inputs: Value) -> list[Value]:
        q, keys, values = Node(self.append, inputs[:-5]).outputs
        return [self.attend(q, keys, values, *inputs[-5:]), keys, values]
