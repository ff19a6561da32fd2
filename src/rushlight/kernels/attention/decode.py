"""Attention for tokens that each read the cache by themselves, as in decoding.

With few keys, a workgroup takes a whole head. With many, heads that share keys take a split of them together,
and a second dispatch joins the splits.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir.graph import Node
from rushlight.kernels.attention.append import read_projections
from rushlight.kernels.attention.heads import Heads
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Declined, Launch, Route, Stored, at_most, scratch

NAME = "attention_decode"
_KEYS_AT_ONCE = 4
_MOST_SPLITS = 64
_MOST_TEAMS = 64


@dataclass(frozen=True)
class Shape:
    """How a workgroup divides its work."""

    threads: int
    heads: int
    lanes: int
    """Threads that share a key, 8 channels to each. They make a team."""

    @property
    def stride(self) -> int:
        """The keys that a workgroup takes at a time."""
        return self.threads // self.lanes * _KEYS_AT_ONCE

    @property
    def nbytes(self) -> int:
        return (
            32 * (self.heads * self.threads + (self.heads + 2) * self.lanes)
            + 4 * (self.heads + 1) * self.threads
        )


def lanes_of(heads: Heads) -> int:
    return 1 << (-(-max(heads.channels, heads.value_channels) // 8) - 1).bit_length()


def decode(
    heads: Heads, when: Size, most_tokens: int, append: Node | None = None
) -> Iterator[Route | Declined]:
    """Routes for calls in which `when` is not negative, which have at most `most_tokens`.

    With `append`, the kernel does that node's work as well, and the caches are the task's other targets.
    """
    tuning = heads.task.tuning
    whole = _shape(heads, tuning.whole_head_threads, 1)
    shared = _shape(heads, tuning.split_head_threads, tuning.split_heads)
    if whole is None or shared is None:
        yield Declined(NAME, "a head is too wide for the device's workgroups")
        return
    # With many tokens, each workgroup has fewer others' time in which to read its head.
    elements = (
        heads.keys
        * heads.channels
        * expr.ceildiv(heads.tokens * heads.key_heads * heads.sharing, tuning.tile_groups)
    )
    is_short = at_most(elements, tuning.whole_head_elements)
    yield Route(NAME, partial(_whole, heads, whole, append), expr.minimum(when, is_short))
    yield Route(NAME, partial(_split, heads, shared, most_tokens, append), when)


def any_tokens(heads: Heads) -> Route | Declined:
    """The last resort, which needs no scratch."""
    if shape := _shape(heads, heads.task.tuning.split_head_threads, heads.task.tuning.split_heads):
        return Route(NAME, partial(_whole, heads, shape, None))
    return Declined(NAME, "a head is too wide for the device's workgroups")


def _shape(heads: Heads, threads: int, most_heads: int) -> Shape | None:
    """The largest that fits the device."""
    profile, lanes = heads.task.profile, lanes_of(heads)
    threads = 1 << min(max(threads, 2 * lanes), _MOST_TEAMS * lanes, profile.invocations).bit_length() - 1
    shapes = (
        Shape(threads >> halvings, together, lanes)
        for together in range(most_heads, 0, -1)
        for halvings in range(2 if together > 1 else threads.bit_length())
        if heads.sharing % together == 0
    )
    return next((s for s in shapes if s.threads >= 2 * lanes and s.nbytes <= profile.workgroup_bytes), None)


def _whole(heads: Heads, shape: Shape, append: Node | None) -> list[Launch]:
    kernel = heads.kernel("attention_whole")
    heads.write_results(kernel)
    return [_launch(kernel, heads, shape, heads.tokens, append)]


def _split(heads: Heads, shape: Shape, most_tokens: int, append: Node | None) -> Iterator[Launch]:
    count, tokens = heads.key_heads * heads.sharing, expr.minimum(heads.tokens, most_tokens)
    jobs = max(1, heads.task.tuning.split_head_groups // (count // shape.heads))
    wanted = expr.minimum(
        expr.ceildiv(heads.keys, shape.stride), expr.quotient(jobs, expr.maximum(tokens, 1))
    )
    splits = expr.maximum(expr.minimum(wanted, _MOST_SPLITS), 1)
    # Each part is a weighted sum of values, then its largest score and its total weight.
    parts = scratch(
        "parts",
        (min(max(jobs, most_tokens), most_tokens * expr.upper(splits)), count, 4 * heads.value_quads + 4),
    )
    kernel = heads.kernel("attention_split")
    kernel.writer("store_part", parts, run=4)
    yield _launch(kernel, heads, shape, tokens * splits, append, splits=splits)
    yield _merge(heads, parts, tokens, splits)


def _launch(
    kernel: Kernel, heads: Heads, shape: Shape, jobs: Size, append: Node | None, **constants: Any
) -> Launch:
    q, k, v = heads.task.node.inputs[:3]
    halves = k.dtype is v.dtype is DType.F16
    if append:
        caches = (kernel.raw_array(cache, "vec4u") for cache in heads.task.targets[1:])
        constants |= read_projections(kernel, append) | dict(
            zip(("key_cache", "value_cache"), caches, strict=True)
        )
    else:
        edges = heads.edges(8 * shape.lanes)
        kernel.reader("load_query", q, run=4, tile=edges)
        for name, operand in (("load_k", k), ("load_v", v)):
            if halves:
                kernel.half_reader(name, operand, tile=edges)
            else:
                kernel.reader(name, operand, run=8, tile=edges)
    shuffles = shape.lanes <= min(heads.task.profile.subgroup_lanes, heads.task.tuning.shuffle_lanes)
    return kernel.launch(
        "attention/decode",
        groups=jobs * (heads.key_heads * heads.sharing // shape.heads),
        flops=heads.flops,
        subgroups=shuffles and shape.lanes > 1,
        shuffles=shuffles,
        unroll=_KEYS_AT_ONCE,
        halves=halves,
        appends=append is not None,
        **vars(shape),
        **heads.constants,
        **constants,
    )


def _merge(heads: Heads, parts: Stored, tokens: Size, splits: Size) -> Launch:
    kernel = Kernel("attention_merge", heads.task)
    kernel.reader("load_part", parts(), run=4)
    heads.write_results(kernel)
    return kernel.launch(
        "attention/merge",
        threads=min(kernel.threads(256), 16 * heads.value_quads),
        groups=tokens * parts.shape[1],
        flops=tokens * splits * expr.product(parts.shape[1:]),
        splits=splits,
        **heads.constants,
    )
