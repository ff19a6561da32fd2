"""The generated kernel: one thread for each element, or each four, of a fused elementwise chain."""

from __future__ import annotations

from collections.abc import Iterator

from rushlight.core import expr
from rushlight.ir.graph import Value
from rushlight.ir.movement import Write
from rushlight.ir.views import View, dense_strides, strided
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Launch, Route, Task


def copy_routes(task: Task) -> Iterator[Route]:
    yield Route("map", lambda: [copy(task)])


def write_routes(task: Task) -> Iterator[Route]:
    op = task.node.op
    assert isinstance(op, Write)
    cache, update = task.node.inputs
    rows, inner = expr.product(cache.shape[: op.axis]), expr.product(cache.shape[op.axis + 1 :])
    shape = rows, update.shape[op.axis] * inner
    window = View(shape, (cache.shape[op.axis] * inner, 1), op.start * inner)
    yield Route("write", lambda: [_launch("write", task, update, window)])


def copy(task: Task) -> Launch:
    return _launch("map", task, task.node.inputs[0], None)


def _launch(name: str, task: Task, x: Value, window: View | None) -> Launch:
    rows, width = shape = window.shape if window else (1, x.numel)
    run = 4 if expr.divides(4, width) else 1
    kernel = Kernel(name, task)
    kernel.reader("load", strided(x, shape, dense_strides(shape)), run=run)
    kernel.writer("store", shape=shape, window=window, run=run)
    threads = kernel.threads(128)
    groups = expr.ceildiv(rows * (width // run), threads)
    return kernel.launch(
        "copy/copy", threads=threads, groups=groups, flops=x.numel, rows=rows, runs=width // run
    )
