"""Layers that carry a fixed amount of state along each sequence. `core.batch` explains segments.

The last two operands of each are the snapshots and the segments. The second result is the snapshots again.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from rushlight.core.batch import Segment
from rushlight.core.dtypes import Array, DType
from rushlight.ir.graph import Live, Primitive, Type, Value

UNIT_EPS = 1e-6
"""What is added to the square of a query's or a key's length before it is divided by that length."""


@dataclass(frozen=True)
class ShortConvolution(Primitive):
    """Each channel of `x [T, C]` is convolved with its latest `W` values, giving `[T, C]`.

    The other operands:
        taps `[C, W]`, of which the last weighs the token itself, and bias `[C]`;
        gate `[T, C]`, which multiplies the result;
        the number of each token's segment, `[T]`;
        snapshots `[S, W - 1, C]`, each the latest rows of x.
    """

    overwrites: ClassVar[Mapping[int, int]] = {1: 5}
    silu: bool
    """Whether SiLU comes before the gate."""

    def infer(self, *inputs: Value) -> list[Type]:
        return [Type(inputs[0].shape, DType.F32), inputs[-2].type]

    def evaluate(self, live: Live, *arrays: Array) -> list[Array]:
        x, taps, bias, gate, _, snapshots, segments = arrays
        y, snapshots, width = np.empty_like(x), snapshots.copy(), taps.shape[1]
        for tokens, state in _carried(snapshots, segments):
            rows = np.concatenate([state, x[tokens]])
            y[tokens] = (np.lib.stride_tricks.sliding_window_view(rows, width, 0) * taps).sum(-1) + bias
            state[:] = rows[1 - width :]
        return [(y / (1 + np.exp(-y)) if self.silu else y) * gate, snapshots]


@dataclass(frozen=True)
class GatedDeltaRule(Primitive):
    """Linear attention whose state is a matrix from keys to values, giving `[T, H, V]`.

    At each token the matrix decays, moves its answer for the key towards the value, and answers the query.
    Queries and keys are first brought to unit length, and the answer goes through an RMS norm and a gate.

    The operands:
        q and k `[T, G, K]`, each head of which serves `H / G` neighbouring heads of v `[T, H, V]`;
        the logarithm of the decay, and the rate at which the answer moves, both `[T, H]`;
        the norm's gain `[V]`, and the gate `[T, H, V]`;
        snapshots `[S, H, K, V]`.
    """

    overwrites: ClassVar[Mapping[int, int]] = {1: 7}
    norm_eps: float

    def infer(self, *inputs: Value) -> list[Type]:
        return [Type(inputs[2].shape, DType.F32), inputs[-2].type]

    def evaluate(self, live: Live, *arrays: Array) -> list[Array]:
        q, k, v, log_decay, rate, gain, gate, snapshots, segments = arrays
        q, k = (
            (x / np.sqrt((x * x).sum(-1, keepdims=True) + UNIT_EPS)).repeat(v.shape[1] // x.shape[1], 1)
            for x in (q, k)
        )
        y, snapshots = np.empty_like(v), snapshots.copy()
        for tokens, state in _carried(snapshots, segments):
            for t in tokens:
                state *= np.exp(log_decay[t])[:, None, None]
                change = rate[t][:, None] * (v[t] - np.einsum("hk,hkv->hv", k[t], state))
                state += np.einsum("hk,hv->hkv", k[t], change)
                y[t] = np.einsum("hk,hkv->hv", q[t], state) / np.sqrt(q.shape[2])
        return [y / np.sqrt((y * y).mean(-1, keepdims=True) + self.norm_eps) * gain * gate, snapshots]


def _carried(snapshots: Array, segments: Array) -> Iterator[tuple[range, Array]]:
    """Each segment's tokens, and the snapshot that it leaves, filled with the one that it starts from."""
    for segment in map(Segment._make, segments):
        snapshots[segment.state_out] = snapshots[segment.state_in] if segment.state_in >= 0 else 0
        yield range(segment.first, segment.first + segment.length), snapshots[segment.state_out]
