"""The buffers that programs and tensors hold on a device."""

from __future__ import annotations

import weakref
from typing import Any

from rushlight.runtime.gpu import Gpu


class OwnedBuffers:
    """Buffers that are freed together: by `close`, or when this object is garbage collected."""

    def __init__(self, gpu: Gpu) -> None:
        self.closed = False
        self._gpu = gpu
        self._buffers: list[Any] = []
        weakref.finalize(self, gpu.abandon_buffers, self._buffers).atexit = False

    def create(self, size: int, usage: str) -> Any:
        self._buffers.append(self._gpu.create_buffer(size, usage))
        return self._buffers[-1]

    def destroy(self, buffer: Any) -> None:
        self._buffers.remove(buffer)
        self._gpu.destroy_buffers([buffer])

    def close(self) -> None:
        self.closed = True
        self._gpu.destroy_buffers(self._buffers)


class Allocation:
    """One buffer that outlives a call or a program. It is freed when nothing refers to it."""

    def __init__(self, gpu: Gpu, size: int) -> None:
        self.gpu = gpu
        self._owned = OwnedBuffers(gpu)
        self.buffer = self._owned.create(size, "STORAGE|COPY_SRC|COPY_DST")
