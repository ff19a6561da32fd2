"""The public device."""

from __future__ import annotations

import logging
import threading
from collections.abc import Mapping
from functools import partial
from typing import Any, Self

from rushlight.api.arrays import check_rounding, read_array
from rushlight.api.tuning import tuned_profile
from rushlight.core.dtypes import DType
from rushlight.core.errors import InputError
from rushlight.runtime.adapters import Adapter, adapter_number, choose_adapter
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.native.drivers import claim_drivers
from rushlight.runtime.stats import Stats
from rushlight.runtime.tensor import Tensor, upload


class Device:
    """A GPU, opened through WebGPU. Programs and threads may share one.

    Args:
        adapter: its number in `rushlight devices`, or part of its name. By default, the best.
        profile: "native" compiles for the adapter's full limits, "baseline" for what every browser
            grants, and "fast" for that with subgroups and larger workgroups.
        limits: lower limits to compile for, by their WebGPU names.
        library: "wgpu" or "dawn". By default Dawn, or `wgpu` where Dawn cannot run on a GPU.
        memory_limit: the most bytes that this device's programs may hold together. By default the
            adapter's memory, where that can be learned.
    """

    def __init__(
        self,
        adapter: str | int | None = None,
        *,
        profile: str = "native",
        limits: Mapping[str, int] | None = None,
        library: str | None = None,
        memory_limit: int | None = None,
    ) -> None:
        if not isinstance(adapter, str | int | None) or isinstance(adapter, bool):
            raise InputError(f"adapter must be a name or a number, not {adapter!r}")
        for option, name in {"profile": profile, "library": library}.items():
            if not isinstance(name, str | None):
                raise InputError(f"{option} must be a name, not {name!r}")
        if not isinstance(limits, Mapping | None):
            raise InputError(f"limits must be a dict from WebGPU's names to numbers, not {limits!r}")
        if memory_limit is not None and (not isinstance(memory_limit, int) or memory_limit <= 0):
            raise InputError(f"memory_limit must be a positive number of bytes, not {memory_limit!r}")
        self._profile_name = profile
        chosen = choose_adapter(adapter, library)
        may_switch = chosen.library.name == "dawn" and library is None and adapter_number(adapter) is None
        self._gpu = Gpu(
            chosen,
            partial(Adapter.profile, name=profile, limits=dict(limits or {})),
            memory_limit,
            partial(choose_adapter, adapter, "wgpu") if may_switch else None,
            tuned_profile,
        )

    @property
    def name(self) -> str:
        self._gpu.settle()
        return self._gpu.adapter.name

    @property
    def stats(self) -> Stats:
        """A snapshot of `live_bytes`, `buffers_created`, `pipelines_created` and `submissions`."""
        return Stats(**vars(self._gpu.stats))

    def tensor(self, array: Any) -> Tensor:
        """Copy an array, a torch tensor or a nested list to the device.

        A call that has a `Tensor` among its inputs leaves its outputs on the device too.
        """
        array = read_array(array, "the tensor")
        if array.dtype.name not in list(DType):
            raise InputError(f"a tensor cannot hold {array.dtype}; convert it to float32, int64 or bool")
        if loss := check_rounding(array, "the tensor"):
            logging.getLogger("rushlight").warning("rushlight: %s", loss)
        return upload(self._gpu, array, DType(array.dtype.name))

    def close(self) -> None:
        """Free everything on the device. Its programs raise from then on."""
        self._gpu.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        profile, library = self._profile_name, self._gpu.adapter.library.name
        return f"Device({self.name!r}, {profile=}, {library=})"


_default: Device | None = None
_default_lock = threading.Lock()


def gpu_of(device: Device | None) -> Gpu:
    """The open device behind a public one, or behind the shared default."""
    global _default
    if device is None:
        claim_drivers()
        with _default_lock:
            if _default is None or _default._gpu.closed or _default._gpu.lost:
                _default = Device()
            return _default._gpu
    if not isinstance(device, Device):
        raise InputError(f"device must be a rushlight.Device, not {device!r}")
    return device._gpu
