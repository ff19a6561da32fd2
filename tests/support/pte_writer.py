"""Writes small `.pte` and `.ptd` files without ExecuTorch, odd and hostile ones included."""

import struct
from dataclasses import dataclass

import flatbuffers
import numpy as np

_OUTER_DTYPES = [
    "uint8",
    "int8",
    "int16",
    "int32",
    "int64",
    "float16",
    "float32",
    "float64",
    "",
    "",
    "",
    "bool",
]
_DELEGATE_DTYPES = ["bool", "uint8", "int8", "int32", "float16", "float32", "float64", "int64"]
_SEGMENT_ALIGNMENT = 16


@dataclass(frozen=True)
class Ref:
    """A value that is already in a graph."""

    position: int


class _Graph:
    """What a method and a delegate share. A table is a tuple of fields by slot; see `flatbuffer`."""

    def __init__(self):
        self.values, self.calls, self.inputs, self.outputs = [], [], [], []

    def input(self, shape, dtype="float32", **traits):
        value = self.tensor(shape, dtype, **traits)
        self.inputs.append(value.position)
        return value

    def returns(self, *values):
        self.outputs = self._positions(values)
        return self

    def _add(self, tag, *fields):
        self.values.append((np.uint8(tag), fields))
        return Ref(len(self.values) - 1)

    def _positions(self, arguments):
        return [(x if isinstance(x, Ref) else self._literal(x)).position for x in arguments]


class Delegate(_Graph):
    """The graph inside a Vulkan delegate."""

    def __init__(self):
        super().__init__()
        self._constants, self._inline = [], b""

    def tensor(self, shape, dtype="float32", constant=-1):
        return self._add(
            5, np.int8(_DELEGATE_DTYPES.index(dtype)), np.array(shape, np.uint32), np.int32(constant)
        )

    def constant(self, array, name=None):
        """A weight, kept inside unless it has a name to be looked up by."""
        offset = 2**64 - 1 if name else len(self._inline)
        self._constants.append((np.uint64(offset), np.uint64(array.nbytes), name))
        self._inline += b"" if name else array.tobytes()
        return self.tensor(array.shape, array.dtype.name, len(self._constants) - 1)

    def call(self, op, *arguments, shape, dtype="float32"):
        result = self.tensor(shape, dtype)
        self.calls.append((None, op, np.array(self._positions([*arguments, result]), np.int32)))
        return result

    def blob(self):
        ends = [np.array(positions, np.uint32) for positions in (self.inputs, self.outputs)]
        graph = flatbuffer(("0", self.calls, self.values, *ends, self._constants), b"VK00")
        header = struct.pack("<4x4sHIIIQ2x", b"VH00", 30, 32, len(graph), 32 + len(graph), len(self._inline))
        return header + graph + self._inline

    def _literal(self, value):
        match value:
            case None:
                return self._add(1)
            case bool():
                return self._add(4, np.uint8(value))
            case int():
                return self._add(2, np.int64(value))
            case float():
                return self._add(3, np.float64(value))
            case str():
                return self._add(10, value)
            case [Ref(), *_]:
                return self._add(9, np.array(self._positions(value), np.int32))
            case [float(), *_]:
                return self._add(7, np.array(value, np.float64))
        return self._add(6, np.array(value, np.int64))


