"""Recording, submitting and reading back: the hot loop.

The C calls cost a third of the public API's, and map a buffer without waiting for later submissions.
They rest on private parts of the libraries, so the public API stays as the fallback.
"""

from __future__ import annotations

import ctypes
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

from rushlight.core.dtypes import Array
from rushlight.core.errors import DeviceError
from rushlight.runtime.native.libraries import Library

_LOST = "the GPU was lost while it worked; make a new Device and load again"

Launch = tuple[Any, Any, int, int]
"""A pipeline, its bind group, and the grid's x and y."""


class Copy(NamedTuple):
    source: Any
    destination: Any
    size: int
    offset: int = 0
    """Where the bytes go in the destination."""
    source_offset: int = 0


Pass = tuple[Sequence[Launch], Sequence[Copy]]
"""A compute pass, and the copies after it."""
Reading = Callable[[], bytearray | None]
"""Gives a staging buffer's bytes, once, or None while the GPU is still at work."""
Filler = Callable[[int, Array], object]
"""Copies bytes to an offset in a mapped buffer. Several threads may call it."""


class Commands(Protocol):
    def write(self, buffer: Any, offset: int, data: Array) -> None: ...

    def map_to_write(self, staging: Any) -> Callable[[], Filler | None]:
        """Like a reading, it gives None until the device is done with the buffer."""

    def unmap(self, staging: Any) -> None: ...

    def submit(self, passes: Sequence[Pass]) -> None: ...

    def read(self, staging: Any, size: int) -> Reading: ...


class PublicCommands:
    def __init__(self, device: Any) -> None:
        self._device = device

    def write(self, buffer: Any, offset: int, data: Array) -> None:
        self._device.queue.write_buffer(buffer, offset, data)

    def map_to_write(self, staging: Any) -> Callable[[], Filler | None]:
        staging.map_sync("WRITE")
        return lambda: lambda offset, data: staging.write_mapped(data, offset)

    def unmap(self, staging: Any) -> None:
        staging.unmap()

    def submit(self, passes: Sequence[Pass]) -> None:
        encoder = self._device.create_command_encoder()
        for launches, copies in passes:
            compute = encoder.begin_compute_pass()
            for pipeline, bind_group, x, y in launches:
                compute.set_pipeline(pipeline)
                compute.set_bind_group(0, bind_group)
                compute.dispatch_workgroups(x, y)
            compute.end()
            for source, destination, size, offset, source_offset in copies:
                encoder.copy_buffer_to_buffer(source, source_offset, destination, offset, size)
        self._device.queue.submit([encoder.finish()])

    def read(self, staging: Any, size: int) -> Reading:
        def wait() -> bytearray:
            staging.map_sync("READ", 0, size)
            data = bytearray(staging.read_mapped(0, size))
            staging.unmap()
            return data

        return wait


