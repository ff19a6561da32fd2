"""An attention op as its kernels see it, whether its keys lie in order or in a paged cache."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from rushlight.core import expr
from rushlight.core.batch import Segment
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir.attention import Attention
from rushlight.ir.leaves import is_empty
from rushlight.ir.paged_attention import PagedAttention
from rushlight.kernels import scalars
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Task


@dataclass(frozen=True)
class Heads:
    task: Task
    op: Attention | PagedAttention
    batch: Size
    queries: Size
    keys: Size
    """The most that a query sees."""
    key_heads: int
    sharing: int
    """Query heads for each key head."""
    channels: int
    value_channels: int

    @staticmethod
    def of(task: Task) -> Heads | None:
        """None if the count or size of the heads is dynamic."""
        op, (q, k, v, *_) = task.node.op, task.node.inputs
        assert isinstance(op, Attention | PagedAttention)
        sizes = q.shape[2], k.shape[2], q.shape[3], v.shape[3]
        if not all(isinstance(size, int) for size in sizes):
            return None
        heads, key_heads, channels, value_channels = map(expr.upper, sizes)
        keys = k.shape[1] if isinstance(op, Attention) else expr.minimum(op.longest, op.window or op.longest)
        return Heads(
            task, op, q.shape[0], q.shape[1], keys, key_heads, heads // key_heads, channels, value_channels
        )

    @property
    def is_paged(self) -> bool:
        return isinstance(self.op, PagedAttention)

    @property
    def tokens(self) -> Size:
        return self.batch * self.queries

    @property
    def segments(self) -> Size:
        """How many sequences a paged op's tokens belong to. 0 if it is not told."""
        return self.task.node.inputs[6].shape[0]

    @property
    def quads(self) -> int:
        return -(-self.channels // 4)

    @property
    def value_quads(self) -> int:
        return -(-self.value_channels // 4)

    @property
    def flops(self) -> Size:
        pairs = self.queries * self.keys
        if isinstance(self.op, Attention) and self.op.causal_offset is not None:
            pairs = expr.maximum(pairs - self.queries * (self.queries - 1) // 2, 0)
        return 2 * self.batch * self.key_heads * self.sharing * pairs * (self.channels + self.value_channels)

    def tiles(self, rows: int) -> Size:
        """How many tiles of `rows` cover the queries of one key head. No tile spans two sequences."""
        if self.is_paged:
            return self.queries * self.sharing // rows + self.segments
        return self.batch * expr.ceildiv(self.queries * self.sharing, rows)

    def kernel(
        self, name: str, *, tiled: bool = False, mask_run: int = 1, mask_tile: int | None = None
    ) -> Kernel:
        """A kernel with the readers that `sequences.wgsl` and `masks.wgsl` call."""
        kernel, others = Kernel(name, self.task), self.task.node.inputs[3:]
        if not self.is_paged:
            for reader, mask in zip(("load_mask", "load_replaced"), others, strict=False):
                kernel.reader(reader, mask, run=mask_run, tile=(1, 1, None, mask_tile))
            return kernel
        positions, lanes, pages, segments, _ = others
        kernel.reader("load_page", pages)
        if tiled:
            kernel.reader("load_segment", segments)
        else:
            kernel.reader("load_position", positions)
            kernel.reader("load_lane", lanes)
        return kernel

    def read_heads(self, kernel: Kernel, *, tile: int = 4, value_tile: int = 4) -> None:
        """Readers of quads of q, k and v."""
        for name, operand, step in zip("qkv", self.task.node.inputs, (tile, tile, value_tile), strict=False):
            kernel.reader(f"load_{name}", operand, run=4, tile=self.edges(step))

    def write_results(self, kernel: Kernel, *, tile: int = 4) -> None:
        kernel.writer("store", run=4, tile=self.edges(tile))
        if self._has_sinks:
            kernel.reader("load_sink", self.task.node.inputs[7])

    def edges(self, channels: int) -> tuple[int | None, ...]:
        """A reader's `tile`. A paged kernel keeps within each sequence by itself."""
        return 1, 1 if self.is_paged else None, 1, channels

    @property
    def _has_sinks(self) -> bool:
        return self.is_paged and not is_empty(self.task.node.inputs[7])

    @property
    def constants(self) -> dict[str, Any]:
        """What every attention template is told."""
        op = self.op
        shared = {
            "paged": self.is_paged,
            "queries": self.queries,
            "keys": self.keys,
            "key_heads": self.key_heads,
            "sharing": self.sharing,
            "quads": self.quads,
            "value_quads": self.value_quads,
            "scale": scalars.literal(op.scale, DType.F32),
            "sinks": self._has_sinks,
        }
        if isinstance(op, Attention):
            masks = len(self.task.node.inputs) - 3
            own = {"offset": op.causal_offset, "masks": masks, "safe_softmax": op.safe_softmax}
            return shared | own | {"window": None, "softcap": None}
        softcap = op.softcap and scalars.literal(op.softcap, DType.F32)
        layout = {
            "segments": self.segments,
            "most_segments": expr.upper(self.segments),
            "fields": Segment._fields,
        }
        return shared | layout | {"masks": 0, "safe_softmax": False, "window": op.window, "softcap": softcap}
