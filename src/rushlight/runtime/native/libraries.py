"""The two WebGPU libraries, `wgpu` (wgpu-native) and `wgpudawn` (Dawn), and all that differs between them."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import re
import threading
from collections import UserList
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any

from rushlight.core.errors import DeviceError, InputError
from rushlight.runtime.native.drivers import claim_drivers, quiet_drivers

MATRIX_FEATURE = "chromium-experimental-subgroup-matrix"
_THREAD_SAFETY = "implicit-device-synchronization"  # Shaders are compiled on several threads.
_DAWN_TOGGLES = ["allow_unsafe_apis", "vulkan_enable_f16_on_nvidia", "use_vulkan_memory_model"]

_SUBGROUP_DIRECTIVES = re.compile(r"enable subgroups;|diagnostic\(off, subgroup_uniformity\);")

_dawn_lock = threading.RLock()


@dataclass(frozen=True)
class Library:
    name: str
    api: ModuleType
    backend: str
    subgroup_feature: str
    needed_features: tuple[str, ...] = ()

    def part(self, module: str) -> ModuleType:
        return importlib.import_module(f"{self.backend}.{module}")

    def dialect(self, source: str) -> str:
        """Shaders are written as browsers want them. `wgpu` has subgroups, but refuses these directives."""
        return _SUBGROUP_DIRECTIVES.sub("", source) if self.name == "wgpu" else source

    def matrix_shape(self, adapter: Any) -> tuple[int, int]:
        """The side of the f16 matrices that a subgroup multiplies into f32, and its fixed width; or zeros."""
        if not {MATRIX_FEATURE, "shader-f16"} <= set(adapter.features):
            return 0, 0
        configs = self.part("extras").get_adapter_properties(adapter).get("subgroup_matrix_configs", [])
        usable = [
            (int(config["m"]), int(config["min_subgroup_size"]))
            for config in configs
            if (config["component_type"], config["result_component_type"]) == ("f16", "f32")
            and config["m"] == config["n"] == config["k"] in (8, 16)
            and config["min_subgroup_size"] == config["max_subgroup_size"]
        ]
        return max(usable, default=(0, 0))

    def device_lock(self) -> threading.RLock:
        """Dawn polls all of its devices at once, so they share a lock."""
        return _dawn_lock if self.name == "dawn" else threading.RLock()

    def adapters(self) -> list[Any]:
        claim_drivers()
        with self.device_lock(), quiet_drivers():
            if self.name == "wgpu":
                # This spares starting OpenGL. It fails if the library has been started already.
                with contextlib.suppress(RuntimeError):
                    self.part("extras").set_instance_extras(backends=["Primary"])
            return list(self.api.gpu.enumerate_adapters_sync())


def has_dawn() -> bool:
    return importlib.util.find_spec("wgpudawn") is not None


@cache
def library(name: str) -> Library:
    if name == "wgpu":
        import wgpu.backends.wgpu_native

        return Library(name, wgpu, "wgpu.backends.wgpu_native", "subgroup")
    if name != "dawn":
        raise InputError(f'library must be "wgpu" or "dawn", not {name!r}')
    if not has_dawn():
        raise DeviceError("Dawn is not installed; install Rushlight with its [dawn] extra")
    import wgpudawn

    dawn = Library(name, wgpudawn, "wgpudawn.backends.dawn", "subgroups", (_THREAD_SAFETY,))
    _keep_errors_by_thread(dawn.part("_api"))
    # If the host program has started Dawn already, its settings stand and we do without tensor cores.
    with contextlib.suppress(RuntimeError):
        dawn.part("extras").set_instance_extras(
            enable_toggles=_DAWN_TOGGLES, disable_toggles=["timestamp_quantization"]
        )
    return dawn


class _ThreadsOwnList(threading.local, UserList[Any]):
    """Each thread sees only what it put in."""


def _keep_errors_by_thread(api: ModuleType) -> None:
    """`wgpudawn` has one list of errors, so one call could raise another thread's, which would then pass."""
    api.error_handler.pending = _ThreadsOwnList()
    api.libf.__init__(api.lib, api.error_handler)  # Its functions hold on to the list.
