"""The kernel between a layer's projections and its attention."""

from __future__ import annotations

from collections.abc import Iterator

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir.attention import AppendHeads
from rushlight.ir.views import View, dense_strides
from rushlight.kernels import scalars
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Declined, Launch, Route, Task

NAME = "append_heads"


def append_routes(task: Task) -> Iterator[Route | Declined]:
    q, k, v = task.node.inputs[:3]
    channels = q.shape[3]
    if not all(isinstance(size, int) for size in (*q.shape[2:], k.shape[2])):
        yield Declined(NAME, "the count or size of the heads is dynamic")
    elif k.shape != v.shape or (q.shape[:2], channels) != (k.shape[:2], k.shape[3]):
        yield Declined(NAME, "q, k and v differ in shape")
    elif not expr.divides(8, channels) or expr.upper(channels) > min(256, 4 * task.profile.invocations):
        yield Declined(NAME, "the head size is not a multiple of 8 up to 256")
    else:
        yield Route(NAME, lambda: [_launch(task)])


def _launch(task: Task) -> Launch:
    op = task.node.op
    assert isinstance(op, AppendHeads)
    q, k, v, keys, values, cos, sin, *gains = task.node.inputs
    kernel = Kernel(NAME, task)
    for name, value in zip(("q", "k", "v", "cos", "sin", "gain"), (q, k, v, cos, sin, *gains), strict=False):
        kernel.reader(f"load_{name}", value, run=4)
    kernel.writer("store_q", 0, run=4)
    for name, output, cache in (("store_k", 1, keys), ("store_v", 2, values)):
        window = View(k.shape, dense_strides(cache.shape), op.start * expr.product(cache.shape[2:]))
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
        heads=heads,
        key_heads=k.shape[2],
        quads=quads,
        interleaved=op.interleaved,
        eps=None if op.norm_eps is None else scalars.literal(op.norm_eps, DType.F32),
    )
