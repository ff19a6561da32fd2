"""The file in which quantised weights are kept.

Little-endian: the magic, a u64 version, the arrays' bytes, a JSON object, that object's length as a u64, and
the wrapping sum of all the u64 words before it. Zeros pad each piece to whole words. The object holds
`about`, and `arrays`: each array's offset and size in bytes, by name.
"""

from __future__ import annotations

import json
import mmap
import struct
from collections.abc import Iterable, Mapping
from typing import IO

import numpy as np

from rushlight.core.dtypes import Array
from rushlight.core.errors import FormatError
from rushlight.core.workers import Workers

VERSION = 1
_HEADER = b"RUSHQWTS" + struct.pack("<Q", VERSION)
_FOOTER = struct.Struct("<QQ")
_SUMMING_THREADS = 8


class CacheFile:
    """A mapped file. It stays whole if another process replaces or removes it, which Windows forbids."""

    def __init__(self, file: IO[bytes]) -> None:
        try:
            self._data = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            if self._data[: len(_HEADER)] != _HEADER:
                raise FormatError("it is of another version")
            length, self.checksum = _FOOTER.unpack(self._data[-_FOOTER.size :])
            end = len(self._data) - _FOOTER.size - -length % 8
            contents = json.loads(self._data[end - length : end] if length < end else b"")
            self.about: dict[str, str] = dict(contents["about"])
            self._arrays: dict[str, list[int]] = dict(contents["arrays"])
        except (ValueError, KeyError, TypeError) as error:
            raise FormatError("it is damaged") from error

    @property
    def size(self) -> int:
        return len(self._data)

    def is_intact(self) -> bool:
        """Every start waits for this check, so it is a sum, which is several times faster than a CRC."""
        if len(self._data) % 8:
            return False
        parts = np.array_split(np.frombuffer(self._data, "<u8")[:-1], _SUMMING_THREADS)
        with Workers(_SUMMING_THREADS, "checksum") as pool:
            return bool(sum(pool.map(_sum, parts)) % 2**64 == self.checksum)

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def read(self, name: str) -> Array:
        """An array's bytes."""
        return self.at(*self._arrays[name])

    def at(self, offset: int, size: int) -> Array:
        return np.frombuffer(self._data, np.uint8, size, offset)


def write_cache_file(file: IO[bytes], about: Mapping[str, str], arrays: Iterable[tuple[str, Array]]) -> None:
    checksum = 0

    def put(piece: bytes | Array) -> list[int]:
        nonlocal checksum
        data, offset = np.frombuffer(piece, np.uint8), file.tell()
        padded = np.pad(data, (0, -data.size % 8)) if data.size % 8 else data
        file.write(padded.data)
        checksum += _sum(padded)
        return [offset, data.size]

    put(_HEADER)
    places = {name: put(array) for name, array in arrays}
    _, length = put(json.dumps({"about": dict(about), "arrays": places}).encode())
    file.write(_FOOTER.pack(length, (checksum + length) % 2**64))
    file.flush()


def _sum(data: Array) -> int:
    return int(data.view("<u8").sum())
