"""Scaled dot-product attention on `[..., head, position, channel]` tensors."""

from __future__ import annotations

import math

from rushlight import ir
from rushlight.core import expr
from rushlight.core.errors import ShapeError
from rushlight.core.expr import Shape, Size
from rushlight.ir import Value
from rushlight.ops import randomness
from rushlight.ops.normalization import safe_softmax
from rushlight.ops.registry import lowers


@lowers("aten.scaled_dot_product_attention")
def scaled_dot_product_attention(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
    grouped: bool = False,
) -> Value:
    if dropout:
        return _with_dropout(q, k, v, mask, dropout, causal, scale, grouped)
    if min(q.rank, k.rank, v.rank) < (3 if grouped else 2):
        raise ShapeError(f"attention lacks an axis in {q}, {k} or {v}")
    shared = [(*x.shape[:-3], 1) if grouped else x.shape[:-2] for x in (k, v)]
    outer = ir.broadcast_shapes(q.shape[:-2], *shared)
    shape = (*outer, q.shape[-2], v.shape[-1])
    if k.shape[-2] == 0 or 0 in shape:
        return ir.full(shape, 0, q.dtype)
    # The kernels are compiled for a count of heads, so a dynamic last axis is batch instead.
    has_heads = grouped or (bool(outer) and isinstance(outer[-1], int))
    batch, heads = (outer[:-1], outer[-1]) if has_heads else (outer, 1)

    def by_head(x: Value) -> Value:
        x = x if has_heads and x.rank > 2 else ir.unsqueeze(x, -3)
        return _one_batch_axis(x, batch)

    q, k, v = by_head(q), by_head(k), by_head(v)
    if k.shape[1] != v.shape[1]:
        k, v = _repeated(k, heads), _repeated(v, heads)
    if mask is not None:
        mask = by_head(ir.broadcast_to(mask, (*shape[:-1], k.shape[2])))
    q, k, v = (ir.move_axis(x, 1, 2) for x in (_repeated(q, heads), k, v))
    mixed = ir.attention(q, k, v, mask, scale=scale, causal_offset=0 if causal else None)
    return ir.reshape(ir.move_axis(mixed, 2, 1), shape)


@lowers("et_vk.sdpa")
def sdpa(q: Value, k: Value, v: Value, mask: Value | None = None, scale: float | None = None) -> Value:
    return scaled_dot_product_attention(q, k, v, mask, scale=scale)


def _with_dropout(
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    chance: float,
    causal: bool,
    scale: float | None,
    grouped: bool,
) -> Value:
    """The weights are written out, since no attention kernel draws random numbers."""
    if grouped:
        owners = [ir.iota(q.shape[-3]) // (q.shape[-3] // x.shape[-3]) for x in (k, v)]
        k, v = (ir.take(x, owner, -3, checked=False) for x, owner in zip((k, v), owners, strict=True))
    scores = ir.matmul(ir.widen(q), ir.transpose(k))
    scores = scores * (ir.apply("rsqrt", q.shape[-1]) if scale is None else scale)
    if causal:
        mask = ir.coordinate(scores.shape[-2:], 1) <= ir.coordinate(scores.shape[-2:], 0)
    if mask is not None:
        scores = scores + mask if mask.dtype.is_float else ir.where(mask, scores, -math.inf)
    return ir.matmul(randomness.dropout(safe_softmax(scores, -1), chance)[0], v)


def _one_batch_axis(x: Value, batch: Shape) -> Value:
    return ir.reshape(ir.broadcast_to(x, (*batch, *x.shape[-3:])), (expr.product(batch), *x.shape[-3:]))


def _repeated(x: Value, heads: Size) -> Value:
    batch, groups, *rest = x.shape
    copies = ir.broadcast_to(ir.unsqueeze(x, 2), (batch, groups, heads // groups, *rest))
    return ir.reshape(copies, (batch, heads, *rest))
