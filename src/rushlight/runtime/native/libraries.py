"""The two WebGPU libraries, `wgpu` (wgpu-native) and `wgpudawn` (Dawn), and all that differs between them."""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import re
import threading
from collections import UserList
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, NamedTuple

from rushlight.core.errors import DeviceError, InputError
from rushlight.runtime.native.drivers import claim_drivers, quiet_drivers

MATRIX_FEATURE = "chromium-experimental-subgroup-matrix"
WIDTH_FEATURE = "subgroup-size-control"
_MATRIX_LANES = 32  # The width of subgroup that the tiles were made for.
_THREAD_SAFETY = "implicit-device-synchronization"  # Shaders are compiled on several threads.
_DAWN_TOGGLES = ["allow_unsafe_apis", "vulkan_enable_f16_on_nvidia", "use_vulkan_memory_model"]

_SUBGROUP_DIRECTIVES = re.compile(r"enable subgroups;|diagnostic\(off, subgroup_uniformity\);")

_dawn_lock = threading.RLock()


class Heap(NamedTuple):
    size: int
    is_on_device: bool


class MatrixShape(NamedTuple):
    k: int = 0
    m: int = 0
    n: int = 0
    lanes: int = 0
    must_ask_for_lanes: bool = False
    takes_floats: bool = False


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

    def request_device(self, adapter: Any, **requirements: Any) -> Any:
        if self.name != "dawn":
            return adapter.request_device_sync(**requirements)
        # As on `wgpu`, workgroup memory is not cleared, since every kernel writes before it reads.
        toggles = ["disable_workgroup_init"]
        return self.part("extras").request_device_sync(adapter, enable_toggles=toggles, **requirements)

    def matrix_shape(self, adapter: Any) -> MatrixShape:
        """The best way in which a subgroup multiplies matrices into f32, or zeros. f16 beats Apple's f32."""
        if not {MATRIX_FEATURE, "shader-f16"} <= set(adapter.features):
            return MatrixShape()
        shapes = []
        for config in self._properties(adapter).get("subgroup_matrix_configs", []):
            k, m, n, low, high = (
                int(config[name]) for name in ("k", "m", "n", "min_subgroup_size", "max_subgroup_size")
            )
            is_usable = (
                k in (8, 16) and {m, n} <= {8, k} and (low == high or WIDTH_FEATURE in adapter.features)
            )
            lanes, operands = min(max(_MATRIX_LANES, low), high), config["component_type"]
            is_known = operands == "f16" or (operands == "f32" and k == m == n == 8)
            if is_usable and is_known and config["result_component_type"] == "f32":
                shapes.append(MatrixShape(k, m, n, lanes, low < high, operands == "f32"))
        return max(shapes, key=lambda shape: (not shape.takes_floats, shape), default=MatrixShape())

    def narrowest_subgroup(self, adapter: Any) -> int:
        """Neither library passes this on, and `wgpu` does not learn it. WebGPU promises 4."""
        if self.name != "dawn":
            return 4
        native = self.part("_ffi")
        info = native.ffi.new("WGPUAdapterInfo *")
        native.lib.wgpuAdapterGetInfo(adapter._internal, info)
        narrowest = max(4, int(info.subgroupMinSize))
        native.lib.wgpuAdapterInfoFreeMembers(info[0])
        return narrowest

    def heaps(self, adapter: Any) -> list[Heap]:
        """The adapter's memory heaps. Only Dawn tells them."""
        listed = self._properties(adapter).get("memory_heaps", [])
        return [Heap(heap["size"], "device-local" in heap["properties"]) for heap in listed]

    def _properties(self, adapter: Any) -> dict[str, Any]:
        return dict(self.part("extras").get_adapter_properties(adapter)) if self.name == "dawn" else {}

    def timestamp_period(self, device: Any) -> float:
        """The nanoseconds in a timestamp's unit. Dawn converts them, but `wgpu` gives the GPU's own ticks."""
        if self.name == "dawn":
            return 1.0
        return float(self.part("_ffi").lib.wgpuQueueGetTimestampPeriod(device.queue._internal))

    def device_lock(self) -> threading.RLock:
        """Dawn polls all of its devices at once, so they share a lock."""
        return _dawn_lock if self.name == "dawn" else threading.RLock()

    def adapters(self) -> list[Any]:
        claim_drivers()
        with self.device_lock(), quiet_drivers(), _starting(self.name):
            if self.name == "dawn":
                # The public call gives only the first of several identical cards.
                return list(self.api.gpu._enumerate_all_adapters())
            # This skips OpenGL, and lets Direct3D use DXC where Windows finds dxcompiler.dll, or else FXC.
            # If the host program has started `wgpu` already, its settings stand.
            with contextlib.suppress(RuntimeError):
                self.part("extras").set_instance_extras(backends=["Primary"], dx12_compiler="undefined")
            return list(self.api.gpu.enumerate_adapters_sync())


def has_dawn() -> bool:
    return importlib.util.find_spec("wgpudawn") is not None


@cache
def library(name: str) -> Library:
    if name not in ("wgpu", "dawn"):
        raise InputError(f'library must be "wgpu" or "dawn", not {name!r}')
    if name == "dawn" and not has_dawn():
        raise DeviceError('Dawn is not installed; install the [dawn] extra, or use the library "wgpu"')
    with _starting(name):
        return _import_dawn() if name == "dawn" else _import_wgpu()


@contextlib.contextmanager
def _starting(name: str) -> Iterator[None]:
    """A compiled library can fail in many ways, such as a missing DLL or a wheel that does not suit."""
    try:
        yield
    except Exception as error:
        reason = " ".join(str(error).split())
        raise DeviceError(f'the WebGPU library "{name}" failed to start ({reason}); reinstall it') from error


def _import_wgpu() -> Library:
    import wgpu.backends.wgpu_native

    return Library("wgpu", wgpu, "wgpu.backends.wgpu_native", "subgroup")


def _import_dawn() -> Library:
    import wgpudawn

    dawn = Library("dawn", wgpudawn, "wgpudawn.backends.dawn", "subgroups", (_THREAD_SAFETY,))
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
    """`wgpudawn` has one list of errors, so a call could take and raise another thread's error."""
    api.error_handler.pending = _ThreadsOwnList()
    api.libf.__init__(api.lib, api.error_handler)  # Its functions refer to the old list.
