"""Plans kept in the cache folder, so that a start neither imports the compiler nor runs it.

A plan is used only by the very code that made it, for the same weights, architecture, settings and profile.
Its file has the form of the weights'. The array `decoder` is a `_Kept` as JSON, and the others hold the
buffers that are not parts of the checkpoint, such as rotary tables.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np

from rushlight.checkpoints.cache import keep_companion, open_companion
from rushlight.checkpoints.cache_file import CacheFile
from rushlight.checkpoints.tensors import Tensors
from rushlight.core.batch import CacheLayout
from rushlight.core.code import code_digest
from rushlight.core.dtypes import Array
from rushlight.core.parts import Part, PartReader
from rushlight.llm.runner import Decoder
from rushlight.plan.records import from_json, to_json
from rushlight.plan.schema import Plan, ReadPieces
from rushlight.plan.storage import Encoded, Storage, joined

# What a plan holds beyond the weights is mostly its rotary tables, which grow with the context.
_MOST_BYTES = 128 << 20


@dataclass(frozen=True)
class _Parts:
    storage: Storage
    parts: tuple[Part, ...]


@dataclass(frozen=True)
class _Kept:
    plan: Plan
    layout: CacheLayout
    inputs: tuple[str, ...]
    weights: Mapping[str, _Parts | None]
    """By buffer key. None means the array of that name."""


def kept_decoder(tensors: Tensors, settings: str, architecture: str, make: Callable[[], Decoder]) -> Decoder:
    """What `make` gives. Each choice of `settings` has a file, which another `architecture` replaces."""
    if (entry := tensors.cache_entry()) is None or (code := code_digest()) is None:
        return make()
    fingerprint = f"{code} {architecture}"
    if file := open_companion(entry, settings, fingerprint):
        return _read(file, tensors)
    decoder = make()
    parts = {key: _parts(read) for key, read in decoder.weights.items()}
    kept = _Kept(decoder.plan, decoder.layout, decoder.inputs, parts)
    own_bytes = sum(buffer.size for buffer in kept.plan.buffers if buffer.key and not parts[buffer.key])
    # The compiler was imported after the first digest, and its files may have changed in between.
    if own_bytes <= _MOST_BYTES and code_digest() == code:
        keep_companion(entry, settings, fingerprint, _arrays(kept, decoder))
    return decoder


def _parts(read: ReadPieces) -> _Parts | None:
    if not isinstance(read, Encoded):
        return None
    parts = tuple(reader.part for reader in read.readers if isinstance(reader, PartReader))
    return _Parts(read.storage, parts) if len(parts) == len(read.readers) else None


def _arrays(kept: _Kept, decoder: Decoder) -> Iterator[tuple[str, Array]]:
    yield from ((key, joined(decoder.weights[key]())) for key, parts in kept.weights.items() if parts is None)
    yield "decoder", np.frombuffer(to_json(kept), np.uint8)


def _read(file: CacheFile, tensors: Tensors) -> Decoder:
    def reader(key: str, found: _Parts | None) -> ReadPieces:
        if found is None:
            return Encoded([partial(file.read, key)], Storage.U8)
        return Encoded([PartReader(tensors.read, part) for part in found.parts], found.storage)

    kept = from_json(_Kept, file.read("decoder").tobytes())
    weights = {key: reader(key, found) for key, found in kept.weights.items()}
    return Decoder(kept.plan, weights, kept.layout, kept.inputs)
