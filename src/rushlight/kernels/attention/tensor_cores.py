"""Attention for many queries on tensor cores, where the keys and values are f16 already."""

from __future__ import annotations

from functools import partial

from rushlight.core.dtypes import DType
from rushlight.kernels import subgroup_matrices
from rushlight.kernels.attention.heads import Heads
from rushlight.kernels.task import Declined, Launch, Route

NAME = "attention_tensor"
SUBGROUPS = 4
# The first that fits the device is taken. On an H200, 64 keys take a third longer than 32.
TILE_KEYS = (32, 16)


def on_tensor_cores(heads: Heads) -> Route | Declined:
    profile = heads.task.profile
    if not profile.matrix_size:
        return Declined(NAME, subgroup_matrices.ABSENT)
    if not heads.task.tuning.tensor_attention:
        return Declined(NAME, subgroup_matrices.TURNED_OFF)
    if any(x.dtype is not DType.F16 for x in heads.task.node.inputs[1:3]):
        return Declined(NAME, "the keys and values are f32")
    rows, width = SUBGROUPS * profile.matrix_size, max(_runs(heads))
    for keys in TILE_KEYS:
        vectors = max(2 * keys, rows) * (width + 1) + rows * (keys // 4 + keys // 8 + 2) + 1
        if (
            keys * profile.matrix_size % (8 * profile.matrix_lanes) == 0  # A lane packs 8 weights at a time.
            and 16 * vectors <= profile.workgroup_bytes
            and SUBGROUPS * profile.matrix_lanes <= profile.invocations
        ):
            return Route(NAME, partial(_launches, heads, keys))
    return Declined(NAME, "a head is too wide for the device's workgroup memory")


def _runs(heads: Heads) -> list[int]:
    """Runs of 8 channels in a key and in a value, padded to whole matrices."""
    size = heads.task.profile.matrix_size
    return [-(-channels // size) * size // 8 for channels in (heads.channels, heads.value_channels)]


def _launches(heads: Heads, keys: int) -> list[Launch]:
    profile = heads.task.profile
    size, rows = profile.matrix_size, SUBGROUPS * profile.matrix_size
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
        threads=SUBGROUPS * profile.matrix_lanes,
        groups=heads.key_heads * tiles,
        flops=heads.flops,
        enables=subgroup_matrices.ENABLES,
        size=size,
        lanes=profile.matrix_lanes,
        tiles=tiles,
        tile_rows=rows,
        tile_keys=keys,
        runs=runs,
        value_runs=value_runs,
        **heads.constants,
    )
    return [launch]
