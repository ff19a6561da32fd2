"""GGUF, llama.cpp's format: a header of typed metadata and tensor descriptions, then the tensors' bytes."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rushlight.core.dtypes import Array
from rushlight.core.errors import Error, FormatError, UnsupportedError
from rushlight.formats.records import MOST_ELEMENTS

MAGIC = b"GGUF"

MOST_HEADER_BYTES = 64 << 20
MOST_KEYS = 1 << 14
MOST_ITEMS = 1 << 21
MOST_TENSORS = 1 << 16
MOST_AXES = 4
LONGEST_NAME = 256

# ggml's types by their codes: the name, and a block's size in elements and in bytes.
TYPES = {
    0: ("F32", 1, 4),
    1: ("F16", 1, 2),
    2: ("Q4_0", 32, 18),
    3: ("Q4_1", 32, 20),
    4: ("Q4_2", 16, 10),
    5: ("Q4_3", 16, 12),
    6: ("Q5_0", 32, 22),
    7: ("Q5_1", 32, 24),
    8: ("Q8_0", 32, 34),
    9: ("Q8_1", 32, 36),
    10: ("Q2_K", 256, 84),
    11: ("Q3_K", 256, 110),
    12: ("Q4_K", 256, 144),
    13: ("Q5_K", 256, 176),
    14: ("Q6_K", 256, 210),
    15: ("Q8_K", 256, 292),
    16: ("IQ2_XXS", 256, 66),
    17: ("IQ2_XS", 256, 74),
    18: ("IQ3_XXS", 256, 98),
    19: ("IQ1_S", 256, 50),
    20: ("IQ4_NL", 32, 18),
    21: ("IQ3_S", 256, 110),
    22: ("IQ2_S", 256, 82),
    23: ("IQ4_XS", 256, 136),
    24: ("I8", 1, 1),
    25: ("I16", 1, 2),
    26: ("I32", 1, 4),
    27: ("I64", 1, 8),
    28: ("F64", 1, 8),
    29: ("IQ1_M", 256, 56),
    30: ("BF16", 1, 2),
    31: ("Q4_0_4_4", 32, 18),
    32: ("Q4_0_4_8", 32, 18),
    33: ("Q4_0_8_8", 32, 18),
    34: ("TQ1_0", 256, 54),
    35: ("TQ2_0", 256, 66),
    36: ("IQ4_NL_4_4", 32, 18),
    37: ("IQ4_NL_4_8", 32, 18),
    38: ("IQ4_NL_8_8", 32, 18),
    39: ("MXFP4", 32, 17),
    40: ("NVFP4", 64, 36),
    41: ("Q1_0", 128, 18),
}

# The types of metadata by their codes. Numbers are spelt as `struct` spells them.
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_NOT_UTF8 = b"\xff"
_OLDER_MAGICS = (b"lmgg", b"fmgg", b"tjgg")


@dataclass(frozen=True, eq=False)
class GgufTensor:
    name: str
    shape: tuple[int, ...]
    """In NumPy's order, which is the reverse of the file's. Blocks run along the last axis."""
    type: str
    """ggml's name for it, such as "Q4_K"."""
    data: Array
    """Its blocks, as a flat, read-only uint8 view of the file."""


class Metadata(Mapping[str, Any]):
    """Numbers, strings and lists of them. A list is decoded each time it is asked for, and not before."""

    def __init__(self, values: dict[str, Any]) -> None:
        self._values = values

    def __getitem__(self, key: str) -> Any:
        value = self._values[key]
        return value() if callable(value) else value

    def __contains__(self, key: object) -> bool:
        return key in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


@dataclass(frozen=True)
class GgufFile:
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]


def read_gguf(data: memoryview) -> GgufFile:
    _check_magic(bytes(data[:4]))
    header = _Header(data)
    _, version = header.numbers("II")
    _check_version(version)
    tensor_count, key_count = header.numbers("QQ")
    _check_limit(tensor_count, MOST_TENSORS, "tensors")
    _check_limit(key_count, MOST_KEYS, "metadata keys")
    metadata = Metadata(header.named(key_count, header.value))
    descriptions = header.named(tensor_count, header.tensor)

    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1 or alignment & (alignment - 1):
        raise _damaged("general.alignment is not a power of two")
    start = header.position + -header.position % alignment
    _check_placement(descriptions, alignment, start, len(data))
    content = np.frombuffer(data, np.uint8)[start:]
    tensors = {
        name: GgufTensor(name, tensor.shape, tensor.type, content[tensor.start : tensor.end])
        for name, tensor in descriptions.items()
    }
    return GgufFile(metadata, tensors)


@dataclass(frozen=True)
class _Description:
    shape: tuple[int, ...]
    type: str
    start: int
    end: int


