"""Layers that keep a fixed amount of state for each sequence, in place of a KV cache."""

from __future__ import annotations

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import UnsupportedError
from rushlight.ir import Value
from rushlight.ir.graph import Node, Primitive
from rushlight.ir.recurrent import GatedDeltaRule, ShortConvolution
from rushlight.nn.batch import Batch
from rushlight.nn.weights import Weights

_WIDEST_CONVOLUTION = 16
_LARGEST_HEAD = 256


def short_convolution(
    w: Weights,
    batch: Batch,
    x: Value,
    width: int,
    *,
    bias: bool = False,
    silu: bool = False,
    gate: Value | None = None,
) -> Value:
    """A causal convolution of each channel of `x [T, C]` by itself, then perhaps SiLU, and then a gate."""
    channels = expr.upper(x.shape[1])
    if channels % 4 or not 2 <= width <= _WIDEST_CONVOLUTION:
        raise UnsupportedError(
            f"a convolution of {channels} channels over {width} tokens is not implemented; "
            f"it takes a multiple of 4 channels, over 2 to {_WIDEST_CONVOLUTION} tokens"
        )
    operands = [
        x,
        ir.reshape(w.array("weight", channels, 1, width), (channels, width)),
        w.array("bias", channels) if bias else ir.full((channels,), 0, DType.F32),
        gate or ir.full(x.shape, 1, DType.F32),
        batch.segment_numbers,
    ]
    return _carry(batch, ShortConvolution(silu), operands, batch.recurrent_state(w.name, width - 1, channels))


def gated_delta_rule(
    batch: Batch,
    name: str,
    q: Value,
    k: Value,
    v: Value,
    *,
    log_decay: Value,
    rate: Value,
    norm: tuple[Value, float],
    gate: Value,
) -> Value:
    """`[T, heads, head_dim]`, as `GatedDeltaRule` defines it. `norm` is a gain and an epsilon."""
    (key_heads, key_dim), (heads, value_dim) = (map(expr.upper, x.shape[1:]) for x in (k, v))
    if heads % key_heads or any(size % 4 or size > _LARGEST_HEAD for size in (key_dim, value_dim)):
        raise UnsupportedError(
            f"linear attention with {key_heads} key heads of {key_dim} and {heads} value heads of "
            f"{value_dim} is not implemented; the key heads must divide the value heads, and their sizes be "
            f"multiples of 4 up to {_LARGEST_HEAD}"
        )
    (gain, eps), state = norm, batch.recurrent_state(name, heads, key_dim, value_dim)
    return _carry(batch, GatedDeltaRule(eps), [q, k, v, log_decay, rate, gain, gate], state)


def _carry(batch: Batch, op: Primitive, operands: list[Value], state: Value) -> Value:
    result, batch.updates[state] = Node(op, [*operands, state, batch.segments]).outputs
    return result
