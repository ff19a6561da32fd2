"""A call that has been submitted: what it ran, and its results as arrays or tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rushlight.core.dtypes import Array
from rushlight.core.errors import InputError
from rushlight.plan.schema import Method, Plan, Port
from rushlight.plan.storage import ALIGNMENT, decode
from rushlight.runtime.native.commands import Reading
from rushlight.runtime.owned import Allocation
from rushlight.runtime.recordings import Recording
from rushlight.runtime.tensor import Tensor

if TYPE_CHECKING:
    from rushlight.runtime.executor import Executable

Readings = Mapping[int, tuple[Any, Reading]]
"""For each buffer that a call reads back, its staging buffer and the reading of that."""


@dataclass(frozen=True)
class Dispatched:
    """One dispatch of a call."""

    kernel: str
    route: str


@dataclass(frozen=True)
class Run:
    """What a call really ran, in order."""

    dispatches: tuple[Dispatched, ...] = ()


@dataclass
class Pending:
    """A call that the GPU may still be running. Take its `result` even if it is not needed."""

    executable: Executable
    method: Method
    registers: Sequence[int]
    recording: Recording
    wanted: frozenset[int]
    readings: Readings
    kept: Mapping[int, Allocation] | None
    """For a call whose results stay on the device: the copy of each output's buffer."""
    calls: int = 1
    """How many times it was repeated. Each reading holds that many equal parts."""

    @property
    def run(self) -> Run:
        shaders, dispatches = self.executable.plan.shaders, self.method.dispatches
        return Run(
            tuple(
                Dispatched(shaders[dispatches[i].shader].kernel, route) for i, route in self.recording.chosen
            )
        )

    def result(self) -> list[Any]:
        """Wait for the outputs, once. Those that were not asked for are None."""
        data = self.executable.collect(self.readings)
        raise_faults(self.executable.plan, self.method, data)
        results: list[Any] = [None] * len(self.method.outputs)
        used: set[int] = set()
        for position in self.wanted:
            port = self.method.outputs[position]
            if isinstance(port, Port):
                shape = [self.registers[register] for register in port.shape]
                if self.kept is not None:
                    results[position] = self._tensor(self.kept.get(port.buffer), shape, port)
                    continue
                result = self._array(data.get(port.buffer, bytearray()), shape, port)
                # Equal outputs share a buffer, but the caller may change one of them.
                results[position] = result.copy() if port.buffer in used else result
                used.add(port.buffer)
            else:
                results[position] = port.value
        if self.kept:
            self.kept = {}  # A caller may hold this call for its `run`, after it has dropped the tensors.
        return results

    def _array(self, data: bytearray, shape: Sequence[int], port: Port) -> Array:
        if self.calls == 1:
            return decode(data, port.storage, port.dtype, shape)
        padded = decode(data, port.storage, port.dtype, [8 * len(data) // port.storage.bits])
        return padded.reshape(self.calls, -1)[:, : math.prod(shape)].reshape(self.calls, *shape)

    def _tensor(self, memory: Allocation | None, shape: Sequence[int], port: Port) -> Tensor:
        if memory is None:  # It has no elements.
            with (gpu := self.executable.gpu).in_use():
                memory = Allocation(gpu, ALIGNMENT)
        return Tensor(memory, tuple(shape), port.dtype)


def raise_faults(plan: Plan, method: Method, data: Mapping[int, bytearray]) -> None:
    if method.fault is not None and method.fault in data:
        flags = memoryview(data[method.fault])[-plan.buffers[method.fault].size :]  # After the last repeat.
        for message, raised in zip(plan.faults, flags.cast("i"), strict=False):
            if raised:
                raise InputError(message)
