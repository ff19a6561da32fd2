"""`.ptd` files, which hold a program's weights by name."""

from __future__ import annotations

from collections.abc import Mapping

from rushlight.core.errors import FormatError
from rushlight.formats.flatbuffer import Table, pick, span, unpack
from rushlight.formats.records import Data


def read_ptd(data: memoryview) -> dict[str, memoryview]:
    if bytes(data[4:12]) != b"FT01FH01":
        raise FormatError("it is not an ExecuTorch .ptd file")
    root = Table.root(data)
    return named_segments(root.tables(2), read_segments(data, unpack(data, 32, "Q")[0], root.tables(1)))


def read_segments(data: memoryview, base: int, tables: list[Table]) -> list[memoryview]:
    extents = [(table.scalar(0, "Q"), table.scalar(1, "Q")) for table in tables]
    return [span(data, base + offset, size) if size else data[:0] for offset, size in extents]


def named_segments(tables: list[Table], segments: list[memoryview]) -> dict[str, memoryview]:
    return {table.string(0): pick(segments, table.scalar(1, "I"), "segment") for table in tables}


def look_up(named: Mapping[str, memoryview], name: str) -> Data:
    if name not in named:
        raise FormatError(
            f"its weight {name[:60]!r} is kept outside it; pass the .ptd file that was exported with it, "
            "as data=[...] or --data"
        )
    return Data(f"named {name}", named[name])
