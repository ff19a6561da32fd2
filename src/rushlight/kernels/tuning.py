"""The sizes and thresholds that decide how fast kernels run. They change results only by rounding."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from rushlight.plan.profile import Profile


@dataclass(frozen=True)
class Tuning:
    """The defaults are measured on an H200. `rushlight tune` measures, and keeps others for an adapter."""

    gemv_threads: int = 1024
    gemv_groups: int = 128
    """How many workgroups of that size fill the GPU. Beyond that, each takes more rows of weights."""
    gemv_loads: int = 4
    """Blocks of 4-bit weights that a thread loads at once."""
    shuffle_lanes: int = 32
    """The most threads that add their sums by subgroup shuffles. 1 uses workgroup memory alone."""
    few_rows: int = 16
    """Up to this many rows of x go without tiles."""
    few_rows_with_tensor_cores: int = 8

    tile_groups: int = 128
    """A product takes the largest tile that gives this many workgroups."""
    split_groups: int = 528
    """A product of few rows on tensor cores splits K, up to this many workgroups. 0 turns that route off."""
    tensor_products: int = 1
    """0 turns the route off, as it does for the next three."""
    integer_products: int = 1
    integer_planes: int = 1
    tensor_attention: int = 1

    decode_tokens: int = 8
    """Up to this many tokens of a prompt each read the cache by themselves, as in decoding."""
    whole_head_elements: int = 1 << 16
    """Up to this many elements of keys, one workgroup takes a whole head, which saves a dispatch."""
    whole_head_threads: int = 512
    split_head_threads: int = 128
    split_heads: int = 4
    """The most query heads that read a split of their keys together."""
    split_head_groups: int = 264


@cache
def tuning_of(profile: Profile) -> Tuning:
    return Tuning(**dict(profile.tuning))
