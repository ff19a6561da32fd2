"""Profiles: the limits and features that a plan is compiled for."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

# WebGPU's name for each limit that the compiler respects, and the field that holds it.
LIMITS = {
    "max-storage-buffers-per-shader-stage": "storage_buffers",
    "max-storage-buffer-binding-size": "binding_bytes",
    "max-compute-workgroup-storage-size": "workgroup_bytes",
    "max-compute-invocations-per-workgroup": "invocations",
    "max-compute-workgroups-per-dimension": "grid",
}


@dataclass(frozen=True)
class Profile:
    """The defaults are what every browser grants."""

    name: str = "baseline"
    storage_buffers: int = 8
    binding_bytes: int = 128 << 20
    workgroup_bytes: int = 16 << 10
    invocations: int = 128
    grid: int = 65535
    f16: bool = False
    subgroups: bool = False
    matrix_size: int = 0
    """The side of the square matrices that a subgroup multiplies into f32, or 0 if it cannot."""
    matrix_lanes: int = 0
    """That subgroup's fixed width."""
    software: bool = False
    """Whether the adapter is a CPU, where barriers are slow."""
    narrowest_subgroup: int = 4
    """The least width of a subgroup. WebGPU promises 4, and an adapter may report more."""
    integer_dots: bool = False
    """Whether packed 8-bit dot products are quicker than floats, and activations may be rounded for them."""
    matrix_rows: int = 0
    """Of the device's own result matrices, which may be a part of that square, as Intel's are. 0 is all."""
    matrix_columns: int = 0
    pins_matrix_lanes: bool = False
    """Whether a shader must ask for `matrix_lanes`, since widths vary, as on AMD's and Intel's GPUs."""
    matrix_floats: bool = False
    """Whether the operands must be f32 for the sums to be, as on Apple's GPUs. Elsewhere they are f16."""
    tuning: tuple[tuple[str, int], ...] = ()
    """Settings of `kernels.tuning.Tuning` that replace its defaults."""

    @property
    def subgroup_lanes(self) -> int:
        """How many neighbouring threads are sure to share a subgroup."""
        return self.narrowest_subgroup if self.subgroups else 1

    @property
    def half_matrices(self) -> bool:
        return self.matrix_size > 0 and not self.matrix_floats

    def with_limits(self, limits: Mapping[str, int]) -> Profile:
        return replace(self, **{LIMITS[name]: value for name, value in limits.items()})  # type: ignore[arg-type]

    @property
    def limits(self) -> dict[str, int]:
        return {name: getattr(self, field) for name, field in LIMITS.items()}

    def used_by(self, sources: Iterable[str]) -> Profile:
        """Without the features that none of these shaders uses, so that more devices meet it."""
        code = "".join(sources)
        return replace(
            self,
            f16="enable f16" in code,
            subgroups="enable subgroups" in code,
            integer_dots="dot4I8Packed" in code,
        )

    def meets(self, other: Profile) -> bool:
        """Whether a device with this profile can run, and suits, a plan that was compiled for `other`."""
        return (
            all(self.limits[name] >= needed for name, needed in other.limits.items())
            and self.f16 >= other.f16
            and self.subgroup_lanes >= other.subgroup_lanes
            and self.integer_dots >= other.integer_dots
            and self.software >= other.software
            and (other.matrix_size, other.matrix_lanes) in ((0, 0), (self.matrix_size, self.matrix_lanes))
        )


BASELINE = Profile()
FAST = Profile("fast", invocations=256, f16=True, subgroups=True)
INTEGER = replace(FAST, name="integer", storage_buffers=10, workgroup_bytes=32 << 10, integer_dots=True)
SOFTWARE = Profile("software", software=True)
