"""The graph inside an `XnnpackBackend` delegate."""

from __future__ import annotations

import math
import struct
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rushlight.core.dtypes import DType
from rushlight.core.errors import FormatError, UnsupportedError
from rushlight.formats.delegates import Blob
from rushlight.formats.flatbuffer import Table, pick
from rushlight.formats.records import Data, Tensor, dtype_of

# Each node type in the order of its tag, with its table's fields by slot. A field that is named several
# times gives a list, and "-" marks one that the shapes tell as well.
_UNARY = "input output flags"
_BINARY = "input input output flags"
_PADDING = "padding padding padding padding"
_POOL = f"{_PADDING} kernel kernel stride stride dilation dilation {_UNARY}"
_CONVOLUTION = f"{_PADDING} - - stride stride dilation dilation - - groups extra extra input {_BINARY}"
NODE_FIELDS = {
    "Add": _BINARY,
    "FullyConnected": f"input {_BINARY}",
    "Softmax": _UNARY,
    "Sigmoid": _UNARY,
    "StaticTranspose": f"- order {_UNARY}",
    "Clamp": _UNARY,
    "Conv2d": _CONVOLUTION,
    "Div": _BINARY,
    "StaticResizeBilinear2D": f"size size {_UNARY}",
    "StaticConstantPad": f"before after filler {_UNARY}",
    "AvgPooling2d": _POOL,
    "Minimum": _BINARY,
    "DepthwiseConv2d": _CONVOLUTION,
    "MaxPooling2d": _POOL,
    "Multiply": _BINARY,
    "Subtract": _BINARY,
    "Floor": _UNARY,
    "Convert": _UNARY,
    "GlobalAvgPooling2d": _UNARY,
    "StaticReshape": f"- shape {_UNARY}",
    "ArgMaxPooling2d": f"{_PADDING} kernel kernel input output output flags",
    "SquareRoot": _UNARY,
    "Ceiling": _UNARY,
    "Hardswish": _UNARY,
    "LeakyReLU": f"slope {_UNARY}",
    "Maximum": _BINARY,
    "Negate": _UNARY,
    "Square": _UNARY,
    "ELU": f"alpha {_UNARY}",
    "Abs": _UNARY,
    "PReLU": _BINARY,
    "Concatenate2": "axis input input - - output flags",
    "Concatenate3": "axis input input input - output flags",
    "Concatenate4": "axis input input input input output flags",
    "StaticSlice": f"- starts shape {_UNARY}",
    "ScaledDotProductAttention": f"input input input {_BINARY}",
    "BatchMatrixMultiply": _BINARY,
    "Concatenate5": "axis input input input input output flags input",
    "ConvTranspose2d": _CONVOLUTION,
    "ReciprocalSquareRoot": _UNARY,
    "Log": _UNARY,
    "Gelu": _UNARY,
    "Tanh": _UNARY,
    "Exp": _UNARY,
    "Sin": _UNARY,
    "Copy": _UNARY,
    "Cos": _UNARY,
    "ApproxGelu": _UNARY,
}
_KINDS = list(NODE_FIELDS)
_VECTOR_FIELDS = ("order", "before", "after", "shape", "starts")
_FLOAT_FIELDS = ("filler", "slope", "alpha")
# The one flag that a node type may have, and the option that it sets.
_FLAGS = {
    "FullyConnected": (0x1, "transposed"),
    "BatchMatrixMultiply": (0x1, "transposed"),
    "StaticResizeBilinear2D": (0x8, "align_corners"),
    "GlobalAvgPooling2d": (0x40, "keep"),
    "AvgPooling2d": (0x40, None),
    "MaxPooling2d": (0x40, None),
}

_PLAIN_TYPES = {1: DType.F32, 2: DType.F16, 12: DType.I32, 13: DType.F32, 14: DType.BF16}
_CODE_TYPES = {
    **dict.fromkeys((3, 6, 9, 11), DType.I8),
    **dict.fromkeys((5, 7), DType.I32),
    **dict.fromkeys((8, 10), DType.I4),
    4: DType.U8,
}
_PER_CHANNEL, _PER_TENSOR, _PER_TOKEN, _PER_GROUP = 1, 2, 3, 4
_INPUT, _OUTPUT = 1, 2
_ABSENT = (1 << 32) - 1


@dataclass(frozen=True)
class PerTensor:
    """`value = (code - zero) * scale`."""

    scale: float
    zero: int


@dataclass(frozen=True)
class PerChannel:
    """A constant whose codes have a row of `scales` for each place on `axis`, each for `group` codes."""

    scales: Tensor
    axis: int
    group: int


@dataclass(frozen=True)
class PerToken:
    """int8 codes, fitted on each call to the elements of each block of the last `axes` axes."""

    axes: int


@dataclass(frozen=True)
class Value:
    tensor: Tensor
    """A 0-d tensor has the shape `[1]`, and an image has its channels last."""
    quantization: PerTensor | PerChannel | PerToken | None


