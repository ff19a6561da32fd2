"""An open WebGPU device: its buffers and submissions, and the checks that keep it from aborting."""

from __future__ import annotations

import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from rushlight.core.dtypes import Array
from rushlight.core.errors import DeviceError
from rushlight.plan.profile import Profile
from rushlight.runtime.adapters import Adapter
from rushlight.runtime.native.commands import Commands, Copy, Launch, fastest_commands
from rushlight.runtime.native.drivers import claim_drivers, is_forked
from rushlight.runtime.native.libraries import MATRIX_FEATURE
from rushlight.runtime.pipelines import Pipelines
from rushlight.runtime.stats import Stats

T = TypeVar("T")

# Uploads wait in host memory until the next submission, so a large model goes up in instalments.
_UPLOAD_BYTES = 64 << 20
# A sleep overshoots by about 0.1 ms, so short waits spin.
_SPIN_SECONDS = 0.005
_MEMORY_REMEDY = "close other programs, or use a smaller model, bound or context"


class Gpu:
    """It opens on a thread of its own, while the caller plans its model. `in_use` waits for that."""

    handle: Any = None
    commands: Commands
    pipelines: Pipelines

    def __init__(self, adapter: Adapter, profile: Profile, memory_limit: int | None) -> None:
        self.adapter = adapter
        self.profile = profile
        # A software driver grants more than there is, and then the system ends the process.
        self.memory_limit = memory_limit or (_host_memory() if adapter.is_software else math.inf)
        self.stats = Stats()
        # About a second on a slow GPU, well within the two that the strictest watchdog allows.
        self.flops_per_submission = 10**11
        self.closed = self.lost = False
        self._lock = adapter.library.device_lock()
        self._abandoned: list[Any] = []
        self._unflushed = 0
        threading.Thread(target=self._open_early, name="rushlight-device").start()

    def _open_early(self) -> None:
        """If this fails, the first use tries again and reports why."""
        with suppress(DeviceError), self.in_use():
            pass

    def _open(self) -> None:
        wanted = {
            "timestamp-query": True,
            "shader-f16": self.profile.f16,
            self.adapter.library.subgroup_feature: self.profile.subgroups,
            MATRIX_FEATURE: self.profile.matrix_lanes > 0,
        }
        offered = self.adapter.handle
        features = [name for name, used in wanted.items() if used and name in offered.features]
        handle = offered.request_device_sync(
            required_features=[*features, *self.adapter.library.needed_features],
            required_limits={
                name: value
                for name, value in offered.limits.items()
                if value and name.startswith(("max-storage-buffer", "max-buffer", "max-compute"))
            },
        )
        self.pipelines = Pipelines(self.adapter.library, handle, self.stats)
        self.commands, self.handle = fastest_commands(self.adapter.library, handle), handle

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Hold the device for this thread, and turn the library's errors into ours."""
        claim_drivers()
        with self._lock:
            if self.closed:
                raise DeviceError("the device is closed; make a new Device and load the model again")
            try:
                if self.handle is None:
                    self._open()
                self._destroy_abandoned()
                yield
            except (self.adapter.library.api.GPUError, RuntimeError, DeviceError) as error:
                self.lost |= "lost" in str(error).lower()
                if isinstance(error, DeviceError):
                    raise
                raise DeviceError(_explain(error)) from error

    def close(self) -> None:
        if is_forked():  # The lock may be held by a thread that the fork left behind.
            return
        with self._lock:
            if self.handle is not None and not self.closed:
                self.handle.destroy()
            self.closed = True
            self.stats.live_bytes = 0

    def has_room(self, size: int) -> bool:
        return self.stats.live_bytes + size <= self.memory_limit

    def reserve(self, size: int) -> None:
        """Check a need before any of it is allocated, since some drivers crash rather than refuse."""
        if not self.has_room(size):
            raise DeviceError(
                f"out of GPU memory: this needs {size / 2**20:.1f} MiB, and the limit of "
                f"{self.memory_limit / 2**20:.1f} MiB has {self.stats.live_bytes / 2**20:.1f} MiB in use; "
                f"{_MEMORY_REMEDY}"
            )

    def create_buffer(self, size: int, usage: str) -> Any:
        self.reserve(size)
        buffer = self.handle.create_buffer(size=size, usage=usage)
        self.stats.buffers_created += 1
        self.stats.live_bytes += size
        return buffer

    def destroy_buffers(self, buffers: list[Any]) -> None:
        """Free buffers and empty the list. It is safe on a closed device and in a forked child."""
        if not is_forked():
            with self._lock:
                self.abandon_buffers(buffers)

    def abandon_buffers(self, buffers: list[Any]) -> None:
        """The same for a finaliser, which must not wait: it may run on a thread that the device waits for."""
        self._abandoned += buffers
        buffers.clear()
        if not is_forked() and self._lock.acquire(blocking=False):
            try:
                self._destroy_abandoned()
            finally:
                self._lock.release()

    def _destroy_abandoned(self) -> None:
        while self._abandoned:
            buffer = self._abandoned.pop()
            if not self.closed:
                self.stats.live_bytes -= buffer.size
                buffer.destroy()

    def upload(self, buffer: Any, data: Array, offset: int = 0) -> None:
        for start in range(0, data.nbytes, _UPLOAD_BYTES):
            piece = data[start : start + _UPLOAD_BYTES]
            self.commands.write(buffer, offset + start, piece)
            self._unflushed += piece.nbytes
            if self._unflushed >= _UPLOAD_BYTES:
                self.flush()

    def flush(self) -> None:
        self.submit([], [])
        self.handle.queue.on_submitted_work_done_sync()

    def submit(self, launches: Sequence[Launch], copies: Sequence[Copy]) -> None:
        self.commands.submit(launches, copies)
        self.stats.submissions += 1
        self._unflushed = 0

    def wait(self, check: Callable[[], T | None]) -> T:
        """Poll rather than block, so that Ctrl-C and other threads get their turn."""
        started = time.perf_counter()
        while True:
            with self.in_use():
                if (result := check()) is not None:
                    return result
            waited = time.perf_counter() - started
            if self.adapter.is_software or waited > _SPIN_SECONDS:
                time.sleep(min(waited / 200, 0.005))


def _host_memory() -> float:
    try:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    except (AttributeError, ValueError):  # Windows has no sysconf.
        return math.inf


def _explain(error: Exception) -> str:
    reason = " ".join(str(error).split())
    if "memory" in reason.lower():
        return f"out of GPU memory: {reason}; {_MEMORY_REMEDY}"
    if "lost" in reason.lower():
        return f"the GPU was lost: {reason}; make a new Device and load the model again"
    return f"the GPU failed: {reason}"
