"""Finding and choosing adapters, and what each offers: its profile and its memory."""

from __future__ import annotations

import ctypes
import logging
import math
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from rushlight.core.errors import DeviceError, InputError
from rushlight.plan.profile import BASELINE, FAST, LIMITS, Profile
from rushlight.runtime.native.drivers import loading_drivers
from rushlight.runtime.native.libraries import Library, has_dawn, library

_KINDS = ["DiscreteGPU", "IntegratedGPU", "Unknown", "CPU"]
# Vulkan comes before Direct3D, where the libraries have only FXC, a slow compiler with no f16 or subgroups.
# OpenGL and Direct3D 11 are left out: their compute shaders are too limited.
_BACKENDS = ["Metal", "Vulkan", "D3D12"]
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
    def description(self) -> str:
        """The card, its driver's version and how it is reached: all that may change what a kernel does."""
        return (
            f"{self.name} ({self.handle.info['description']}) on {self.backend}, through {self.library.name}"
        )

    @property
    def is_software(self) -> bool:
        return self.kind == "CPU"

    @property
    def memory(self) -> float:
        """The most bytes that it can hold, or infinity if that is unknown. It errs on the high side."""
        if self.is_software:  # Its driver grants more than there is, and then the system ends the process.
            return _host_memory()
        heaps = self.library.heaps(self.handle)
        if heaps and self.kind == "IntegratedGPU":
            # It uses the host's memory, and may list only a small part that the firmware set aside for it.
            return max(sum(heap.size for heap in heaps), _host_memory())
        own = sum(heap.size for heap in heaps if heap.is_on_device)
        return own if own and self.kind == "DiscreteGPU" else math.inf

    def profile(self, name: str, limits: Mapping[str, int]) -> Profile:
        """A named profile, within this adapter's limits and the caller's lower ones."""
        native = self._native_profile()
        profiles = {"native": native, "baseline": BASELINE, "fast": FAST}
        if name not in profiles:
            raise InputError(f'profile must be "native", "baseline" or "fast", not {name!r}')
        profile = profiles[name]
        if profile.subgroups and not native.subgroups:
            raise DeviceError(f'{self.name} lacks subgroups, which "{name}" needs; use "baseline"')
        profile = replace(profile, f16=profile.f16 and native.f16)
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
        matrices = self.library.matrix_shape(self.handle)
        profile = Profile("native").with_limits({n: offered.get(n) or v for n, v in BASELINE.limits.items()})
        return replace(
            profile,
            binding_bytes=min(profile.binding_bytes, offered["max-buffer-size"], _LARGEST_BINDING),
            invocations=min(profile.invocations, offered["max-compute-workgroup-size-x"]),
            grid=min(profile.grid, BASELINE.grid),
            f16="shader-f16" in features,
            subgroups=self.library.subgroup_feature in features,
            matrix_size=matrices.k,
            matrix_lanes=matrices.lanes,
            matrix_rows=matrices.m,
            matrix_columns=matrices.n,
            pins_matrix_lanes=matrices.must_ask_for_lanes,
            matrix_floats=matrices.takes_floats,
            narrowest_subgroup=self.library.narrowest_subgroup(self.handle),
            # Apple's GPUs have no such instruction, and imitating it is slower than floats.
            integer_dots=not self.is_software and self.backend != "Metal",
        )


def _host_memory() -> float:
    if sys.platform == "win32":
        kibibytes = ctypes.c_ulonglong()
        ctypes.windll.kernel32.GetPhysicallyInstalledSystemMemory(ctypes.byref(kibibytes))
        return kibibytes.value * 1024 or math.inf
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def all_adapters() -> Iterator[Adapter]:
    """Both libraries' adapters, as `rushlight devices` numbers them: Dawn's GPUs, `wgpu`'s, then the rest.

    `wgpu` is imported only if the caller reads past Dawn's GPUs.
    """
    try:
        through_dawn = _adapters_of("dawn") if has_dawn() else []
    except DeviceError as error:
        warn_of_dawn(str(error))
        through_dawn = []
    yield from (adapter for adapter in through_dawn if not adapter.is_software)
    yield from _adapters_of("wgpu")
    yield from (adapter for adapter in through_dawn if adapter.is_software)


def _adapters_of(library_name: str) -> list[Adapter]:
    """Best first. Identical cards stay in their driver's order."""

    def rank(adapter: Adapter) -> tuple[int, int]:
        kind = adapter.kind if adapter.kind in _KINDS else "Unknown"
        return _KINDS.index(kind), _BACKENDS.index(adapter.backend)

    with loading_drivers():
        chosen = library(library_name)
    found = (Adapter(chosen, handle) for handle in chosen.adapters())
    return sorted((adapter for adapter in found if adapter.backend in _BACKENDS), key=rank)


def choose_adapter(wanted: str | int | None, library_name: str | None) -> Adapter:
    """The adapter of a number, or the best whose name holds a text, or the best of all."""
    if (number := adapter_number(wanted)) is not None:
        return _numbered(number, library_name)
    names: dict[str, None] = {}
    for adapter in all_adapters() if library_name is None else _adapters_of(library_name):
        if wanted is None and adapter.is_software:
            _warn("no GPU found; using a software adapter, which is slow")
        if str(wanted or "").lower() in adapter.name.lower():
            return adapter
        names[adapter.name] = None
    if names:
        raise DeviceError(f"no adapter is named {wanted!r}; there is {', '.join(names)}")
    remedy = "update the GPU's driver"
    if sys.platform == "linux":
        remedy = "install your GPU's Vulkan driver, or a software one: apt-get install mesa-vulkan-drivers"
    raise DeviceError(f"no WebGPU adapter was found; {remedy}")


def adapter_number(wanted: str | int | None) -> int | None:
    """The command line gives a number as text, but digits may also be part of a name, as in "4090"."""
    if not isinstance(wanted, str):
        return wanted
    if not wanted.isdecimal() or len(wanted) > 2:
        return None
    return int(wanted) if len(wanted) == 1 or int(wanted) < len(list(all_adapters())) else None


def _numbered(number: int, library_name: str | None) -> Adapter:
    adapter = next((found for position, found in enumerate(all_adapters()) if position == number), None)
    if adapter is None:
        raise DeviceError(f"there is no adapter {number}; `rushlight devices` lists them by number")
    if library_name not in (None, adapter.library.name):
        raise InputError(
            f'adapter {number} runs through "{adapter.library.name}", not {library_name!r}; leave the '
            "library out, since `rushlight devices` gives a card a number for each"
        )
    return adapter


def warn_of_dawn(reason: str) -> None:
    _warn(f"using wgpu in place of Dawn, and so no tensor cores: {reason}")


@cache
def _warn(message: str) -> None:
    """Once a process."""
    logging.getLogger("rushlight").warning("rushlight: %s", message)
