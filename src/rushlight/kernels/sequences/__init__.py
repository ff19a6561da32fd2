"""Kernels for running totals, sorting and scattering. None has a barrier or a race."""

from __future__ import annotations

from collections.abc import Iterator

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir.sequences import Scan, Scatter, Sort
from rushlight.kernels import scalars
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import FAULT, Launch, Route, Stored, Task, at_most, scratch
from rushlight.plan.schema import FAULTS

# How many sorted runs one dispatch merges. The first merges single elements, which needs no search.
_FIRST_WAYS = 64
_WAYS = 8
# Up to here, an update looks for a later one at its position by itself.
_FEW_UPDATES = 16


def scan_routes(task: Task) -> Iterator[Route]:
    yield Route("scan", lambda: [_scan(task)])


def sort_routes(task: Task) -> Iterator[Route]:
    yield Route("sort", lambda: _sort(task))


def scatter_routes(task: Task) -> Iterator[Route]:
    count = task.node.inputs[1].numel
    yield Route("scatter_few", lambda: [_scatter(task, None)], when=at_most(count, _FEW_UPDATES))
    yield Route("scatter", lambda: _elect_and_scatter(task))


def _scan(task: Task) -> Launch:
    op, (x, *keys) = task.node.op, task.node.inputs
    assert isinstance(op, Scan)
    outer, length, inner = x.shape
    kernel = Kernel("scan", task)
    kernel.reader("load", x)
    if keys:
        kernel.reader("load_key", keys[0])
    kernel.writer("store")
    combine = scalars.operation(op.combine, x.dtype, x.dtype).format("total", "element")
    zero = scalars.literal(0, x.dtype)
    constants = {"length": length, "inner": inner, "combine": combine, "zero": zero, "keyed": bool(keys)}
    return kernel.launch_jobs("sequences/scan", outer * inner, length, **constants)


def _sort(task: Task) -> Iterator[Launch]:
    """A merge sort. No run keeps more elements than are wanted in the end, which makes a top-k cheap."""
    op, [x] = task.node.op, task.node.inputs
    assert isinstance(op, Sort)
    (rows, length), wanted = x.shape, expr.upper(op.count)

    def survivors(span: int) -> Size:
        return length if wanted >= span else expr.minimum(length, expr.ceildiv(length, span) * wanted)

    source, target = (
        [scratch(f"{name}{side}", (rows, survivors(_FIRST_WAYS)), DType.I32) for name in ("keys", "places")]
        for side in range(2)
    )
    span, ways, last = 1, _FIRST_WAYS, False
    while not last:
        last = span * ways >= expr.upper(length)
        kernel = Kernel("sort", task)
        kernel.reader("load", x if span == 1 else source[0]())
        if span > 1:
            kernel.reader("load_place", source[1]())
        kernel.writer("store_place", 0 if last else target[1])
        if not last:
            kernel.writer("store_key", target[0])
        yield kernel.launch_jobs(
            "sequences/sort",
            rows * survivors(span),
            ways * span.bit_length(),
            length=length,
            width=survivors(span),
            span=span,
            ways=ways,
            kept=min(span, wanted),
            room=op.count if last else min(span * ways, wanted),
            last=last,
            floats=x.dtype.is_float,
            descending=op.descending,
        )
        span, ways, source, target = span * ways, _WAYS, target, source


def _elect_and_scatter(task: Task) -> Iterator[Launch]:
    """Each position elects its last update. Only those in use are touched, so a large cache costs nothing."""
    op, positions = task.node.op, task.node.inputs[1]
    assert isinstance(op, Scatter)
    winners = scratch("winners", op.folded[1:2], DType.I32)
    for name, atomic in (("scatter_clear", "atomicStore"), ("scatter_elect", "atomicMax")):
        kernel = Kernel(name, task)
        kernel.reader("load_position", positions)
        array = kernel.raw_array(winners, "atomic<i32>")
        yield kernel.launch_jobs("sequences/scatter_elect", positions.numel, 1, atomic=atomic, winners=array)
    yield _scatter(task, winners)


def _scatter(task: Task, winners: Stored | None) -> Launch:
    op, (_, positions, updates) = task.node.op, task.node.inputs
    assert isinstance(op, Scatter)
    outer, count, inner = updates.shape
    run = 4 if expr.divides(4, inner) else 1
    kernel = Kernel("scatter", task)
    kernel.reader("load_position", positions)
    kernel.reader("load", updates, run=run)
    if winners:
        kernel.reader("load_winner", winners())
    kernel.writer("store", shape=op.folded, run=run)
    faults, runs = kernel.raw_array(FAULT, "atomic<u32>"), inner // run
    return kernel.launch_jobs(
        "sequences/scatter",
        outer * count * runs,
        run,
        count=count,
        runs=runs,
        elected=bool(winners),
        bad_index=f"{faults}[{list(FAULTS).index('index')}]",
    )
