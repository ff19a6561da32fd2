"""Attention for many queries, in f32 tiles. Its memory does not grow with the length."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from rushlight.kernels.attention.heads import Heads
from rushlight.kernels.task import Declined, Launch, Route

NAME = "attention_prefill"


@dataclass(frozen=True)
class Tile:
    rows: int
    keys: int
    lanes: int
    """Threads that share four rows."""

    @property
    def threads(self) -> int:
        return self.rows // 4 * self.lanes

    def columns(self, heads: Heads) -> int:
        """The vec4s of each result row that a thread owns."""
        return -(-heads.value_quads // self.lanes)

    def nbytes(self, heads: Heads) -> int:
        stride = max(heads.quads, self.columns(heads) * self.lanes) + 1
        return 16 * (heads.quads * self.rows + self.keys * (stride + self.rows // 4 + 1) + self.threads)


# The first that fits the device is taken.
TILES = [Tile(64, 32, 8), Tile(32, 32, 8), Tile(32, 16, 8), Tile(16, 16, 8), Tile(16, 8, 8), Tile(8, 4, 4)]


def prefill(heads: Heads) -> Route | Declined:
    profile = heads.task.profile
    for tile in TILES:
        if tile.threads <= profile.invocations and tile.nbytes(heads) <= profile.workgroup_bytes:
            return Route(NAME, partial(_launches, heads, tile))
    return Declined(NAME, "a head is too wide for the device's workgroup memory")


def _launches(heads: Heads, tile: Tile) -> Iterator[Launch]:
    kernel = heads.kernel("attention_tiled", tiled=True)
    heads.read_heads(kernel, value_tile=4 * tile.lanes)
    heads.write_results(kernel, tile=4 * tile.lanes)
    tiles = heads.tiles(tile.rows)
    yield kernel.launch(
        "attention/tiled",
        threads=tile.threads,
        groups=heads.key_heads * tiles,
        flops=heads.flops,
        tiles=tiles,
        tile_rows=tile.rows,
        tile_keys=tile.keys,
        lanes=tile.lanes,
        columns=tile.columns(heads),
        **heads.constants,
    )
