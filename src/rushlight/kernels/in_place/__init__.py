"""An elementwise rule that reads and writes the same buffers, as an optimiser's does."""

from __future__ import annotations

from collections.abc import Iterator

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir.optimizers import InPlace
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Declined, Launch, Route, Task

NAME = "in_place"


def in_place_routes(task: Task) -> Iterator[Route | Declined]:
    if any(x.dtype is not DType.F32 for x in task.node.outputs):
        yield Declined(NAME, "the tensors are not f32")
    else:
        yield Route(NAME, lambda: [_launch(task)])


class _Updating(Kernel):
    def updater(self, name: str, run: int) -> None:
        """A function that changes one run of each target. A buffer is bound once, so no reader would do."""
        node, body = self.task.node, self._body()
        assert isinstance(node.op, InPlace)
        kind, start = "vec4f" if run == 4 else "f32", expr.index("c0", node.outputs[0].numel // run) * run
        cells = [f"{self.raw_array(target, kind)}[c0]" for target in self.task.targets]
        for old, held in zip(node.inputs, map(body.let, cells), strict=False):
            for lane in range(run):
                body.assume(old, start + lane, body.let(f"{held}[{lane}]") if run == 4 else held)
        stores = [
            f"{cell} = {kind}({', '.join(body.element(new, start + lane) for lane in range(run))});"
            for cell, new in zip(cells, node.op.decompose(*node.inputs), strict=True)
        ]
        self._define(name, 1, [*body.lines, *stores])


def _launch(task: Task) -> Launch:
    kernel, count = _Updating(NAME, task), task.node.outputs[0].numel
    run, threads = 4 if expr.divides(4, count) else 1, kernel.threads(128)
    kernel.updater("update", run)
    groups = expr.ceildiv(count // run, threads)
    return kernel.launch("in_place/in_place", threads=threads, groups=groups, flops=count, runs=count // run)
