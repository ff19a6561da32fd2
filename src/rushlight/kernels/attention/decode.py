"""Attention for one query: the keys are split between workgroups, and a second dispatch joins them."""

from __future__ import annotations

from rushlight.core import expr
from rushlight.kernels.attention.heads import Heads
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Declined, Launch, Route, at_most, scratch

NAME = "attention_decode"
KEYS_PER_SPLIT = 128
MOST_HEADS = 8


def decode(heads: Heads) -> Route | Declined:
    if heads.value_quads > heads.task.profile.invocations // 2:
        return Declined(NAME, "a head is too wide for the device's workgroups")
    return Route(NAME, lambda: _launches(heads), at_most(heads.queries, 1))


def _launches(heads: Heads) -> list[Launch]:
    kernel = heads.kernel("attention_split", run=8)
    threads = kernel.threads(KEYS_PER_SPLIT)
    splits = expr.ceildiv(heads.keys, threads)
    count = heads.key_heads * heads.sharing
    parts = scratch("parts", (heads.batch, count, splits, 4 * heads.value_quads + 4))
    head_bytes = 4 * (4 * heads.quads + 6 * threads + 16)
    most = min(MOST_HEADS, heads.task.profile.workgroup_bytes // head_bytes)
    at_once = max(n for n in range(1, most + 1) if heads.sharing % n == 0)
    any_query = expr.minimum(heads.queries, 1)
    kernel.writer("store_part", parts, run=4)
    split = kernel.launch(
        "attention/split",
        threads=threads,
        groups=any_query * heads.batch * splits * (count // at_once),
        flops=heads.flops,
        heads=at_once,
        splits=splits,
        **heads.constants,
    )

    kernel = Kernel("attention_merge", heads.task)
    kernel.reader("load_part", parts(), run=4)
    kernel.writer("store", run=4, tile=(1, 1, 1, 4))
    merge = kernel.launch(
        "attention/merge",
        threads=min(kernel.threads(256), 16 * heads.value_quads),
        groups=any_query * heads.batch * count,
        flops=expr.product(parts.shape),
        splits=splits,
        **heads.constants,
    )
    return [split, merge]
