"""Attention, rotary embedding, and the step that prepares heads for a KV cache."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import ShapeError
from rushlight.core.expr import Size
from rushlight.ir.elementwise import apply, cast, where
from rushlight.ir.graph import Type, Value
from rushlight.ir.leaves import iota
from rushlight.ir.matmul import matmul
from rushlight.ir.movement import Write, concat, positions, write
from rushlight.ir.reductions import Composite, Reduce, norm, softmax
from rushlight.ir.sequences import scatter
from rushlight.ir.tracing import require_equal
from rushlight.ir.views import (
    as_rows,
    broadcast_to,
    flip,
    narrow,
    permute,
    reshape,
    select,
    transpose,
    unsqueeze,
)

_SWAP_HEADS = (0, 2, 1, 3)


@dataclass(frozen=True)
class Attention(Composite):
    """`q [B, S, H, D]` attends to `k [B, T, G, D]` and `v [B, T, G, E]`, giving `[B, S, H, E]` in f32.

    Neighbouring query heads share a key head. A fourth operand, the mask `[B, H, S, T]`, is added to the
    scores. A fifth, of bools, says where the mask replaces the score instead, as `masked_fill` does: the two
    differ for a key that holds infinity or NaN. A score of NaN or plus infinity makes its row NaN.
    """

    scale: float
    causal_offset: Size | None
    """If set, query `i` sees keys `0` to `causal_offset + i`. Kernels need not read the later values."""
    safe_softmax: bool = True
    """Whether a row of scores that are all minus infinity gives zeros, as in SDPA, rather than NaN."""

    def infer(self, *inputs: Value) -> Type:
        return Type((*inputs[0].shape[:3], inputs[2].shape[3]), DType.F32)

    def decompose(self, *inputs: Value) -> Value:
        q, k, v = (cast(permute(x, _SWAP_HEADS), DType.F32) for x in inputs[:3])
        batch, heads, queries, _ = q.shape
        groups, keys = k.shape[1:3]
        q = reshape(q, (batch, groups, heads // groups * queries, q.shape[3]))
        scores = reshape(matmul(q, transpose(k)), (batch, heads, queries, keys)) * self.scale
        if masks := inputs[3:]:
            scores = where(masks[1], masks[0], scores + masks[0]) if masks[1:] else scores + masks[0]
        if self.causal_offset is not None:
            scores = where(iota(keys) <= unsqueeze(iota(queries), 1) + self.causal_offset, scores, -math.inf)
        weights = softmax(scores, -1)
        if self.safe_softmax:
            largest = reshape(Reduce("max")(as_rows(scores)), (batch, heads, queries, 1))
            weights = where(apply("eq", largest, -math.inf), 0.0, weights)
        mixed = matmul(reshape(weights, (*q.shape[:3], keys)), v)
        return permute(reshape(mixed, (batch, heads, queries, v.shape[3])), _SWAP_HEADS)


@dataclass(frozen=True)
class Rope(Composite):
    """Rotates `x [B, S, H, D]` by `cos` and `sin [S, D]`: `x * cos ± partner * sin`, minus for the first.

    Partners are neighbours if `interleaved`, and otherwise half a head apart.
    """

    interleaved: bool

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].type

    def decompose(self, *inputs: Value) -> Value:
        x, cos, sin = inputs
        half = x.shape[3] // 2
        pairs, axis = ((half, 2), 4) if self.interleaved else ((2, half), 3)
        partner = flip(reshape(x, (*x.shape[:3], *pairs)), axis)
        sign = reshape(iota(2) * 2 - 1, (2,) if self.interleaved else (2, 1))
        turned = reshape(partner * sign, x.shape)
        return cast(x * unsqueeze(cos, 1) + turned * unsqueeze(sin, 1), x.dtype)


@dataclass(frozen=True)
class AppendHeads(Composite):
    """All that lies between a layer's projections and its attention, as one step.

    Operands: q, k, v, the key cache, the value cache, and cos and sin, which may cover only the first
    channels of a head, or none. If `norm_eps` is set, the gains `[2, D]` of the RMS norms on q and k follow.
    Results: the rotated q, and the caches with k and v written.
    """

    overwrites: ClassVar[Mapping[int, int]] = {1: 3, 2: 4}
    start: Size | None
    """Where the first token goes. Without it the cache is paged, and a last operand gives the slots."""
    interleaved: bool
    norm_eps: float | None
    norms_values: bool = False
    """Whether v goes through an RMS norm as well, which has no gain."""

    def infer(self, *inputs: Value) -> list[Type]:
        return [inputs[0].type, inputs[3].type, inputs[4].type]

    def decompose(self, *inputs: Value) -> list[Value]:
        q, k, v, keys, values, cos, sin, *rest = inputs
        if self.norm_eps is not None:
            q, k = (norm(x, select(rest[0], 0, row), self.norm_eps) for row, x in enumerate((q, k)))
            v = norm(v, None, self.norm_eps) if self.norms_values else v
        if cos.shape[1] != 0:
            q, k = (rope(x, cos, sin, interleaved=self.interleaved) for x in (q, k))
        if self.start is None:
            return [q, _write_slots(keys, k, rest[-1]), _write_slots(values, v, rest[-1])]
        return [q, Write(1, self.start)(keys, k), Write(1, self.start)(values, v)]


def _write_slots(cache: Value, x: Value, slots: Value) -> Value:
    """What overflows f16 becomes NaN, which fails only the sequence that it belongs to."""
    if cache.dtype is DType.F16:
        x = where(apply("abs", x) >= 65520.0, math.nan, x)
    return scatter(cache, (1, cache.shape[1], expr.product(cache.shape[2:])), slots, x)


def attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    scale: float | None = None,
    causal_offset: Size | None = None,
) -> Value:
    """Attention on `[batch, position, head, channel]` tensors. A bool mask says which keys may be seen."""
    if not q.rank == k.rank == v.rank == 4:
        raise ShapeError(f"attention needs tensors of rank 4, not {q}, {k} and {v}")
    batch, queries, heads, channels = q.shape
    keys, groups = k.shape[1:3]
    if groups == 0:
        raise ShapeError(f"attention needs a key head, but the keys are {k}")
    require_equal(k.shape[3], channels, "the head sizes of queries and keys")
    require_equal(heads // groups * groups, heads, "the query heads and a multiple of the key heads")
    operands = [
        q if scale is not None else cast(q, DType.F32) * apply("rsqrt", channels),
        broadcast_to(k, (batch, keys, groups, channels)),
        broadcast_to(v, (batch, keys, groups, v.shape[3])),
    ]
    if scale is None and isinstance(channels, int):
        operands[0], scale = q, max(channels, 1) ** -0.5
    if mask is not None:
        mask = where(mask, 0.0, -math.inf) if mask.dtype is DType.BOOL else cast(mask, DType.F32)
        operands.append(broadcast_to(mask, (batch, heads, queries, keys)))
    return cast(Attention(1.0 if scale is None else scale, causal_offset)(*operands), q.dtype)


def cached_attention(
    q: Value, k: Value, v: Value, keys: Value, values: Value, start: Size, scale: float | None = None
) -> tuple[Value, Value, Value]:
    """Write k and v into their caches at `start` and attend causally: the result, then both caches."""
    keys, values = write(keys, k, 1, start), write(values, v, 1, start)
    seen = [positions(cache, 1, 0, start + k.shape[1]) for cache in (keys, values)]
    return attention(q, *seen, scale=scale, causal_offset=start), keys, values


def rope(x: Value, cos: Value, sin: Value, *, interleaved: bool) -> Value:
    """Rotate the first channels of `x [B, S, H, D]`, as many as the tables `[S, R]` are wide."""
    if x.rank != 4 or cos.rank != 2 or not expr.divides(2, cos.shape[1]):
        raise ShapeError(f"cannot rotate {x} by {cos}")
    width, channels = cos.shape[1], x.shape[3]
    if not expr.provably_le(width, channels):
        require_equal(width, channels, "the widths of a head and its rotary table")
    tables = (broadcast_to(table, (x.shape[1], width)) for table in (cos, sin))
    rotated = Rope(interleaved)(narrow(x, 3, 0, width), *tables)
    return concat([rotated, narrow(x, 3, width, channels - width)], 3)


def per_channel(table: Value, *, interleaved: bool) -> Value:
    """A rotary table `[S, D / 2]` with one column a pair, widened to one column a channel."""
    rows, pairs = table.shape
    shape = (rows, pairs, 2) if interleaved else (rows, 2, pairs)
    return reshape(broadcast_to(unsqueeze(table, 2 if interleaved else 1), shape), (rows, 2 * pairs))
