"""Scaled dot-product attention on `[..., head, position, channel]` tensors."""

from __future__ import annotations

from rushlight import ir
from rushlight.core import expr
from rushlight.core.errors import ShapeError, UnsupportedError
from rushlight.core.expr import Shape, Size
from rushlight.ir import Value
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
    refuse_dropout(dropout)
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


def refuse_dropout(probability: float) -> None:
    if probability:
        raise UnsupportedError("attention with dropout is for training; export the model in eval mode")


def _one_batch_axis(x: Value, batch: Shape) -> Value:
    return ir.reshape(ir.broadcast_to(x, (*batch, *x.shape[-3:])), (expr.product(batch), *x.shape[-3:]))


def _repeated(x: Value, heads: Size) -> Value:
    batch, groups, *rest = x.shape
    copies = ir.broadcast_to(ir.unsqueeze(x, 2), (batch, groups, heads // groups, *rest))
    return ir.reshape(copies, (batch, heads, *rest))
