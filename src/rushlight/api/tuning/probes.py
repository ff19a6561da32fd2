"""Small pieces of a decoder with random weights, on which routes are checked and timed."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rushlight import ir, nn
from rushlight.core import expr
from rushlight.core.batch import BATCH_INPUTS, CacheLayout, Place, Segment
from rushlight.core.dtypes import Array, DType
from rushlight.quant import BLOCK


@dataclass(frozen=True)
class Probe:
    graph: ir.Graph
    calls: Sequence[Sequence[Array]]
    """Each call's inputs, in the order in which they are made."""


def mlp(hidden_size: int, intermediate_size: int, rows: Sequence[int], *, layers: int = 1) -> Probe:
    """Gated MLPs in int4, called on each count of rows."""
    random = np.random.default_rng(0)

    def weight(name: str, count: int, width: int) -> ir.Value:
        packed = random.integers(0, 256, count * width // 2, np.uint8)
        scales = random.choice([-0.2, 0.2], (count, width // BLOCK)) / width**0.5
        codes = ir.Constant(name, (count, width), DType.I4, lambda: packed)()
        return ir.dequantize(codes, ir.constant(scales.astype(np.float16), f"{name} scales"), BLOCK)

    def build(trace: ir.Trace) -> ir.Graph:
        x = trace.input((expr.symbol("rows", 1, max(rows)), hidden_size), DType.F32)
        for layer in range(layers):
            normed = ir.norm(x, ir.constant(random.uniform(0.5, 1.5, hidden_size).astype(np.float32)), 1e-5)
            gate, up = (
                ir.linear(normed, weight(f"{n} {layer}", intermediate_size, hidden_size)) for n in "gu"
            )
            x = ir.linear(ir.silu(gate) * up, weight(f"d {layer}", hidden_size, intermediate_size))
        return trace.finish([x])

    graph = ir.trace(build)
    return Probe(graph, [[random.standard_normal((count, hidden_size), np.float32)] for count in rows])


def attention(heads: int, key_heads: int, head_dim: int, lengths: Sequence[int]) -> Probe:
    """Cached attention over one sequence, which each call lengthens by one of `lengths`."""
    random, context, calls = np.random.default_rng(0), sum(lengths), []
    counts = heads, key_heads, key_heads

    def build(trace: ir.Trace) -> ir.Graph:
        batch = nn.Batch(trace, CacheLayout(context, 1, max(lengths)), DType.F16)
        q, k, v = (trace.input((batch.size, count, head_dim), DType.F32) for count in counts)
        return trace.finish([nn.attention(batch, "layer", q, k, v, rope=None)], batch.updates)

    for start, length in zip(np.cumsum([0, *lengths]), lengths, strict=False):
        batch_inputs = {
            "tokens": [0] * length,
            "places": [Place(position, 0, position, 0) for position in range(start, start + length)],
            "segments": [Segment(0, length, 0, start, state_in=-1, state_out=0)],
            "rows": [0],
            "pages": [range(context)],
            "longest": [start + length],
        }
        projections = [random.standard_normal((length, count, head_dim), np.float32) for count in counts]
        calls.append([*(np.array(batch_inputs[name], np.int32) for name in BATCH_INPUTS), *projections])
    return Probe(ir.trace(build), calls)
