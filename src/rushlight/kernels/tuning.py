"""The sizes and thresholds that decide how fast kernels run, and never what they compute."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from rushlight.plan.profile import Profile


@dataclass(frozen=True)
class Tuning:
    """The defaults were chosen on an H100, with the shapes of Llama 3.2 1B and Llama 3.1 8B."""

    gemv_threads: int = 256
    gemv_lanes: int = 256
    """The most threads that share a row of weights."""
    gemv_rows: int = 4
    """Rows of 4-bit weights that a thread loads at once."""
    gemv_groups: int = 528
    """How many workgroups fill the GPU. Beyond that, each takes more rows, which share its copy of x."""
    gemv_rounds: int = 8
    """The most times that a workgroup goes on to further rows."""
    shuffle_lanes: int = 32
    """The most threads that add their sums by subgroup shuffles. 1 uses workgroup memory alone."""

    decode_tokens: int = 8
    """Up to this many tokens of a prompt each read the cache by themselves, as in decoding."""
    whole_head_elements: int = 1 << 16
    """Up to this many elements of keys, one workgroup takes a whole head, which saves a dispatch."""
    whole_head_threads: int = 512
    split_head_threads: int = 128
    split_heads: int = 4
    """The most query heads that read a split of their keys together."""
    split_head_groups: int = 528


@cache
def tuning_of(profile: Profile) -> Tuning:
    return Tuning(**dict(profile.tuning))
