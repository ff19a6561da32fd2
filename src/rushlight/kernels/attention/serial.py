"""Attention for software adapters: a thread for each query and head."""

from __future__ import annotations

from rushlight.core import expr
from rushlight.kernels.attention.heads import Heads
from rushlight.kernels.task import Launch

# Debian 12's lavapipe stops a thread after 65,535 iterations, so a longer loop takes several keys a turn.
_MOST_ITERATIONS = 60_000
MOST_KEYS = 5 * _MOST_ITERATIONS


def serial(heads: Heads) -> list[Launch]:
    kernel = heads.kernel("attention_cpu")
    heads.read_heads(kernel)
    heads.write_results(kernel)
    jobs, threads = heads.tokens * heads.key_heads * heads.sharing, kernel.threads(8)
    groups = expr.ceildiv(jobs, threads)
    return [
        kernel.launch(
            "attention/serial",
            threads=threads,
            groups=groups,
            flops=heads.flops,
            jobs=jobs,
            unroll=max(1, -(-expr.upper(heads.keys) // _MOST_ITERATIONS)),
            **heads.constants,
        )
    ]