class _Header:
    """Reads forward, and never past the file's end or the header's limit."""

    def __init__(self, data: memoryview) -> None:
        self.position = 0
        self._data = data[:MOST_HEADER_BYTES]
        self._items = 0

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self._take(struct.calcsize(f"<{layout}")))

    def named(self, count: int, read: Callable[[str], Any]) -> dict[str, Any]:
        found = {}
        for _ in range(count):
            name = self._string()
            # Names reach messages, so they must be harmless to a terminal.
            if not 0 < len(name) <= LONGEST_NAME or not name.isprintable():
                raise _damaged(f"it has a key or a tensor named {name[:40]!r}")
            if name in found:
                raise _damaged(f"it holds {name} twice")
            found[name] = read(name)
        return found

    def value(self, key: str) -> Any:
        """A number, a string, or a function that decodes a list."""
        [code] = self.numbers("I")
        if code in _NUMBERS:
            return self.numbers(_NUMBERS[code])[0]
        if code == _STRING:
            return self._string()
        if code != _ARRAY:
            raise _damaged(f"{key} has the unknown type {code}")
        code, count = self.numbers("IQ")
        self._items += count
        _check_limit(self._items, MOST_ITEMS, "items in its metadata's arrays")
        if code == _STRING:
            return partial(_decode_strings, key, *self._strings(count))
        if code not in _NUMBERS:
            raise _damaged(f"{key} is an array of neither numbers nor strings")
        dtype = np.dtype(f"<{_NUMBERS[code]}")
        return np.frombuffer(self._take(count * dtype.itemsize), dtype).tolist

    def tensor(self, name: str) -> _Description:
        [axes] = self.numbers("I")
        _check_limit(axes, MOST_AXES, f"axes in the tensor {name}")
        *sizes, code, offset = self.numbers(f"{axes}QIQ")
        if code not in TYPES:
            raise UnsupportedError(
                f"the tensor {name} has the unknown type {code}, from a newer llama.cpp or a fork of it; "
                "choose another quantisation"
            )
        type_name, block_elements, block_bytes = TYPES[code]
        row = sizes[0] if sizes else 1
        if row % block_elements or math.prod(max(size, 1) for size in sizes) > MOST_ELEMENTS:
            raise _damaged(f"the {type_name} tensor {name} has the shape {sizes[::-1]}")
        size = math.prod(sizes) // block_elements * block_bytes
        return _Description(tuple(reversed(sizes)), type_name, offset, offset + size)

    def _string(self) -> str:
        return str(self._take(self.numbers("Q")[0]), "utf-8", "replace")

    def _strings(self, count: int) -> tuple[memoryview, Array]:
        """The bytes of an array of strings, and where in them each string ends."""
        rest, end, ends = self._data[self.position :], 0, []
        length_at = _LENGTH.unpack_from  # This loop runs half a million times for a large vocabulary.
        try:
            for _ in range(count):
                end += length_at(rest, end)[0] + _LENGTH.size
                ends.append(end)
        except (struct.error, OverflowError):
            raise self._overrun() from None
        return self._take(end), np.array(ends, np.uint32)

    def _take(self, size: int) -> memoryview:
        start, self.position = self.position, self.position + size
        if self.position > len(self._data):
            raise self._overrun()
        return self._data[start : self.position]

    def _overrun(self) -> Error:
        if len(self._data) == MOST_HEADER_BYTES:
            return _damaged(f"its header runs past the limit of {MOST_HEADER_BYTES >> 20} MiB")
        return FormatError("it is cut off or damaged: it ends inside its header; download it again")


def _decode_strings(key: str, span: memoryview, ends: Array) -> list[str]:
    """Each length is overwritten with a byte that UTF-8 never has, so that one call splits them all."""
    data, starts = np.array(span, np.uint8), np.append(0, ends)[:-1]
    for place in range(_LENGTH.size):
        data[starts + place] = _NOT_UTF8[0]
    try:
        return list(map(bytes.decode, data.tobytes().split(_NOT_UTF8 * _LENGTH.size, len(ends))[1:]))
    except UnicodeDecodeError as error:
        raise _damaged(f"{key} holds {error.object[:40]!r}, which is not UTF-8") from error


def _check_magic(magic: bytes) -> None:
    if magic in _OLDER_MAGICS:
        raise UnsupportedError("it is in GGML, the format that GGUF replaced; get a GGUF of the model")
    if magic != MAGIC:
        raise FormatError(f"it is not a GGUF file: it starts with {magic!r}; download it again")


def _check_version(version: int) -> None:
    if version in (1 << 24, 2 << 24, 3 << 24):
        raise UnsupportedError("it is a big-endian GGUF file; get a little-endian one, as nearly all are")
    if version not in (2, 3):
        raise UnsupportedError(f"it is GGUF version {version}, and only 2 and 3 are read; get another file")


def _check_limit(count: int, most: int, what: str) -> None:
    if count > most:
        raise _damaged(f"it claims {count:,} {what}, and the limit is {most:,}")


def _check_placement(tensors: Mapping[str, _Description], alignment: int, start: int, size: int) -> None:
    """Tensors that shared their bytes would let a small file claim any amount of memory."""
    previous, end = "", 0
    for name, tensor in sorted(tensors.items(), key=lambda item: (item[1].start, item[1].end)):
        if tensor.start % alignment:
            raise _damaged(f"the tensor {name} is not aligned to {alignment} bytes")
        if tensor.start < end:
            raise _damaged(f"the tensors {previous} and {name} overlap")
        previous, end = name, tensor.end
    if end and start + end > size:
        raise FormatError(
            f"it is cut off or damaged: its tensors need {start + end:,} bytes, and it has {size:,}; "
            "download it again"
        )


def _damaged(cause: str) -> Error:
    return FormatError(f"it is damaged: {cause}; download it again")
