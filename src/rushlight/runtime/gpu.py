"""An open WebGPU device: its buffers and submissions, and the checks that keep it from aborting."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from rushlight.core.dtypes import Array
from rushlight.core.errors import DeviceError, Error
from rushlight.plan.profile import Profile
from rushlight.runtime.adapters import Adapter, warn_of_dawn
from rushlight.runtime.native.commands import Commands, Copy, Launch, Pass, fastest_commands
from rushlight.runtime.native.drivers import claim_drivers, is_forked
from rushlight.runtime.native.libraries import MATRIX_FEATURE, WIDTH_FEATURE
from rushlight.runtime.pipelines import Pipelines
from rushlight.runtime.stats import Stats

T = TypeVar("T")

# Queued writes stay in host memory until the next submission, so we submit after this many bytes.
_UPLOAD_BYTES = 64 << 20
# A sleep overshoots by about 0.1 ms, so short waits spin.
_SPIN_SECONDS = 0.005


class Gpu:
    """It opens on a thread of its own, while the caller reads its model. `in_use` waits for that.

    `profile_of` gives the profile to compile for. If the adapter fails to open, `fallback` gives another.
    `refine` may run kernels to change that profile, once, when it is first asked for.
    """

    handle: Any = None
    commands: Commands
    pipelines: Pipelines

    def __init__(
        self,
        adapter: Adapter,
        profile_of: Callable[[Adapter], Profile],
        memory_limit: int | None,
        fallback: Callable[[], Adapter] | None = None,
        refine: Callable[[Gpu, Profile], Profile] | None = None,
    ) -> None:
        self._refine = refine
        self._profile_of, self._given_limit, self._fallback = profile_of, memory_limit, fallback
        self._use(adapter)
        self.stats = Stats()
        # About a second on a slow GPU, well within the two that the strictest watchdog allows.
        self.flops_per_submission = 10**11
        self.closed = self.lost = False
        self._lock = adapter.library.device_lock()
        self._abandoned: list[Any] = []
        self._unflushed = 0
        threading.Thread(target=self._try_to_open, name="rushlight-device").start()

    def _use(self, adapter: Adapter) -> None:
        self._profile = self._profile_of(adapter)
        self.adapter = adapter
        self.memory_limit = self._given_limit or adapter.memory

    @property
    def profile(self) -> Profile:
        self.settle()
        if self._refine is not None:
            with self._lock:
                if self._refine is not None:
                    self._profile, self._refine = self._refine(self, self._profile), None
        return self._profile

    @profile.setter
    def profile(self, profile: Profile) -> None:
        self.settle()
        self._profile = profile

    def settle(self) -> None:
        """Wait until `adapter` can no longer change to the fallback."""
        if self._fallback is not None:
            self._try_to_open()

    def _try_to_open(self) -> None:
        """If this fails, the first use tries again and reports why."""
        with suppress(Error), self.in_use():
            pass

    def _open(self) -> None:
        try:
            self._request_device()
        except (self.adapter.library.api.GPUError, RuntimeError) as error:
            if self._fallback is None:
                raise
            warn_of_dawn(f"it could not open {self.adapter.name} ({' '.join(str(error).split())})")
            self._use(self._fallback())
            self._fallback = None
            self._request_device()
        self._fallback = None

    def _request_device(self) -> None:
        wanted = {
            "timestamp-query": True,
            "shader-f16": self._profile.f16,
            self.adapter.library.subgroup_feature: self._profile.subgroups,
            MATRIX_FEATURE: self._profile.matrix_lanes > 0,
            WIDTH_FEATURE: self._profile.matrix_lanes > 0,
        }
        offered = self.adapter.handle
        features = [name for name, used in wanted.items() if used and name in offered.features]
        handle = self.adapter.library.request_device(
            offered,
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
        if is_forked():  # The lock may be held by a thread that exists only in the parent.
            return
        with self._lock:
            if self.handle is not None and not self.closed:
                self.handle.destroy()
            self.closed = True
            self.stats.live_bytes = 0

    @property
    def room(self) -> float:
        """The bytes that may still be allocated. Other processes' use of the GPU is not known."""
        return self.memory_limit - self.stats.live_bytes

    def has_room(self, size: int) -> bool:
        return size <= self.room

    def reserve(self, size: int) -> None:
        """Check a need before any of it is allocated, since some drivers crash rather than refuse."""
        if not self.has_room(size):
            holder = "memory_limit allows" if self._given_limit else f"{self.adapter.name} has"
            raise DeviceError(
                f"out of GPU memory: this needs {size / 2**20:,.1f} MiB, and there is room for "
                f"{self.room / 2**20:,.1f} MiB of the {self.memory_limit / 2**20:,.1f} MiB that {holder}; "
                "use a smaller model, bound or context"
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
        """Free them now if the device is idle, or else at its next use.

        A finaliser must not wait for the lock, whose holder may be waiting for the finaliser's own thread.
        """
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
        self.submit_passes([(launches, copies)])

    def submit_passes(self, passes: Sequence[Pass]) -> None:
        self.commands.submit(passes)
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


def _explain(error: Exception) -> str:
    reason = " ".join(str(error).split())
    if "memory" in reason.lower():
        return f"out of GPU memory: {reason}; close other programs, or use a smaller model, bound or context"
    if "lost" in reason.lower():
        return f"the GPU was lost: {reason}; make a new Device and load the model again"
    return f"the GPU failed: {reason}"
