"""Tensors that stay on a device, between calls and between programs."""

from __future__ import annotations

import math
from contextlib import closing
from typing import Any

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import InputError
from rushlight.plan.storage import decode, encode, storage_of
from rushlight.runtime.calls import Fed
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.native.commands import Copy
from rushlight.runtime.owned import Allocation, OwnedBuffers

# The device holds both types of a pair alike.
_ALIKE = ({DType.I32, DType.I64}, {DType.F32, DType.F64})


class Tensor:
    """Elements on a device, freed with the last reference. Get one from `Device.tensor` or from a call."""

    def __init__(self, memory: Allocation, shape: tuple[int, ...], dtype: DType) -> None:
        self._memory = memory
        self._shape = shape
        self._dtype = dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._dtype.numpy

    def numpy(self) -> Array:
        """A copy on the host."""
        memory, storage = self._memory, storage_of(self._dtype)
        gpu, size = memory.gpu, storage.nbytes(math.prod(self._shape))
        with closing(OwnedBuffers(gpu)) as owned:
            with gpu.in_use():
                staging = owned.create(size, "MAP_READ|COPY_DST")
                gpu.submit([], [Copy(memory.buffer, staging, size)])
                reading = gpu.commands.read(staging, size)
            return decode(gpu.wait(reading), storage, self._dtype, self._shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a rushlight.Tensor is on a device, so NumPy cannot have it without a copy")
        return np.asarray(self.numpy(), dtype)

    def __bool__(self) -> bool:
        return bool(self.numpy())

    def __deepcopy__(self, _: object) -> Tensor:
        return Tensor(self._memory, self._shape, self._dtype)  # Its memory is never written again.

    def __repr__(self) -> str:
        return f"Tensor({self._dtype}{list(self._shape)})"


def upload(gpu: Gpu, array: Array, dtype: DType) -> Tensor:
    storage = storage_of(dtype)
    data, size = encode(array, storage), storage.nbytes(array.size)
    if size > (limit := gpu.profile.binding_bytes):
        raise InputError(f"a tensor of {size} bytes is over the device's binding limit of {limit}; split it")
    with gpu.in_use():
        memory = Allocation(gpu, size)
        gpu.upload(memory.buffer, data)
    return Tensor(memory, array.shape, dtype)


def as_input(tensor: Tensor, gpu: Gpu, dtype: DType, position: int) -> Fed:
    if tensor._memory.gpu is not gpu:
        raise InputError(f"input {position} is on another device; move it with device.tensor(x.numpy())")
    if tensor._dtype is not dtype and {tensor._dtype, dtype} not in _ALIKE:
        raise InputError(f"input {position} is a Tensor of {tensor._dtype}, but must be {dtype}")
    return Fed(tensor.shape, tensor._memory)


def assign(target: Tensor, source: Tensor) -> None:
    """What a module does to an input that it changes in place."""
    target._memory = source._memory
