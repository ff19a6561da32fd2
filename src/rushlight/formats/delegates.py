"""What every delegate's blob has: a header, a FlatBuffer, and weights inside it or kept by name."""

from __future__ import annotations

from collections.abc import Mapping

from rushlight.core.errors import FormatError
from rushlight.formats.flatbuffer import Table, span, unpack
from rushlight.formats.ptd import look_up
from rushlight.formats.records import Data

_NAMED = (1 << 64) - 1


class Blob:
    """`magic` opens the header, and `version` is the FlatBuffer's identifier."""

    def __init__(
        self, name: str, data: memoryview, named: Mapping[str, memoryview], magic: str, version: str
    ) -> None:
        if bytes(data[4:8]) != magic.encode():
            raise FormatError(f"it is damaged or too old: a delegate has no {magic} header")
        start, size, inline_start, inline_size = unpack(data, 10, "IIIQ")
        flatbuffer = span(data, start, size)
        if bytes(flatbuffer[4:8]) != version.encode():
            raise FormatError(
                f"its delegate is not of the version {version}; export it with ExecuTorch 1.4 to 1.6"
            )
        self.root = Table.root(flatbuffer)
        self._name = name
        self._named = named
        self._inline = span(data, inline_start, inline_size) if inline_size else data[:0]

    def constant(self, table: Table) -> Data:
        """The bytes that a table of an offset, a size and a name stands for."""
        offset = table.scalar(0, "Q")
        if offset == _NAMED:
            return look_up(self._named, table.string(2))
        return Data(f"{self._name} at {offset}", span(self._inline, offset, table.scalar(1, "Q")))
