"""An attention op as its kernels see it."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir.attention import Attention
from rushlight.kernels import scalars
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Task


@dataclass(frozen=True)
class Heads:
    task: Task
    op: Attention
    batch: Size
    queries: Size
    keys: Size
    key_heads: int
    sharing: int
    """Query heads for each key head."""
    channels: int
    value_channels: int

    @staticmethod
    def of(task: Task) -> Heads | None:
        """None if the count or size of the heads is dynamic."""
        q, k, v = task.node.inputs[:3]
        sizes = q.shape[2], k.shape[2], q.shape[3], v.shape[3]
        if not all(isinstance(size, int) for size in sizes):
            return None
        heads, key_heads, channels, value_channels = map(expr.upper, sizes)
        assert isinstance(task.node.op, Attention)
        lengths = q.shape[0], q.shape[1], k.shape[1]
        return Heads(task, task.node.op, *lengths, key_heads, heads // key_heads, channels, value_channels)

    @property
    def quads(self) -> int:
        return -(-self.channels // 4)

    @property
    def value_quads(self) -> int:
        return -(-self.value_channels // 4)

    @property
    def flops(self) -> Size:
        pairs = self.queries * self.keys
        if self.op.causal_offset is not None:
            pairs = expr.maximum(pairs - self.queries * (self.queries - 1) // 2, 0)
        return 2 * self.batch * self.key_heads * self.sharing * pairs * (self.channels + self.value_channels)

    def kernel(self, name: str, *, run: int = 4, value_tile: int = 4) -> Kernel:
        """A kernel with readers of the operands, which give zero beyond the last query and key."""
        kernel = Kernel(name, self.task)
        q, k, v = self.task.node.inputs[:3]
        kernel.reader("load_q", q, run=4, tile=(1, None, 1, run))
        kernel.reader("load_k", k, run=run, tile=(1, None, 1, run))
        kernel.reader("load_v", v, run=4, tile=(1, None, 1, value_tile))
        self.read_masks(kernel)
        return kernel

    def read_masks(self, kernel: Kernel, *, run: int = 1, tile_keys: int | None = None) -> None:
        """Add the readers that `masks.wgsl` calls."""
        for name, mask in zip(("load_mask", "load_replaced"), self.task.node.inputs[3:], strict=False):
            kernel.reader(name, mask, run=run, tile=(1, 1, None, tile_keys))

    @property
    def constants(self) -> dict[str, Any]:
        """What every attention template is told."""
        return {
            "queries": self.queries,
            "keys": self.keys,
            "key_heads": self.key_heads,
            "sharing": self.sharing,
            "quads": self.quads,
            "value_quads": self.value_quads,
            "scale": scalars.literal(self.op.scale, DType.F32),
            "offset": self.op.causal_offset,
            "masks": len(self.task.node.inputs) - 3,
            "safe_softmax": self.op.safe_softmax,
        }