@dataclass(frozen=True)
class Node:
    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any]
    bounds: tuple[float, float]
    """What its result is clamped to."""

    @property
    def arguments(self) -> tuple[int, ...]:
        return self.inputs + self.outputs


@dataclass(frozen=True)
class Graph:
    """`inputs` and `outputs` give, for a value's position, its place among the arguments of a call."""

    values: list[Value]
    calls: list[Node]
    inputs: Mapping[int, int]
    outputs: Mapping[int, int]


def read_graph(name: str, data: memoryview, named: Mapping[str, memoryview]) -> Graph:
    blob = Blob(name, data, named, "XH00", "XN01")
    constants = [blob.constant(table) for table in blob.root.tables(8)]
    values: list[Value] = []
    ends: dict[int, dict[int, int]] = {_INPUT: {}, _OUTPUT: {}}
    for position, entry in enumerate(blob.root.tables(2)):
        tag, table = entry.union(0)
        plain = table.table(0) if tag == 2 else table
        if tag not in (1, 2) or plain is None or plain.scalar(6, "I") != position:
            raise FormatError("it is damaged: an XNNPACK value has no tensor, or is out of order")
        number = plain.scalar(3, "I")
        content = pick(constants, number, "constant") if number else None
        dtype = dtype_of(plain.scalar(0, "h"), _PLAIN_TYPES if tag == 1 else _CODE_TYPES)
        tensor = Tensor(dtype, plain.scalars(2, "I"), content)
        values.append(Value(tensor, None if tag == 1 else _quantization(*table.union(1), tensor, constants)))
        for flag, end in ends.items():
            if plain.scalar(5, "I") & flag:
                end[position] = plain.scalar(4, "I")
    return Graph(values, [_node(table) for table in blob.root.tables(1)], ends[_INPUT], ends[_OUTPUT])


def _quantization(
    tag: int, table: Table, codes: Tensor, constants: list[Data]
) -> PerTensor | PerChannel | PerToken:
    is_whole_bytes = codes.dtype is not DType.I4
    if tag == _PER_TENSOR and is_whole_bytes and 0 < table.scalar(0, "f") < math.inf:
        return PerTensor(table.scalar(0, "f"), table.scalar(1, "i"))
    if tag == _PER_TOKEN and codes.data is None and codes.dtype is DType.I8:
        return PerToken(table.scalar(0, "i"))
    if tag in (_PER_CHANNEL, _PER_GROUP) and codes.data is not None and 0 not in codes.shape:
        axis = table.scalar(1, "i")
        channels = pick(codes.shape, axis, "axis")
        width = math.prod(codes.shape) // channels
        group = table.scalar(2, "i") if tag == _PER_GROUP else width
        if group > 0 and width % group == 0 and (is_whole_bytes or (len(codes.shape), axis) == (2, 0)):
            return PerChannel(_scales(tag, table, (channels, width // group), constants), axis, group)
    raise FormatError(f"it is damaged: the scales of a {codes.dtype}{list(codes.shape)} tensor do not fit it")


def _scales(tag: int, table: Table, shape: tuple[int, int], constants: list[Data]) -> Tensor:
    """They are among the constants, where a group's are bfloat16, or else listed in the table."""
    if number := table.scalar(4 if tag == _PER_GROUP else 2, "I"):
        dtype = DType.BF16 if tag == _PER_GROUP else DType.F32
        return Tensor(dtype, shape, pick(constants, number, "constant"))
    listed = table.scalars(0, "f")
    content = struct.pack(f"<{len(listed)}f", *listed)
    return Tensor(DType.F32, shape, Data(f"scales {content.hex()}", memoryview(content)))


def _node(entry: Table) -> Node:
    tag, table = entry.union(0)
    if not 1 <= tag <= len(_KINDS):
        raise FormatError(f"it is damaged or too new: its XNNPACK delegate has a node of kind {tag}")
    kind = _KINDS[tag - 1]
    fields: defaultdict[str, list[Any]] = defaultdict(list)
    for slot, name in enumerate(NODE_FIELDS[kind].split()):
        if name in _VECTOR_FIELDS:
            fields[name].append(table.scalars(slot, "I"))
        elif name != "-":
            fields[name].append(table.scalar(slot, "f" if name in _FLOAT_FIELDS else "I"))
    inputs, outputs, [flags] = fields.pop("input"), fields.pop("output"), fields.pop("flags")
    if inputs[-1] == _ABSENT:  # A bias or a mask.
        inputs.pop()
    options = {name: found[0] if len(found) == 1 else found for name, found in fields.items()}
    bit, option = _FLAGS.get(kind, (0, None))
    if flags & ~bit:
        raise UnsupportedError(f"XNNPACK's {kind} has the flags {flags:#x}, which no known exporter writes")
    if option:
        options[option] = bool(flags)
    clamp = entry.table(3)
    bounds = (clamp.scalar(0, "f"), clamp.scalar(1, "f")) if clamp else (-math.inf, math.inf)
    return Node(kind, tuple(inputs), tuple(outputs), options, bounds)
