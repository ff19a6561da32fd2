"""FlatBuffers, read with bounds checks."""

from __future__ import annotations

import struct
from typing import Any

from rushlight.core.errors import FormatError
from rushlight.core.time_limit import check_time

# Tables may share vectors, so a small file could otherwise ask for the same bytes without end.
_READS_PER_BYTE = 4
_ZEROS = memoryview(bytes(8))


def span(data: memoryview, start: int, size: int) -> memoryview:
    if start < 0 or size < 0 or start + size > len(data):
        raise FormatError("it is truncated or damaged: an offset points outside it")
    return data[start : start + size]


def unpack(data: memoryview, start: int, layout: str) -> tuple[Any, ...]:
    return struct.unpack("<" + layout, span(data, start, struct.calcsize("<" + layout)))


def pick(items: Any, position: int, what: str) -> Any:
    """`items[position]` for a position that came from a file."""
    if not 0 <= position < len(items):
        raise FormatError(f"it is damaged: it refers to {what} {position} of {len(items)}")
    return items[position]


class _Buffer:
    def __init__(self, data: memoryview) -> None:
        self.data = data
        self._allowance = _READS_PER_BYTE * len(data)

    def spend(self, count: int) -> None:
        check_time()
        self._allowance -= count
        if self._allowance < 0:
            raise FormatError("it is damaged: its tables refer to far more data than it holds")


class Table:
    """Fields are asked for by slot. An absent one reads as zero, empty or None."""

    def __init__(self, buffer: _Buffer, position: int) -> None:
        buffer.spend(8)
        self._buffer = buffer
        self._data = buffer.data
        self._position = position
        self._vtable = position - unpack(self._data, position, "i")[0]
        self._slots = (unpack(self._data, self._vtable, "H")[0] - 4) // 2

    @staticmethod
    def root(data: memoryview) -> Table:
        return Table(_Buffer(data), unpack(data, 0, "I")[0])

    def scalar(self, slot: int, code: str) -> Any:
        field = self._field(slot)
        return unpack(_ZEROS, 0, code)[0] if field is None else unpack(self._data, field, code)[0]

    def table(self, slot: int) -> Table | None:
        target = self._target(slot)
        return None if target is None else Table(self._buffer, target)

    def union(self, slot: int) -> tuple[int, Table]:
        """A union's tag, counted from 1, and its value."""
        value = self.table(slot + 1)
        if value is None:
            raise FormatError("it is damaged: a record has no content")
        return self.scalar(slot, "B"), value

    def bytes(self, slot: int) -> memoryview:
        start, count = self._vector(slot, 1)
        return self._data[start : start + count]

    def string(self, slot: int) -> str:
        """Control characters are escaped, since names end up in messages and so on terminals."""
        data = self.bytes(slot)
        self._buffer.spend(len(data))
        text = str(data, "utf-8", "backslashreplace")
        return text if text.isprintable() else ascii(text)[1:-1]

    def scalars(self, slot: int, code: str) -> tuple[Any, ...]:
        start, count = self._vector(slot, struct.calcsize(code))
        self._buffer.spend(count)
        return unpack(self._data, start, f"{count}{code}")

    def tables(self, slot: int) -> list[Table]:
        start, _ = self._vector(slot, 4)
        return [Table(self._buffer, start + 4 * i + jump) for i, jump in enumerate(self.scalars(slot, "I"))]

    def _field(self, slot: int) -> int | None:
        offset = unpack(self._data, self._vtable + 4 + 2 * slot, "H")[0] if slot < self._slots else 0
        return self._position + offset if offset else None

    def _target(self, slot: int) -> int | None:
        field = self._field(slot)
        return None if field is None else field + unpack(self._data, field, "I")[0]

    def _vector(self, slot: int, item_size: int) -> tuple[int, int]:
        target = self._target(slot)
        if target is None:
            return 0, 0
        [count] = unpack(self._data, target, "I")
        span(self._data, target + 4, count * item_size)
        return target + 4, count
