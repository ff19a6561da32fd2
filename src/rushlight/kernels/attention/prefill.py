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
    slice: int | None = None
    """If set, queries and keys are staged this many vec4s of channels at a time."""

    @property
    def threads(self) -> int:
        return self.rows // 4 * self.lanes

    def columns(self, heads: Heads) -> int:
        """The vec4s of each result row that a thread owns."""
        return -(-heads.value_quads // self.lanes)

    def value_keys(self, heads: Heads) -> int:
        """How many values are staged at a time: with slices, about as many as fit where the keys were."""
        if self.slice is None:
            return self.keys
        fitting = self.keys * (self.slice + 1) // (self.columns(heads) * self.lanes + 1)
        return min(self.keys, 1 << max(fitting, 4).bit_length() - 1)

    def nbytes(self, heads: Heads) -> int:
        depth, width = self.slice or heads.quads, self.columns(heads) * self.lanes
        staged = max(self.keys * (depth + 1), self.value_keys(heads) * (width + 1))
        queries, weights = depth * (self.rows + bool(self.slice)), self.keys * (self.rows // 4 + 1)
        return 16 * (queries + staged + weights + self.threads)


# The first tile that fits the device is taken. Those of `_tiles_for_width` are tried before these.
TILES = [Tile(64, 32, 8), Tile(32, 32, 8), Tile(32, 16, 8), Tile(16, 16, 8), Tile(16, 8, 8), Tile(8, 4, 4)]


def _tiles_for_width(heads: Heads) -> list[Tile]:
    """Wider heads take more lanes, so that a thread keeps few sums. These were tuned on an H200.

    A head of over 64 channels is staged in slices. Whole, it would leave room for few rows and few threads.
    """
    width = max(heads.channels, heads.value_channels)
    if width <= 32:
        return []
    if width <= 128:
        return [Tile(32, 32, 16, slice=8 if width > 64 else None)]
    lanes = 16 if heads.value_channels <= 256 else 32  # So that a thread keeps at most 64 sums.
    return [Tile(rows, keys, lanes, keys // 4) for rows in (32, 16) for keys in (64, 32)]


def prefill(heads: Heads) -> Route | Declined:
    profile = heads.task.profile
    for tile in _tiles_for_width(heads) + TILES:
        if tile.threads <= profile.invocations and tile.nbytes(heads) <= profile.workgroup_bytes:
            return Route(NAME, partial(_launches, heads, tile))
    return Declined(NAME, "a head is too wide for the device's workgroup memory")


def _launches(heads: Heads, tile: Tile) -> Iterator[Launch]:
    kernel = heads.kernel("attention_tiled", tiled=True)
    heads.read_heads(kernel, tile=4 * (tile.slice or 1), value_tile=4 * tile.lanes)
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
        sliced=tile.slice is not None,
        depth=tile.slice or heads.quads,
        value_keys=tile.value_keys(heads),
        **heads.constants,
    )
