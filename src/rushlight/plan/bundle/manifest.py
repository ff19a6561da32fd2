"""`rushlight.json`, a bundle's table of contents.

Plans and chunks are named by their digests. So they can be checked and cached for ever, and no string from
a bundle is used as a path.
"""

from __future__ import annotations

import hashlib
import re
from collections.abc import Mapping
from dataclasses import dataclass

from rushlight.core.errors import FormatError
from rushlight.plan.profile import Profile
from rushlight.plan.records import from_json

MANIFEST = "rushlight.json"
FORMAT = "rushlight-bundle"
VERSION = 2
"""Rises with any change that an earlier reader would run wrongly. A bundle has the lowest it needs."""


@dataclass(frozen=True)
class Header:
    """What the manifest of every version holds."""

    format: str
    version: int


@dataclass(frozen=True)
class Blob:
    sha256: str
    size: int

    @staticmethod
    def of(data: bytes | bytearray) -> Blob:
        return Blob(hashlib.sha256(data).hexdigest(), len(data))


@dataclass(frozen=True)
class StoredPlan:
    profile: Profile
    file: Blob


@dataclass(frozen=True)
class Piece:
    """A run of bytes in one chunk."""

    chunk: int
    offset: int
    size: int


@dataclass(frozen=True)
class Manifest(Header):
    plans: tuple[StoredPlan, ...]
    """Best first: a device runs the first whose profile it meets."""
    chunks: tuple[Blob, ...]
    weights: Mapping[str, tuple[Piece, ...]]
    """For each buffer key, its bytes in order."""
    pages: Mapping[str, Blob]
    """The folder's other files, which tell a later `bundle` what it may replace."""


def plan_path(blob: Blob) -> str:
    return f"plans/{blob.sha256}.json"


def chunk_path(blob: Blob) -> str:
    return f"weights/{blob.sha256}.bin"


def parse_manifest(data: bytes) -> Manifest:
    header = from_json(Header, data)
    if header.format != FORMAT or header.version < 1:
        raise FormatError("it is not a bundle's manifest")
    if header.version > VERSION:
        raise FormatError(
            f"it has format version {header.version}, and this release reads up to {VERSION}; "
            "upgrade Rushlight"
        )
    manifest = from_json(Manifest, data)
    if not manifest.plans:
        raise FormatError("it lists no plan")
    for blob in (*manifest.chunks, *(plan.file for plan in manifest.plans)):
        if not re.fullmatch("[0-9a-f]{64}", blob.sha256):
            raise FormatError("it holds a digest that is not SHA-256")
    for pieces in manifest.weights.values():
        if not all(_is_inside(piece, manifest.chunks) for piece in pieces):
            raise FormatError("it places a weight outside its chunks")
    return manifest


def _is_inside(piece: Piece, chunks: tuple[Blob, ...]) -> bool:
    """WebGPU writes whole words."""
    if not 0 <= piece.chunk < len(chunks) or piece.offset % 4 or piece.size % 4:
        return False
    return 0 <= piece.offset < piece.offset + piece.size <= chunks[piece.chunk].size