class RawCommands:
    def __init__(self, library: Library, device: Any) -> None:
        bindings = library.part("_ffi")
        self._ffi, self._lib = bindings.ffi, bindings.lib
        self._checked = library.part("_api").libf  # The same calls, raising on a validation error.
        self._device, self._queue, self._poll = device._internal, device.queue._internal, device._poll
        self._tickets = itertools.count(1)
        statuses: dict[int, int] = {}
        interrupts: list[BaseException] = []
        self._statuses, self._interrupts = statuses, interrupts

        def mapped(status: int, _message: Any, ticket: Any, _: Any) -> None:
            statuses[int(bindings.ffi.cast("uintptr_t", ticket))] = status

        def interrupted(_kind: type, error: BaseException, traceback: Any) -> None:
            """Ctrl-C during a poll surfaces in the callback, where cffi would swallow it and the status."""
            arguments = traceback.tb_frame.f_locals
            mapped(arguments["status"], None, arguments["ticket"], None)
            interrupts.append(error)

        self._callback = self._ffi.callback("WGPUBufferMapCallback", mapped, onerror=interrupted)
        _CALLBACKS.append(self._callback)

    def write(self, buffer: Any, offset: int, data: Array) -> None:
        pointer = self._ffi.from_buffer(data)
        self._checked.wgpuQueueWriteBuffer(self._queue, buffer._internal, offset, pointer, data.nbytes)

    def map_to_write(self, staging: Any) -> Callable[[], Filler | None]:
        """Unlike the public API, this copies without the interpreter's lock."""
        is_mapped = self._map(staging, self._lib.WGPUMapMode_Write, staging.size)

        def check() -> Filler | None:
            if not is_mapped():
                return None
            pointer = self._checked.wgpuBufferGetMappedRange(staging._internal, 0, staging.size)
            if not (address := int(self._ffi.cast("uintptr_t", pointer))):
                raise DeviceError(_LOST)
            return lambda offset, data: ctypes.memmove(address + offset, data.ctypes.data, data.nbytes)

        return check

    def unmap(self, staging: Any) -> None:
        self._checked.wgpuBufferUnmap(staging._internal)

    def submit(self, passes: Sequence[Pass]) -> None:
        lib, null = self._lib, self._ffi.NULL
        encoder = self._checked.wgpuDeviceCreateCommandEncoder(self._device, null)
        try:
            for launches, copies in passes:
                if launches:
                    self._record(encoder, launches)
                for source, destination, size, offset, source_offset in copies:
                    lib.wgpuCommandEncoderCopyBufferToBuffer(
                        encoder, source._internal, source_offset, destination._internal, offset, size
                    )
            commands = self._checked.wgpuCommandEncoderFinish(encoder, null)
            self._checked.wgpuQueueSubmit(self._queue, 1, [commands])
            lib.wgpuCommandBufferRelease(commands)
        finally:
            lib.wgpuCommandEncoderRelease(encoder)

    def _record(self, encoder: Any, launches: Sequence[Launch]) -> None:
        lib, null = self._lib, self._ffi.NULL
        set_pipeline = lib.wgpuComputePassEncoderSetPipeline
        set_bind_group = lib.wgpuComputePassEncoderSetBindGroup
        dispatch = lib.wgpuComputePassEncoderDispatchWorkgroups
        compute = lib.wgpuCommandEncoderBeginComputePass(encoder, null)
        try:
            for pipeline, bind_group, x, y in launches:
                set_pipeline(compute, pipeline._internal)
                set_bind_group(compute, 0, bind_group._internal, 0, null)
                dispatch(compute, x, y, 1)
        finally:
            self._checked.wgpuComputePassEncoderEnd(compute)
            lib.wgpuComputePassEncoderRelease(compute)

    def read(self, staging: Any, size: int) -> Reading:
        ffi, lib = self._ffi, self._lib
        is_mapped = self._map(staging, lib.WGPUMapMode_Read, size)

        def check() -> bytearray | None:
            if not is_mapped():
                return None
            data = bytearray(ffi.buffer(lib.wgpuBufferGetConstMappedRange(staging._internal, 0, size), size))
            lib.wgpuBufferUnmap(staging._internal)
            return data

        return check

    def _map(self, staging: Any, mode: int, size: int) -> Callable[[], bool]:
        ffi, lib, ticket = self._ffi, self._lib, next(self._tickets)
        info = {
            "mode": lib.WGPUCallbackMode_AllowProcessEvents,
            "callback": self._callback,
            "userdata1": ffi.cast("void *", ticket),
        }
        request = ffi.new("WGPUBufferMapCallbackInfo *", info)
        self._checked.wgpuBufferMapAsync(staging._internal, mode, 0, size, request[0])

        def is_mapped() -> bool:
            if ticket not in self._statuses:
                self._poll()
            if self._interrupts:
                raise self._interrupts.pop()
            status = self._statuses.pop(ticket, None)
            if status not in (None, lib.WGPUMapAsyncStatus_Success):
                raise DeviceError(_LOST)
            return status is not None

        return is_mapped


# A library may call back about an abandoned read after its device's Python objects are gone.
_CALLBACKS: list[Any] = []


def fastest_commands(library: Library, device: Any) -> Commands:
    try:
        return RawCommands(library, device)
    except (AttributeError, ImportError):
        return PublicCommands(device)
