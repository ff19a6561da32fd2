"""Attention for software adapters: a thread for each query and head."""

from __future__ import annotations

from rushlight.core import expr
from rushlight.kernels.attention.heads import Heads
from rushlight.kernels.task import Launch


def serial(heads: Heads) -> list[Launch]:
    kernel = heads.kernel("attention_cpu")
    kernel.writer("store", run=4, tile=(1, 1, 1, 4))
    jobs, threads = heads.batch * heads.queries * heads.key_heads * heads.sharing, kernel.threads(8)
    groups = expr.ceildiv(jobs, threads)
    return [
        kernel.launch(
            "attention/serial",
            threads=threads,
            groups=groups,
            flops=heads.flops,
            jobs=jobs,
            **heads.constants,
        )
    ]
