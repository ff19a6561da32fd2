"""SentencePiece's `tokenizer.model`, a Protocol Buffers message."""

from __future__ import annotations

import struct
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

from rushlight.core.errors import FormatError


class TokenType(IntEnum):
    """GGUF numbers them as SentencePiece does."""

    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5
    BYTE = 6


@dataclass(frozen=True)
class Piece:
    text: str
    score: float
    type: int


@dataclass(frozen=True)
class SentencePiece:
    pieces: list[Piece]
    is_unigram: bool
    """Otherwise it is BPE."""
    byte_fallback: bool
    special_tokens: dict[str, str]
    """Its `unk_token`, `bos_token` and `eos_token`, where it has them."""
    precompiled_charsmap: bytes
    add_dummy_prefix: bool
    remove_extra_whitespaces: bool


def read_sentencepiece(data: bytes) -> SentencePiece:
    """The numbers are those of the fields in `sentencepiece_model.proto`, and the defaults are its own."""
    try:
        fields = list(_fields(data))
        entries = [dict(_fields(value)) for number, value in fields if number == 1]
        pieces = [
            Piece(entry[1].decode(), struct.unpack("<f", entry.get(2, bytes(4)))[0], entry.get(3, 1))
            for entry in entries
        ]
        trainer, normalizer = dict(_fields(dict(fields)[2])), dict(_fields(dict(fields)[3]))
        ids = {
            "unk_token": trainer.get(40, 0),
            "bos_token": trainer.get(41, 1),
            "eos_token": trainer.get(42, 2),
        }
        return SentencePiece(
            pieces,
            is_unigram=trainer.get(3, 1) == 1,
            byte_fallback=bool(trainer.get(35)),
            special_tokens={role: pieces[i].text for role, i in ids.items() if i < len(pieces)},
            precompiled_charsmap=b"" + normalizer.get(2, b""),  # The sum refuses an integer.
            add_dummy_prefix=bool(normalizer.get(3, True)),
            remove_extra_whitespaces=bool(normalizer.get(4, True)),
        )
    except (LookupError, TypeError, ValueError, AttributeError, struct.error) as error:
        raise FormatError("it is damaged, or not a SentencePiece model") from error


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """Each field's number, and its unsigned integer or its bytes."""
    position = 0

    def varint() -> int:
        nonlocal position
        value = 0
        for shift in range(0, 70, 7):
            byte, position = data[position], position + 1
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise ValueError("an integer has over 64 bits")

    while position < len(data):
        number, wire_type = divmod(varint(), 8)
        if wire_type == 0:
            yield number, varint()
            continue
        size = varint() if wire_type == 2 else {1: 8, 5: 4}[wire_type]
        if (position := position + size) > len(data):
            raise ValueError("a field runs past the end")
        yield number, data[position - size : position]
