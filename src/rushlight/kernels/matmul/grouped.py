"""Products with experts' matrices, on the same templates as any other product.

The sorted rows are cut into bands that each belong to one expert and fill at most one tile. A template sees
its band as the whole product. How many bands there are is known only on the device, so the most that there
could be are launched, and the spare ones leave at once.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from rushlight.core.expr import Size
from rushlight.ir.experts import GroupedLinear, count_of_experts
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Launch, Task

# The functions through which those templates read and write. `grouped.wgsl` moves each to the band.
_MOVED = ("load_a", "load_b", "load_factor", "store")


class GroupedKernel(Kernel):
    entry = "run_band"

    def __init__(self, name: str, task: Task, band_rows: int) -> None:
        super().__init__(name, task)
        self._band_rows = band_rows
        self._moved: dict[str, str] = {}
        """The type of the values that each of them gives or takes."""

    def launch(self, template: str, *, groups: Size, **constants: Any) -> Launch:
        """`groups` counts the workgroups of one band."""
        op, (x, _, row_groups) = self.task.node.op, self.task.node.inputs
        assert isinstance(op, GroupedLinear)
        rows, experts = x.shape[0], count_of_experts(row_groups, x.shape[0])
        bands = rows if self._band_rows == 1 else rows // self._band_rows + experts
        self.reader("load_group", row_groups)
        return super().launch(
            "matmul/grouped",
            groups=bands * groups,
            product=f"{template}.wgsl",
            moved=self._moved,
            bands=bands,
            band_rows=self._band_rows,
            experts=experts,
            held=op.experts,
            strides=op.strides,
            **constants,
        )

    def _define(self, name: str, rank: int, lines: Sequence[str], gives: str = "", takes: str = "") -> None:
        if name in _MOVED:
            self._moved[name] = gives or takes
        super()._define(f"{name}_anywhere" if name in _MOVED else name, rank, lines, gives, takes)
