"""Writes the graph of an XNNPACK delegate by hand: nodes that no exporter writes, and damaged ones."""

import struct

import numpy as np

from rushlight.formats.xn01 import NODE_FIELDS
from tests.support.pte_writer import Method, flatbuffer, pte

ABSENT = 2**32 - 1
_PLAIN = {"float32": 1, "float16": 2, "int32": 12}
_CODES = {"int8": 3, "uint8": 4, "int32": 5, "int4": 10}


def per_tensor(scale, zero=0):
    return 2, (np.float32(scale), np.int32(zero))


def per_channel(scales, axis=0):
    return 1, (np.array(scales, np.float32), np.int32(axis))


def per_token(axes=1):
    return 3, (np.int32(axes),)


def per_group(scales, group):
    return 4, (np.array(scales, np.float32).ravel(), np.int32(0), np.int32(group))


class XnnGraph:
    """A value is its position. `steps` is what one of the functions above returns."""

    def __init__(self):
        self._values, self._nodes, self._inputs, self._outputs = [], [], [], []
        self._constants, self._inline = [()], b""

    def tensor(self, shape, dtype="float32", steps=None, constant=0):
        self._values.append((tuple(shape), dtype, steps, constant))
        return len(self._values) - 1

    def input(self, shape, dtype="float32", steps=None):
        self._inputs.append(self.tensor(shape, dtype, steps))
        return self._inputs[-1]

    def constant(self, array, steps=None, *, int4_shape=None):
        self._constants.append((np.uint64(len(self._inline)), np.uint64(array.nbytes)))
        self._inline += array.tobytes()
        shape, dtype = (int4_shape, "int4") if int4_shape else (array.shape, array.dtype.name)
        return self.tensor(shape, dtype, steps, len(self._constants) - 1)

    def node(self, kind, *fields, bounds=None):
        """`fields` are all those of its table in ExecuTorch's schema, in order."""
        typed = [np.float32(x) if isinstance(x, float) else np.array(x, np.uint32)[()] for x in fields]
        clamp = bounds and tuple(map(np.float32, bounds))
        self._nodes.append((np.uint8(list(NODE_FIELDS).index(kind) + 1), tuple(typed), None, clamp))

    def returns(self, *values):
        self._outputs = list(values)
        return self

    def blob(self):
        values = [self._value(position) for position in range(len(self._values))]
        graph = flatbuffer(("0", self._nodes, values, *[None] * 5, self._constants), b"XN01")
        header = struct.pack("<4x4sHIIIQ2x", b"XH00", 30, 32, len(graph), 32 + len(graph), len(self._inline))
        return header + graph + self._inline

    def program(self, *, dynamic=False):
        method = Method()
        inputs = [method.input(*self._values[at][:2], dynamic=dynamic) for at in self._inputs]
        outputs = [method.tensor(*self._values[at][:2], dynamic=dynamic) for at in self._outputs]
        method.delegates.append(("XnnpackBackend", self.blob()))
        method.instruct(2, 0, [*inputs, *outputs])
        return pte(forward=method.returns(*outputs))

    def _value(self, position):
        shape, dtype, steps, constant = self._values[position]
        ends = [*self._inputs, *self._outputs]
        place = ends.index(position) if position in ends else ABSENT
        flags = (position in self._inputs) + 2 * (position in self._outputs)
        numbers = map(np.uint32, (constant, place, flags, position))
        tensor = (np.int16((_CODES if steps else _PLAIN)[dtype]), None, np.array(shape, np.uint32), *numbers)
        return (np.uint8(2), (tensor, np.uint8(steps[0]), steps[1])) if steps else (np.uint8(1), tensor)
