"""The plan's buffers: one for each constant, state and input, and a pool for all the rest."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from dataclasses import replace

from rushlight.compiler.tasks import storage_for
from rushlight.core import expr
from rushlight.core.dtypes import Array
from rushlight.core.errors import UnsupportedError
from rushlight.core.expr import Shape
from rushlight.ir.graph import Value
from rushlight.ir.leaves import Constant, State
from rushlight.ir.tracing import random_key
from rushlight.plan.schema import FAULTS, Buffer, ReadPieces, Role
from rushlight.plan.storage import Encoded, Storage

# A small tensor that took a large buffer would push the next large one into a new buffer.
_WORST_FIT = 8


class Memory:
    """Scratch is pooled as whole buffers, since one dispatch cannot bind a buffer to read and to write."""

    def __init__(self, binding_bytes: int) -> None:
        self.buffers: list[Buffer] = []
        self.weights: dict[str, ReadPieces] = {}
        self._binding_bytes = binding_bytes
        self._lasting: dict[Hashable, int] = {}
        self._idle: set[int] = set()

    def given(self, value: Value) -> int:
        """The buffer of an input, a constant or a state. Methods share the last two."""
        op, storage = value.op, storage_for(value)
        size = self._size(value.shape, storage)
        if isinstance(op, Constant):
            identity = op.key, op.dtype, size
            return self._keep(identity, Role.CONSTANT, size, Encoded(_readers(op, storage), storage))
        if isinstance(op, State):
            return self._keep(op, Role.STATE, size, op.initial and Encoded([op.initial], storage))
        return self._keep(value, Role.INPUT, size, None)

    @property
    def random_key(self) -> int | None:
        return self._lasting.get(random_key())

    def fault(self) -> int:
        return self._keep(Role.FAULT, Role.FAULT, Storage.I32.nbytes(len(FAULTS)), None)

    def acquire(self, shape: Shape, storage: Storage) -> int:
        size = self._size(shape, storage)

        def misfit(buffer: int) -> tuple[bool, int, int]:
            held = self.buffers[buffer].size
            return held < size, abs(held - size), buffer

        near = [b for b in self._idle if size / _WORST_FIT <= self.buffers[b].size <= size * _WORST_FIT]
        if not near:
            self.buffers.append(Buffer(Role.SCRATCH, size))
            return len(self.buffers) - 1
        best = min(near, key=misfit)
        self._idle.remove(best)
        self.buffers[best] = replace(self.buffers[best], size=max(size, self.buffers[best].size))
        return best

    def release(self, buffer: int) -> None:
        if self.buffers[buffer].role is Role.SCRATCH:
            self._idle.add(buffer)

    def release_all(self) -> None:
        """Calls do not overlap, so the next method may have all the scratch."""
        for buffer in range(len(self.buffers)):
            self.release(buffer)

    def _keep(self, identity: Hashable, role: Role, size: int, read: ReadPieces | None) -> int:
        if identity not in self._lasting:
            self._lasting[identity] = len(self.buffers)
            key = None if read is None else repr(identity)
            self.buffers.append(Buffer(role, size, key))
            if key and read:
                self.weights[key] = read
        return self._lasting[identity]

    def _size(self, shape: Shape, storage: Storage) -> int:
        size = storage.nbytes(max(0, expr.upper(expr.product(shape))))
        if size > self._binding_bytes:
            raise UnsupportedError(
                f"a tensor of shape {[expr.upper(s) for s in shape]} needs {size} bytes, over the binding "
                f"limit of {self._binding_bytes}; lower the inputs' bounds, or use a larger device"
            )
        return size


def _readers(constant: Constant, storage: Storage) -> list[Callable[[], Array]]:
    """Parts stay apart only if each is whole words, since `encode` would pad it."""
    is_aligned = all(math.prod(part.shape) * storage.bits % 32 == 0 for part in constant.parts)
    return [part.read for part in constant.parts] if constant.parts and is_aligned else [constant.read]
