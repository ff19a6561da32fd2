"""Causal self-attention over the KV cache."""

from __future__ import annotations

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir import Value, weights
from rushlight.ir.attention import AppendHeads
from rushlight.ir.graph import Node
from rushlight.ir.paged_attention import PagedAttention
from rushlight.nn.batch import Batch
from rushlight.nn.rope import Rope


def heads(x: Value, head_dim: int) -> Value:
    """`[T, heads * head_dim]` as `[T, heads, head_dim]`."""
    return ir.reshape(x, (x.shape[0], x.shape[1] // head_dim, head_dim))


def attention(
    batch: Batch,
    name: str,
    q: Value,
    k: Value,
    v: Value,
    *,
    rope: Rope | None,
    qk_norm: tuple[Value, Value, float] | None = None,
    norms_values: bool = False,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Value | None = None,
) -> Value:
    """From `[T, heads, head_dim]` to `[T, heads * head_dim]`. The layer's cache is kept under `name`.

    `qk_norm` is the gains of RMS norms on each head of q and of k, which come before rope, and their epsilon.
    With `norms_values`, each head of v has one too, without a gain.
    """
    window = _effective(window, batch)
    slots, head_dim = batch.slots(window), expr.upper(q.shape[2])
    caches = [
        ir.State(f"{name}.{kind}", (1, slots.size, *map(expr.upper, x.shape[1:])), batch.cache_dtype)()
        for kind, x in (("keys", k), ("values", v))
    ]
    tables = rope.tables(batch) if rope else [ir.full((batch.size, 0), 0, DType.F32)] * 2
    gains = [_stacked(*qk_norm[:2])] if qk_norm else []
    append = AppendHeads(
        None, interleaved=False, norm_eps=qk_norm[2] if qk_norm else None, norms_values=norms_values
    )
    projections = (ir.unsqueeze(x, 0) for x in (q, k, v))
    q, *written = Node(append, [*projections, *caches, *tables, *gains, slots.of_tokens]).outputs
    batch.updates.update(zip(caches, written, strict=True))

    attend = PagedAttention(head_dim**-0.5 if scale is None else scale, batch.longest, window, softcap)
    sinks = sinks or ir.full((0,), 0, DType.F32)
    mixed = attend(q, *written, batch.positions, batch.lanes, slots.pages, batch.segments, sinks)
    return ir.reshape(mixed, (batch.size, mixed.shape[2] * mixed.shape[3]))


def shared_attention(
    batch: Batch, name: str, q: Value, *, rope: Rope, scale: float, window: int | None
) -> Value:
    """Attention over the cache of the earlier layer `name`. `q` holds only the rows that the batch wants."""
    written = {state.op.name: x for state, x in batch.updates.items() if isinstance(state.op, ir.State)}
    keys, values, window = written[f"{name}.keys"], written[f"{name}.values"], _effective(window, batch)
    cos, sin, positions, lanes = map(batch.wanted, (*rope.tables(batch), batch.positions, batch.lanes))
    q = ir.rope(ir.unsqueeze(q, 0), cos, sin, interleaved=False)
    no_segments, no_sinks = ir.narrow(batch.segments, 0, 0, 0), ir.full((0,), 0, DType.F32)
    attend = PagedAttention(scale, batch.longest, window)
    mixed = attend(q, keys, values, positions, lanes, batch.slots(window).pages, no_segments, no_sinks)
    return ir.reshape(mixed, (mixed.shape[1], mixed.shape[2] * mixed.shape[3]))


def _effective(window: int | None, batch: Batch) -> int | None:
    return None if window is None or window >= batch.context else window


def _stacked(*gains: Value) -> Value:
    """As one constant. Gains that are computed from constants become one when those are folded."""
    joined = weights.stack(gains) if all(map(weights.is_weight, gains)) else ir.concat(gains, 0)
    return ir.reshape(joined, (len(gains), gains[0].shape[0]))