class Method(_Graph):
    """A method of the outer program."""

    def __init__(self):
        super().__init__()
        self._operators, self.delegates = {}, []

    def tensor(self, shape, dtype="float32", *, dynamic=False, external=None, state=None, offset=0):
        """`external` names a weight in a `.ptd`, and `state` a mutable buffer of zeros at `offset`."""
        extra = (None, external or state, np.int8(bool(external))) if external or state else None
        sizes, order = np.array(shape, np.int32), np.arange(len(shape), dtype=np.uint8)
        allocation = (None, np.uint32(offset)) if state else None
        fields = np.int8(_OUTER_DTYPES.index(dtype)), None, sizes, order, None, None, allocation, None
        return self._add(5, *fields, np.int8(dynamic), extra)

    def call(self, op, *arguments, shape, dtype="float32"):
        """Call an out-variant, named as in "aten::add.out"."""
        result = self.tensor(shape, dtype)
        self.call_raw(op, *arguments, result, result)
        return result

    def call_raw(self, op, *arguments):
        self.instruct(1, self._operators.setdefault(op, len(self._operators)), arguments)

    def delegate(self, blob, *arguments, shape, dtype="float32", backend="VulkanBackend"):
        result = self.tensor(shape, dtype)
        self.delegates.append((backend, blob))
        self.instruct(2, len(self.delegates) - 1, [*arguments, result])
        return result

    def instruct(self, kind, index, arguments):
        self.calls.append((np.uint8(kind), (np.int32(index), np.array(self._positions(arguments), np.int32))))

    def table(self, name, first_blob):
        ends = [np.array(positions, np.int32) for positions in (self.inputs, self.outputs)]
        operators = [op.partition(".")[::2] for op in self._operators]
        delegates = [(id_, (None, np.uint32(first_blob + i))) for i, (id_, _) in enumerate(self.delegates)]
        return name, None, self.values, *ends, [(None, None, self.calls)], operators, delegates

    def _literal(self, value):
        match value:
            case None:
                return self._add(1)
            case bool():
                return self._add(3, np.uint8(value))
            case int():
                return self._add(2, np.int64(value))
            case float():
                return self._add(4, np.float64(value))
            case str():
                return self._add(6, value)
            case [Ref(), *_]:
                return self._add(10, np.array(self._positions(value), np.int32))
        return self._add(7, np.array(self._positions(value), np.int64))


def pte(**methods: Method) -> bytes:
    tables, blobs = [], []
    for name, method in methods.items():
        tables.append(method.table(name, len(blobs)))
        blobs += [(np.frombuffer(blob, np.uint8),) for _, blob in method.delegates]
    return flatbuffer((None, tables, None, blobs), b"ET12")


def ptd(**arrays: np.ndarray) -> bytes:
    segments, data = [], b""
    for array in arrays.values():
        segments.append((np.uint64(len(data)), np.uint64(array.nbytes)))
        data += array.tobytes() + bytes(-array.nbytes % _SEGMENT_ALIGNMENT)
    body = flatbuffer((None, segments, [(name, np.uint32(i)) for i, name in enumerate(arrays)]), b"FT01")
    body += bytes(-len(body) % _SEGMENT_ALIGNMENT)
    root = int.from_bytes(body[:4], "little") + 40
    header = struct.pack(
        "<I4s4sIQQQQ", root, b"FT01", b"FH01", 40, 48, len(body) - 8, len(body) + 40, len(data)
    )
    return header + body[8:] + data


def flatbuffer(root: tuple, identifier: bytes) -> bytes:
    """A field is None, a NumPy scalar or vector, a string, a table, or a list of tables.

    A table that occurs twice is written once.
    """
    builder, written = flatbuffers.Builder(), {}

    def offset(item):
        if isinstance(item, str):
            return builder.CreateString(item)
        if isinstance(item, np.ndarray):
            return builder.CreateNumpyVector(item)
        if isinstance(item, list):
            tables = [offset(table) for table in item]
            builder.StartVector(4, len(tables), 4)
            for table in reversed(tables):
                builder.PrependUOffsetTRelative(table)
            return builder.EndVector()
        if id(item) not in written:
            fields = [x if x is None or isinstance(x, np.generic) else offset(x) for x in item]
            builder.StartObject(len(fields))
            for slot, field in enumerate(fields):
                if isinstance(field, np.generic):
                    getattr(builder, f"Prepend{field.dtype.name.title()}Slot")(slot, field.item(), None)
                elif field is not None:
                    builder.PrependUOffsetTRelativeSlot(slot, field, 0)
            written[id(item)] = builder.EndObject()
        return written[id(item)]

    builder.Finish(offset(root), identifier)
    return bytes(builder.Output())
