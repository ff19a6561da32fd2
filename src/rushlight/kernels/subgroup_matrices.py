"""What the kernels that run on tensor cores have in common."""

from __future__ import annotations

from typing import Any

from rushlight.plan.profile import Profile

ABSENT = "the device lists no subgroup matrices with f32 sums, or does not run through Dawn"
NO_HALVES = "the device lists no f16 subgroup matrices with f32 sums, or does not run through Dawn"
TURNED_OFF = "it was found wrong or slow on this adapter; `rushlight tune` tries it again"

# Each subgroup works on its own part of a tile, which the uniformity analysis cannot see is uniform.
_ENABLES = """enable subgroups;
enable chromium_experimental_subgroup_matrix;
diagnostic(off, chromium.subgroup_matrix_uniformity);"""


def options(profile: Profile) -> dict[str, Any]:
    """For the launch of a template that imports `subgroup_matrices.wgsl`."""
    size, lanes, is_pinned = profile.matrix_size, profile.matrix_lanes, profile.pins_matrix_lanes
    optional = "enable subgroup_size_control;\n" * is_pinned + "enable f16;\n" * profile.half_matrices
    return {
        "enables": optional + _ENABLES,
        "attributes": f"@subgroup_size({lanes}) " * is_pinned,
        "size": size,
        "lanes": lanes,
        "floats": profile.matrix_floats,
        "piece": (profile.matrix_rows or size, profile.matrix_columns or size),
    }
