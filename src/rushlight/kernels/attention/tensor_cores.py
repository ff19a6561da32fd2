"""Attention for many queries on tensor cores, where the keys and values are f16 already."""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

from rushlight.core.dtypes import DType
from rushlight.kernels import subgroup_matrices
from rushlight.kernels.attention.heads import Heads
from rushlight.kernels.task import Declined, Launch, Route
from rushlight.plan.profile import Profile

NAME = "attention_tensor"


class Tile(NamedTuple):
    subgroups: int
    bands: int
    """Matrices of rows that a subgroup owns, which share its loads of the keys and values."""
    keys: int

    def rows(self, profile: Profile) -> int:
        return self.subgroups * self.bands * profile.matrix_size

    def fits(self, profile: Profile, runs: int) -> bool:
        rows, threads = self.rows(profile), self.subgroups * profile.matrix_lanes
        vectors = 2 * self.keys * (runs + 1) + rows * (self.keys // 4 + self.keys // 8 + 2) + 1
        return (
            rows <= threads <= profile.invocations
            and self.keys * rows % (8 * threads) == 0  # A lane packs 8 weights at a time.
            and self.bands**2 * runs * profile.matrix_size <= _MOST_SUMS * profile.matrix_lanes // 8
            and 16 * vectors <= profile.workgroup_bytes
        )


# The first that fits the device is taken. On an H200, heads of 64, 128 and 256 do best with the first three.
TILES = [Tile(4, 2, 16), Tile(8, 1, 32), Tile(8, 1, 16), Tile(4, 1, 16)]
_MOST_SUMS = 128
"""For a thread. More would not stay in its registers."""


def on_tensor_cores(heads: Heads) -> Route | Declined:
    profile = heads.task.profile
    if not profile.half_matrices:
        return Declined(NAME, subgroup_matrices.NO_HALVES)
    if not heads.task.tuning.tensor_attention:
        return Declined(NAME, subgroup_matrices.TURNED_OFF)
    if any(x.dtype is not DType.F16 for x in heads.task.node.inputs[1:3]):
        return Declined(NAME, "the keys and values are f32")
    for tile in TILES:
        if tile.fits(profile, max(_runs(heads))):
            return Route(NAME, partial(_launches, heads, tile))
    return Declined(NAME, "a head is too wide for the device's workgroups")


def _runs(heads: Heads) -> list[int]:
    """Runs of 8 channels in a key and in a value, padded to whole matrices."""
    size = heads.task.profile.matrix_size
    return [-(-channels // size) * size // 8 for channels in (heads.channels, heads.value_channels)]


def _launches(heads: Heads, tile: Tile) -> list[Launch]:
    profile = heads.task.profile
    size, rows, keys = profile.matrix_size, tile.rows(profile), tile.keys
    kernel = heads.kernel(NAME, tiled=True, mask_run=4, mask_tile=keys)
    q, k, v = heads.task.node.inputs[:3]
    kernel.reader("load_q", q, run=8, tile=heads.edges(size))
    kernel.half_reader("load_k", k, tile=heads.edges(size))
    kernel.half_reader("load_v", v, tile=heads.edges(size))
    heads.write_results(kernel, tile=keys)
    tiles = heads.tiles(rows)
    runs, value_runs = _runs(heads)
    launch = kernel.launch(
        "attention/tensor_cores",
        threads=tile.subgroups * profile.matrix_lanes,
        groups=heads.key_heads * tiles,
        flops=heads.flops,
        **subgroup_matrices.options(profile),
        tiles=tiles,
        tile_rows=rows,
        tile_keys=keys,
        bands=tile.bands,
        runs=runs,
        value_runs=value_runs,
        **heads.constants,
    )
    return [launch]
