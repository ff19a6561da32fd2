"""Kernels for batches of small matrices. A thread works alone, so none has a barrier or a race."""

from __future__ import annotations

from collections.abc import Iterator

from rushlight.core import expr
from rushlight.ir.linalg import Eliminate, Substitute
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Launch, Route, Task

# Debian 12's lavapipe stops a thread after 65,535 rounds of its loops.
_MOST_ROUNDS = 50_000


def eliminate_routes(task: Task) -> Iterator[Route]:
    yield Route("eliminate", lambda: _eliminate(task))


def substitute_routes(task: Task) -> Iterator[Route]:
    yield Route("substitute", lambda: [_substitute(task)])


def _eliminate(task: Task) -> Iterator[Launch]:
    """It works in the results' own buffers, so that a dispatch can go on where the last one stopped."""
    op, [a] = task.node.op, task.node.inputs
    assert isinstance(op, Eliminate)
    count, size, _ = a.shape
    columns = _MOST_ROUNDS // expr.upper(size) ** 2
    for first in range(0, expr.upper(size), columns):
        kernel = Kernel("eliminate", task)
        if first == 0:
            kernel.reader("load", a)
        factors, swaps, origins = map(kernel.raw_array, task.targets, ("f32", "i32", "i32"))
        stop = expr.minimum(first + columns, size)
        yield kernel.launch_jobs(
            "linalg/eliminate",
            count,
            expr.maximum(stop - first, 0) * size * size,
            size=size,
            first=first,
            stop=stop,
            pivoting=op.pivoting,
            factors=factors,
            swaps=swaps,
            origins=origins,
        )


def _substitute(task: Task) -> Launch:
    op, (a, b) = task.node.op, task.node.inputs
    assert isinstance(op, Substitute)
    count, size, columns = b.shape
    kernel = Kernel("substitute", task)
    kernel.reader("load_matrix", a)
    kernel.reader("load", b)
    kernel.writer("store")
    constants = {"size": size, "room": expr.upper(size), "columns": columns, "unit": op.unit}
    return kernel.launch_jobs("linalg/substitute", count * columns, size * size, **constants)
