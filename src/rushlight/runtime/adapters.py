"""Finding the best adapter, and the profile that it can run."""

from __future__ import annotations

import logging
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from rushlight.core.errors import DeviceError, InputError
from rushlight.plan.profile import BASELINE, FAST, LIMITS, Profile
from rushlight.runtime.native.drivers import loading_drivers
from rushlight.runtime.native.libraries import Library, has_dawn, library

_KINDS = ["DiscreteGPU", "IntegratedGPU", "Unknown", "CPU"]
_SMALLEST = Profile(binding_bytes=1024, workgroup_bytes=BASELINE.workgroup_bytes, invocations=32, grid=4)
_LARGEST_BINDING = (1 << 31) - 16  # Kernels index with i32.


@dataclass(frozen=True)
class Adapter:
    library: Library
    handle: Any

    @property
    def name(self) -> str:
        return str(self.handle.info["device"])

    @property
    def kind(self) -> str:
        return str(self.handle.info["adapter_type"])

    @property
    def backend(self) -> str:
        return str(self.handle.info["backend_type"])

    @property
    def is_software(self) -> bool:
        return self.kind == "CPU"

    def profile(self, name: str, limits: Mapping[str, int]) -> Profile:
        """A named profile, within this adapter's limits and the caller's lower ones."""
        native = self._native_profile()
        profiles = {"native": native, "baseline": BASELINE, "fast": FAST}
        if name not in profiles:
            raise InputError(f'profile must be "native", "baseline" or "fast", not {name!r}')
        profile = profiles[name]
        if (profile.f16 and not native.f16) or (profile.subgroups and not native.subgroups):
            raise DeviceError(f'{self.name} lacks f16 or subgroups, which "{name}" needs; use "baseline"')
        for limit, value in limits.items():
            if limit not in LIMITS:
                raise InputError(f"{limit!r} is not a limit that can be set; those are {', '.join(LIMITS)}")
            if not isinstance(value, int) or not _SMALLEST.limits[limit] <= value <= native.limits[limit]:
                raise InputError(
                    f"{limit} must be from {_SMALLEST.limits[limit]} to {native.limits[limit]} "
                    f"on {self.name}, not {value!r}"
                )
        granted = {limit: min(value, native.limits[limit]) for limit, value in profile.limits.items()}
        return replace(profile.with_limits({**granted, **limits}), software=self.is_software)

    def _native_profile(self) -> Profile:
        offered, features = self.handle.limits, self.handle.features
        matrix_size, matrix_lanes = self.library.matrix_shape(self.handle)
        profile = Profile("native").with_limits({n: offered.get(n) or v for n, v in BASELINE.limits.items()})
        return replace(
            profile,
            binding_bytes=min(profile.binding_bytes, offered["max-buffer-size"], _LARGEST_BINDING),
            invocations=min(profile.invocations, offered["max-compute-workgroup-size-x"]),
            grid=min(profile.grid, BASELINE.grid),
            f16="shader-f16" in features,
            subgroups=self.library.subgroup_feature in features,
            matrix_size=matrix_size,
            matrix_lanes=matrix_lanes,
        )


def list_adapters(library_name: str) -> list[Adapter]:
    """A library's adapters, best first. OpenGL is left out: its compute shaders are not reliable."""
    with loading_drivers():
        chosen = library(library_name)
    found = [Adapter(chosen, handle) for handle in chosen.adapters()]
    usable = [a for a in found if not a.backend.startswith(("OpenGL", "Null"))]
    return sorted(usable, key=lambda a: _KINDS.index(a.kind if a.kind in _KINDS else "Unknown"))


def choose_adapter(wanted: str | None, library_name: str | None) -> Adapter:
    """The best adapter whose name holds `wanted`. Dawn is preferred where it is installed and finds a GPU."""

    def matching(adapters: list[Adapter]) -> list[Adapter]:
        return [a for a in adapters if (wanted or "").lower() in a.name.lower()]

    if library_name is None and has_dawn():
        for adapter in matching(list_adapters("dawn")):
            if not adapter.is_software:
                return adapter
    adapters = list_adapters(library_name or "wgpu")
    if not adapters:
        remedy = "update the GPU's driver"
        if sys.platform == "linux":
            remedy = (
                "install your GPU's Vulkan driver, or a software one: apt-get install mesa-vulkan-drivers"
            )
        raise DeviceError(f"no WebGPU adapter was found; {remedy}")
    if not matching(adapters):
        raise DeviceError(f"no adapter is named {wanted!r}; there is {', '.join(a.name for a in adapters)}")
    best = matching(adapters)[0]
    if best.is_software and wanted is None:
        _warn_of_software()
    return best


@cache
def _warn_of_software() -> None:
    logging.getLogger("rushlight").warning("rushlight: no GPU found; using a software adapter, which is slow")
