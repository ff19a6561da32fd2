"""The kernel between a layer's projections and its attention."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir.attention import AppendHeads
from rushlight.ir.graph import Node, Value
from rushlight.ir.leaves import Fill
from rushlight.ir.views import View, dense_strides
from rushlight.kernels import scalars
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Declined, Launch, Route, Task

NAME = "append_heads"


def append_routes(task: Task) -> Iterator[Route | Declined]:
    if reason := obstacle(task.node, task):
        yield Declined(NAME, reason)
    else:
        yield Route(NAME, lambda: [append(task)])


def obstacle(node: Node, task: Task) -> str | None:
    """Why no kernel can take an `AppendHeads` that is all or part of a task."""
    q, k, v, _, _, cos = node.inputs[:6]
    channels, profile = q.shape[3], task.profile
    operands = [x for position, x in enumerate(task.node.inputs) if position not in (3, 4)]
    if not all(isinstance(size, int) for size in (*q.shape[2:], k.shape[2], cos.shape[1])):
        return "the count or size of the heads is dynamic"
    if k.shape != v.shape or (q.shape[:2], channels) != (k.shape[:2], k.shape[3]):
        return "q, k and v differ in shape"
    if not all(expr.divides(8, size) for size in (channels, cos.shape[1])):
        return "the head size or its rotated part is not a multiple of 8"
    if expr.upper(channels) > 4 * min(128, profile.invocations):
        return "a head is too wide for a workgroup"
    # The three results, and scratch or the fault flags.
    if len(set(filter(None, map(_source, operands)))) + 4 > profile.storage_buffers:
        return "it would bind too many buffers"
    return None


def _source(x: Value) -> Value | None:
    while isinstance(x.op, View):
        x = x.inputs[0]
    return None if isinstance(x.op, Fill) else x


def read_projections(kernel: Kernel, node: Node) -> dict[str, Any]:
    """Add the readers that `prepare.wgsl` calls, and give its constants."""
    op, (q, k, v, _, _, cos, sin, *rest) = node.op, node.inputs
    assert isinstance(op, AppendHeads)
    readers = {"new_q": q, "new_k": k, "new_v": v}
    readers |= {} if cos.shape[1] == 0 else {"cos": cos, "sin": sin}
    readers |= {} if op.norm_eps is None else {"gain": rest[0]}
    for name, value in readers.items():
        kernel.reader(f"load_{name}", value, run=4)
    if op.start is None:
        kernel.reader("load_slot", rest[-1])
    return {
        "rotated_quads": cos.shape[1] // 4,
        "interleaved": op.interleaved,
        "norms_values": op.norms_values,
        "eps": None if op.norm_eps is None else scalars.literal(op.norm_eps, DType.F32),
    }


def append(task: Task) -> Launch:
    op, (q, k, _, keys, values, *_) = task.node.op, task.node.inputs
    assert isinstance(op, AppendHeads)
    kernel = Kernel(NAME, task)
    constants = read_projections(kernel, task.node)
    kernel.writer("store_q", 0, run=4)
    for name, output, cache in (("store_k", 1, keys), ("store_v", 2, values)):
        strides = dense_strides(cache.shape)
        window = (
            None if op.start is None else View(k.shape, strides, op.start * expr.product(cache.shape[2:]))
        )
        kernel.writer(name, output, window=window, run=4)
    batch, tokens, heads, channels = q.shape
    quads, jobs = expr.upper(channels) // 4, batch * tokens * (heads + 2 * k.shape[2])
    at_once = max(1, kernel.threads(128) // quads)
    return kernel.launch(
        "attention/append",
        threads=at_once * quads,
        groups=expr.ceildiv(jobs, at_once),
        flops=4 * jobs * channels,
        jobs=jobs,
        tokens=tokens,
        key_heads=k.shape[2],
        sharing=heads // k.shape[2],
        quads=quads,
        paged=op.start is None,
        halves=keys.dtype is DType.F16,
        **constants,
    )
