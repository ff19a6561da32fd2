"""A checkpoint's architecture, and its tensors in the format that the GPU will hold."""

from __future__ import annotations

import hashlib
import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np

from rushlight.checkpoints.cache import cached
from rushlight.checkpoints.cache_file import CacheFile
from rushlight.checkpoints.repository import HubRepository, Repository
from rushlight.checkpoints.shards import Shards
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import FormatError
from rushlight.core.progress import progress
from rushlight.core.workers import Workers
from rushlight.frontends.hf.config import EMBEDDING, HEAD, Config, read_config
from rushlight.frontends.hf.weights import Part, parts_of, weight_format
from rushlight.quant import grouped

# More threads than this only queue for the interpreter's lock.
_MOST_THREADS = 6


@dataclass(frozen=True)
class Checkpoint:
    config: Config
    dtype: DType
    """The format of its matrices."""
    read: Callable[[Part], Array]
    quantized: CacheFile | None = None
    """The file that `read` reads, if it is one of ours."""


def read_architecture(repository: Repository) -> Config:
    values = repository.json("config.json")
    if values is None:
        raise FormatError("it has no config.json; give a checkpoint as Transformers saves it")
    return read_config(values)


def open_checkpoint(repository: Repository, config: Config, weights: str | None) -> Checkpoint:
    """Quantises now, unless that is cached. Float formats are read on upload."""
    dtype, shards = weight_format(weights, config.tensors()), Shards(repository)
    if config.tied:
        shards.tie()
    shards.check(replace(config, tied=config.tied and HEAD not in shards).tensors())
    if dtype.is_float:
        return Checkpoint(_untied_if_head_differs(config, shards), dtype, partial(_floats, shards))

    is_folder = not isinstance(repository, HubRepository)
    name = str(Path(repository.name).resolve()) if is_folder else repository.name
    file = cached(name, dtype.value, _fingerprint(config, shards), partial(_quantized, config, shards, dtype))
    # The cache remembers the comparison of a tied head with the embedding, which is slow.
    config = replace(config, tied=all(f"{HEAD}.{role}" not in file for role in ("codes", "values")))

    def read(part: Part) -> Array:
        data = file.read(part.key)
        return data if part.dtype is DType.I4 else data.view(part.dtype.numpy)

    return Checkpoint(config, dtype, read, file)


def _untied_if_head_differs(config: Config, shards: Shards) -> Config:
    """As in Transformers, a head that was saved with values of its own outranks the setting."""
    return replace(config, tied=config.tied and (HEAD not in shards or shards.equal(HEAD, EMBEDDING)))


def _fingerprint(config: Config, shards: Shards) -> str:
    return hashlib.sha256(ascii((grouped.METHOD, config.tied, shards.stamps)).encode()).hexdigest()


def _floats(shards: Shards, part: Part) -> Array:
    values = np.empty(part.shape, part.dtype.numpy)
    for rows in shards.blocks(part.tensor):
        with np.errstate(over="ignore"):
            values[rows] = shards.read(part.tensor, rows)
        _require_finite(values[rows], part.tensor)
    return values


def _quantized(config: Config, shards: Shards, dtype: DType) -> Iterator[tuple[str, Array]]:
    shapes = _untied_if_head_differs(config, shards).tensors()

    def block(name: str, rows: slice) -> tuple[Array, Array]:
        return grouped.quantize(shards.read(name, rows), dtype)

    with (
        progress(f"Quantising to {dtype}", sum(map(math.prod, shapes.values()))) as advance,
        Workers(min(_MOST_THREADS, os.cpu_count() or 1), "quantize") as pool,
    ):
        for name, shape in shapes.items():
            first, *scales = parts_of(name, shape, dtype)
            if scales:
                blocks = zip(*pool.map(partial(block, name), shards.blocks(name)), strict=True)
                code_array, scale_array = map(np.concatenate, blocks)
                _require_finite(scale_array, name)
                yield from ((first.key, code_array), (scales[0].key, scale_array))
            else:
                yield first.key, _floats(shards, first)
            advance(math.prod(shape))


def _require_finite(array: Array, name: str) -> None:
    if not np.isfinite(array).all():
        remedy = ', or one too large for f16; try weights="f32"' if array.dtype == np.float16 else ""
        raise FormatError(f"{name} holds a NaN or an infinite value{remedy}")
