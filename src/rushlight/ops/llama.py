"""Rotary embedding and cached attention, as ExecuTorch's LLM exporter writes them."""

from __future__ import annotations

from rushlight import ir
from rushlight.core import expr
from rushlight.core.errors import UnsupportedError
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ir.movement import places_along
from rushlight.ir.quantization import decode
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


@lowers("llama.update_cache_with_indices", mutates=(1,))
def update_cache_with_indices(update: Value, cache: Value, _start: Size, indices: Value) -> list[Value]:
    """`cache[b, indices[b, s]] = update[b, s]`, as a ring of positions is written."""
    batch, capacity, *rest = cache.shape
    places = places_along(ir.full((batch, capacity), 0, cache.dtype), 1, indices)
    written = ir.scatter(cache, (1, batch * capacity, expr.product(rest)), places, update)
    return [ir.full((1,), 0, update.dtype), written]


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
    keys, values = (_seen(cache, q, start, mask) for cache in (keys, values))
    return _attend(q, keys, values, start, mask, dropout, causal, scale)


@lowers("llama.custom_quantized_sdpa")
def custom_quantized_sdpa(
    q: Value,
    keys: Value,
    values: Value,
    start: Size,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
    q_zeros: Value,
    q_scales: Value,
    key_zeros: Value,
    key_scales: Value,
    value_zeros: Value,
    value_scales: Value,
    heads_first: bool = False,
) -> Value:
    """`custom_sdpa` on int8 codes, with a zero point and a scale for each head of each position."""
    axis = 2 if heads_first else 1
    q = ir.move_axis(decode(q, q_scales, q_zeros), axis, 1)
    keys, values = (
        decode(*(_seen(ir.move_axis(cache, axis, 1), q, start, mask) for cache in caches))
        for caches in ((keys, key_scales, key_zeros), (values, value_scales, value_zeros))
    )
    return ir.move_axis(_attend(q, keys, values, start, mask, dropout, causal, scale), 1, axis)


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


def _seen(cache: Value, q: Value, start: Size, mask: Value | None) -> Value:
    """The positions that the queries may see. A mask covers the whole cache."""
    return ir.positions(cache, 1, 0, start + q.shape[1]) if mask is None else cache


def _attend(
    q: Value,
    k: Value,
    v: Value,
    start: Size,
    mask: Value | None,
    dropout: float,
    causal: bool,
    scale: float | None,
) -> Value:
    if dropout:
        raise UnsupportedError("attention with dropout is for training; export the model in eval mode")
    if mask is not None and causal:
        raise UnsupportedError("cached attention cannot be both causal and masked")
    return ir.attention(q, k, v, mask, scale=scale, causal_offset=start if causal else None)


def _rotate_heads_first(x: Value, cos: Value, sin: Value) -> Value:
    """The exporter's pattern also matches Transformers, with `x [B, H, S, D]` and tables `[B, S, R]`."""
    by_position = ir.move_axis(x, 1, 2)
    batch, length, heads, channels = by_position.shape
    tables = (ir.as_rows(ir.broadcast_to(table, (batch, length, cos.shape[2]))) for table in (cos, sin))
    rows = ir.reshape(by_position, (1, batch * length, heads, channels))
    return ir.move_axis(ir.reshape(ir.rope(rows, *tables, interleaved=False), by_position.shape), 2, 1)
