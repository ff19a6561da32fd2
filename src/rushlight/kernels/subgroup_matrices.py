"""What the kernels that run on tensor cores have in common."""

ABSENT = "the device lists no square f16 subgroup matrices with f32 sums, or does not run through Dawn"
TURNED_OFF = "it was found wrong or slow on this adapter; `rushlight tune` tries it again"

# Each subgroup works on its own part of a tile, which the uniformity analysis cannot see is uniform.
ENABLES = """enable f16;
enable subgroups;
enable chromium_experimental_subgroup_matrix;
diagnostic(off, chromium.subgroup_matrix_uniformity);"""
