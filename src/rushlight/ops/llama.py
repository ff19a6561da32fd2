"""Rotary embedding and cached attention, as ExecuTorch's LLM exporter writes them."""

from __future__ import annotations

from rushlight import ir
from rushlight.core.errors import UnsupportedError
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ops.attention import refuse_dropout
from rushlight.ops.registry import lowers


@lowers("et_vk.apply_rotary_emb")
def apply_rotary_emb(q: Value, k: Value, cos: Value, sin: Value) -> list[Value]:
    tables = [ir.per_channel(table, interleaved=True) for table in (cos, sin)]
    return [ir.rope(x, *tables, interleaved=True) for x in (q, k)]


@lowers("et_vk.apply_rotary_emb_hf")
def apply_rotary_emb_hf(q: Value, k: Value, cos: Value, sin: Value, start: Size | None) -> list[Value]:
    if cos.rank == 3 and start == 0:
        return [_rotate_heads_first(x, cos, sin) for x in (q, k)]
    tables = [ir.positions(table, 0, 0 if start is None else start, q.shape[1]) for table in (cos, sin)]
    return [ir.rope(x, *tables, interleaved=False) for x in (q, k)]


@lowers("et_vk.apply_rotary_emb_interleaved")
def apply_rotary_emb_interleaved(x: Value, frequencies: Value) -> Value:
    pairs = ir.reshape(frequencies, (x.shape[1], x.shape[2] // 2, 2))
    tables = [ir.per_channel(ir.select(pairs, 2, part), interleaved=True) for part in range(2)]
    return ir.reshape(ir.rope(ir.unsqueeze(x, 2), *tables, interleaved=True), x.shape)


@lowers("update_cache", "llama.update_cache", mutates=(1,))
def update_cache(update: Value, cache: Value, start: Size) -> list[Value]:
    return [ir.full((1,), 0, update.dtype), ir.write(cache, update, 1, start)]


@lowers("custom_sdpa", "llama.custom_sdpa")
def custom_sdpa(
    q: Value,
    keys: Value,
    values: Value,
    start: Size,
    mask: Value | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
) -> Value:
    refuse_dropout(dropout)
    if mask is not None and not causal:  # The mask then covers the whole cache.
        return ir.attention(q, keys, values, mask, scale=scale)
    if mask is not None:
        raise UnsupportedError("cached attention cannot be both causal and masked")
    keys, values = (ir.positions(cache, 1, 0, start + q.shape[1]) for cache in (keys, values))
    return ir.attention(q, keys, values, scale=scale, causal_offset=start if causal else None)


@lowers("sdpa_with_kv_cache", "llama.sdpa_with_kv_cache", mutates=(3, 4))
def sdpa_with_kv_cache(
    q: Value,
    k: Value,
    v: Value,
    keys: Value,
    values: Value,
    start: Size,
    _length: Size,
    mask: Value | None = None,
    dropout: float = 0.0,
    causal: bool = False,
    scale: float | None = None,
) -> list[Value]:
    keys, values = ir.write(keys, k, 1, start), ir.write(values, v, 1, start)
    return [custom_sdpa(q, keys, values, start, mask, dropout, causal, scale), keys, values]


def _rotate_heads_first(x: Value, cos: Value, sin: Value) -> Value:
    """The exporter's pattern also matches Transformers, with `x [B, H, S, D]` and tables `[B, S, R]`."""
    by_position = ir.move_axis(x, 1, 2)
    batch, length, heads, channels = by_position.shape
    tables = (ir.as_rows(ir.broadcast_to(table, (batch, length, cos.shape[2]))) for table in (cos, sin))
    rows = ir.reshape(by_position, (1, batch * length, heads, channels))
    return ir.move_axis(ir.reshape(ir.rope(rows, *tables, interleaved=False), by_position.shape), 2, 1)
