"""The graph inside a `VulkanBackend` delegate."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from rushlight.core.dtypes import DType
from rushlight.core.errors import FormatError
from rushlight.formats.delegates import Blob
from rushlight.formats.flatbuffer import Table, pick
from rushlight.formats.records import Call, Data, References, SymInt, Tensor, dtype_of

_DTYPES = dict(
    enumerate([DType.BOOL, DType.U8, DType.I8, DType.I32, DType.F16, DType.F32, DType.F64, DType.I64])
)


@dataclass(frozen=True)
class Delegate:
    """Its tensors' shapes are upper bounds, with nothing to say which are dynamic."""

    name: str
    values: list[object]
    calls: list[Call]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    forced_fp16: bool = False
    """Whether the exporter was told to declare f32 tensors as f16."""


def read_delegate(name: str, data: memoryview, named: Mapping[str, memoryview]) -> Delegate:
    blob = Blob(name, data, named, "VH00", "VK00")
    root = blob.root
    constants = [blob.constant(table) for table in root.tables(5)]
    return Delegate(
        name,
        values=[_value(*table.union(0), constants) for table in root.tables(2)],
        calls=[Call(table.string(1), table.scalars(2, "i")) for table in root.tables(1)],
        inputs=root.scalars(3, "I"),
        outputs=root.scalars(4, "I"),
    )


def _value(tag: int, table: Table, constants: list[Data]) -> object:
    match tag:
        case 1:
            return None
        case 2 | 3 | 4:
            return table.scalar(0, "qd?"[tag - 2])
        case 5:
            constant = table.scalar(2, "i")
            data = pick(constants, constant, "constant") if constant >= 0 else None
            return Tensor(dtype_of(table.scalar(0, "b"), _DTYPES), table.scalars(1, "I"), data)
        case 6 | 7 | 8:
            return list(table.scalars(0, "qd?"[tag - 6]))
        case 9:
            return References(table.scalars(0, "i"))
        case 10:
            return table.string(0)
        case 11:
            return SymInt()
    raise FormatError(f"it is damaged or too new: a delegate has a value of kind {tag}")
