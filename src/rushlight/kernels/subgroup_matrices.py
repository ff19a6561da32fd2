"""What the kernels that run on tensor cores have in common."""

ABSENT = "the device has no subgroup matrices, which need the [dawn] extra and a GPU with tensor cores"

# Each subgroup works on its own part of a tile, which the uniformity analysis cannot see is uniform.
ENABLES = """enable f16;
enable subgroups;
enable chromium_experimental_subgroup_matrix;
diagnostic(off, chromium.subgroup_matrix_uniformity);"""
