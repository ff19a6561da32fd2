"""Kernels for attention's backward pass.

Each result has a row for each query or for each key, which sums a term for each position on the other side,
its columns. So one algorithm serves all four results, and no two threads write the same element.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir.attention_gradients import AttentionGradient, Scoring
from rushlight.kernels import scalars, subgroup_matrices
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Declined, Launch, Route, Task

NAME = "attention_backward"
# Debian 12's lavapipe stops a thread after 65,535 iterations.
_LONGEST_ON_SOFTWARE = 60_000
_LANES = 8
_SUBGROUPS = 4


class Tile(NamedTuple):
    rows: int
    columns: int

    @property
    def threads(self) -> int:
        return self.rows // 4 * _LANES


# The first that fits the device is taken.
TILES = [Tile(32, 32), Tile(32, 16), Tile(16, 16), Tile(16, 8), Tile(8, 8)]


class _Sum:
    """A step as its kernels see it."""

    def __init__(self, task: Task) -> None:
        op, (q, k, *_) = task.node.op, task.node.inputs
        assert isinstance(op, Scoring)
        self.task, self.op = task, op
        self.result = op.of if isinstance(op, AttentionGradient) else "log_totals"
        self.by_query = self.result in ("q", "log_totals")
        self.batch, self.queries, self.heads, channels = q.shape
        self.keys = k.shape[1]
        self.rows = self.queries if self.by_query else self.keys
        self.widths = channels, 0 if self.result == "log_totals" else task.node.inputs[2].shape[3]
        self.quads, self.value_quads = (-(-expr.upper(width) // 4) for width in self.widths)

    def nbytes(self, tile: Tile) -> int:
        staged = (tile.rows + tile.columns) * (self.quads + self.value_quads + 2)
        return 16 * (staged + max(tile.columns * (tile.rows // 4 + 1), 2 * tile.threads))

    def launch(
        self, algorithm: str, threads: int, groups: Size, size: int = 0, **constants: Any
    ) -> list[Launch]:
        """`size` is that of the subgroup matrices, for an algorithm that uses them."""
        q, k, *others, firsts, mask = self.task.node.inputs
        kernel, edges = Kernel(f"{NAME}_{algorithm}", self.task), (1, None, 1, 4)
        # The rows' and the columns' operands: those of a score, then those of its weight's gradient.
        pairs = {"head": (q, k)} | ({"flow": (others[1], others[0])} if others else {})
        for name, pair in pairs.items():
            for side, x in zip(("row", "column"), pair if self.by_query else pair[::-1], strict=True):
                if size:
                    kernel.half_reader(f"load_{side}_{name}", x, tile=(1, None, 1, size))
                else:
                    kernel.reader(f"load_{side}_{name}", x, run=4, tile=edges)
        for name, x in zip(("load_log_total", "load_overlap"), others[2:], strict=False):
            kernel.reader(name, x, tile=(1, 1, None))
        kernel.reader("load_first", firsts, tile=(None,))
        kernel.reader("load_mask", mask, tile=(1, 1, None, None))
        if others:
            kernel.writer("store", run=4, tile=(1, None, 1, None) if size else edges)
        else:
            kernel.writer("store", tile=(1, 1, None))
        launch = kernel.launch(
            f"attention_gradients/{algorithm}",
            threads=threads,
            groups=groups,
            flops=4 * self.batch * self.heads * self.queries * self.keys * sum(self.widths),
            size=size,
            result=self.result,
            by_query=self.by_query,
            planes=self.batch * self.heads,
            heads=self.heads,
            queries=self.queries,
            keys=self.keys,
            rows=self.rows,
            quads=self.quads,
            value_quads=self.value_quads,
            causal=self.op.causal,
            scale=scalars.literal(self.op.scale, DType.F32),
            softcap=self.op.softcap and scalars.literal(self.op.softcap, DType.F32),
            **constants,
        )
        return [launch]


def attention_gradient_routes(task: Task) -> Iterator[Route | Declined]:
    step, profile = _Sum(task), task.profile
    planes = step.batch * step.heads
    if profile.software and max(expr.upper(step.queries), expr.upper(step.keys)) > _LONGEST_ON_SOFTWARE:
        yield Declined(NAME, f"there may be more than {_LONGEST_ON_SOFTWARE} positions")
        return
    yield _on_tensor_cores(step)
    for tile in () if profile.software else TILES:
        if tile.threads <= profile.invocations and step.nbytes(tile) <= profile.workgroup_bytes:
            tiles = expr.ceildiv(step.rows, tile.rows)
            constants: dict[str, Any] = {"tile": tile, "tiles": tiles, "lanes": _LANES}
            yield Route(NAME, partial(step.launch, "tiled", tile.threads, planes * tiles, **constants))
    threads = min(profile.invocations, 8 if profile.software else 64)
    yield Route(
        f"{NAME}_serial", partial(step.launch, "serial", threads, expr.ceildiv(planes * step.rows, threads))
    )


def _on_tensor_cores(step: _Sum) -> Route | Declined:
    name, profile = f"{NAME}_tensor", step.task.profile
    size, lanes = profile.matrix_size, profile.matrix_lanes
    if not profile.half_matrices or profile.software:
        return Declined(name, subgroup_matrices.NO_HALVES)
    if not step.task.tuning.tensor_attention:
        return Declined(name, subgroup_matrices.TURNED_OFF)
    if not step.op.rounds_terms:
        return Declined(name, "the operands are f32")
    tile, threads = Tile(_SUBGROUPS * size, 32), _SUBGROUPS * lanes
    runs = [-(-expr.upper(width) // size) * size // 8 for width in step.widths]
    vectors = tile.columns * (sum(runs) + 2) + tile.rows * (tile.columns // 2 + tile.columns // 8 + 3)
    if (
        16 * vectors > profile.workgroup_bytes
        or threads > profile.invocations
        or size * tile.columns % (8 * lanes)
    ):
        return Declined(name, "a head is too wide for the device's workgroups")
    tiles = expr.ceildiv(step.rows, tile.rows)
    constants = {"tile": tile, "tiles": tiles, "runs": runs, **subgroup_matrices.options(profile)}
    return Route(
        name, partial(step.launch, "tensor_cores", threads, step.batch * step.heads * tiles, **constants)
    )
