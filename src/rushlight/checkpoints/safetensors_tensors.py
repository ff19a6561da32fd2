"""A safetensors checkpoint's tensors: floats that are read on upload, or quantised once and cached."""

from __future__ import annotations

import hashlib
import math
import re
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path

import numpy as np

from rushlight.checkpoints.cache import cached
from rushlight.checkpoints.cache_file import CacheFile
from rushlight.checkpoints.expert_tensors import present_experts
from rushlight.checkpoints.fp8 import present_fp8
from rushlight.checkpoints.repository import HubRepository, Repository
from rushlight.checkpoints.shards import Shards, find_shards
from rushlight.checkpoints.tensors import (
    EMBEDDING,
    HEAD,
    THREADS,
    Form,
    Shape,
    Tensors,
    chosen_form,
    fitting_form,
    parts_of,
    row_ranges,
    text_name,
)
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import FormatError
from rushlight.core.parts import Part
from rushlight.core.progress import progress
from rushlight.core.workers import Workers
from rushlight.quant import WeightFormat, grouped

# Small enough to stay in cache, and large enough that threads seldom queue for the interpreter.
_ELEMENTS_AT_ONCE = 1 << 18


class SafetensorsTensors(Tensors):
    """`tied` says that the head is the embedding, and `ignored` matches the tensors that no model reads."""

    def __init__(self, repository: Repository, weights: str | None, *, tied: bool, ignored: str) -> None:
        self._shards = shards = Shards(find_shards(repository))
        for name in shards.names:
            shards.rename(name, text_name(name))
        present_fp8(shards, repository.settings("config.json"))
        present_experts(shards)
        if tied and EMBEDDING not in shards and HEAD in shards:  # Tools that drop a second name keep either.
            shards.rename(HEAD, EMBEDDING)
        self._tied = tied
        self._names = [name for name in shards.names if not re.fullmatch(ignored, name)]
        sizes = (math.prod(shards.shape(name)) for name in self._names if not tied or name != HEAD)
        self._form = chosen_form(weights, sum(sizes))
        is_folder = not isinstance(repository, HubRepository)
        self._identity = str(Path(repository.name).resolve()) if is_folder else repository.name
        self._quantized: CacheFile | None = None

    def quantize(self, survey: Callable[[], Mapping[str, Form]], *decided_by: str) -> None:
        """Unless it is cached or not wanted. `survey` gives the tensors that the model reads.

        `decided_by` is whatever decides those and their values, besides the files.
        """
        if isinstance(self._form, WeightFormat):
            sources = grouped.METHOD, self._tied, self._shards.stamps, *decided_by
            fingerprint = hashlib.sha256(ascii(sources).encode())
            make = partial(self._quantized_arrays, survey)
            self._quantized = cached(self._identity, self._form.name, fingerprint.hexdigest(), make)

    def __contains__(self, name: str) -> bool:
        return name in self._shards and (name != HEAD or self._has_own_head)

    def form(self, name: str, shape: Shape, *, is_matrix: bool) -> Form:
        self._shards.check(name, shape)
        return self._shards.format(name) or fitting_form(self._form, shape, is_matrix=is_matrix)

    def unused(self, used: Collection[str]) -> list[str]:
        return [name for name in self._names if name not in used and name != HEAD]

    def cache_entry(self) -> CacheFile | None:
        return self._quantized

    def read(self, part: Part) -> Array:
        if weight_format := self._shards.format(part.tensor):
            return self._repacked(weight_format, part)
        if self._quantized is None:
            return self._floats(part)
        width = part.columns * part.dtype.bits // 8
        data = self._quantized.read(part.key)[part.start * width : part.stop * width]
        return data if part.dtype is DType.I4 else data.view(part.dtype.numpy)

    @cached_property
    def _has_own_head(self) -> bool:
        """As in Transformers, a head that was saved with values of its own outranks the setting."""
        shards = self._shards
        if self._quantized is not None:  # It remembers this comparison, which is slow.
            return any(f"{HEAD}.{role}" in self._quantized for role in ("codes", "values"))
        if not self._tied or shards.shape(HEAD) != shards.shape(EMBEDDING):
            return True
        ranges = _ranges(*parts_of(HEAD, shards.shape(HEAD), DType.F32))
        return not all(
            np.array_equal(shards.read(HEAD, rows), shards.read(EMBEDDING, rows)) for rows in ranges
        )

    def _floats(self, part: Part) -> Array:
        values = np.empty(part.shape, part.dtype.numpy)
        for rows in _ranges(part):
            filled = values[rows.start - part.start : rows.stop - part.start]
            with np.errstate(over="ignore"):
                filled[:] = self._shards.read(part.tensor, rows)
            _require_finite(filled, part.tensor)
        return values

    def _repacked(self, weight_format: WeightFormat, part: Part) -> Array:
        def repack(rows: slice) -> Array:
            return weight_format.repack(part.role, self._shards.read(part.tensor, rows))

        ranges = row_ranges(part, _ELEMENTS_AT_ONCE // self._shards.shape(part.tensor)[-1])
        with Workers(THREADS, "repack") as pool:
            return np.concatenate(list(pool.map(repack, ranges)))

    def _quantized_arrays(self, survey: Callable[[], Mapping[str, Form]]) -> Iterator[tuple[str, Array]]:
        def fill(part: Part, codes: Array, scales: Array, rows: slice) -> None:
            own_codes, own_scales = grouped.quantize(self._shards.read(part.tensor, rows), part.dtype)
            codes[rows] = own_codes.view(np.uint8).reshape(-1, codes.shape[1])
            scales[rows] = own_scales.reshape(-1, scales.shape[1])

        forms = {name: form for name, form in survey().items() if not self._shards.format(name)}
        sizes = {name: math.prod(self._shards.shape(name)) for name in forms}
        with (
            progress(f"Quantising to {self._form}", sum(sizes.values())) as advance,
            Workers(THREADS, "quantize") as pool,
        ):
            for name, form in forms.items():
                first, *scales = parts_of(name, self._shards.shape(name), form)
                if scales:
                    # Filled in place, since one table of embeddings may take gigabytes.
                    code_array = np.empty((first.stop, first.columns * first.dtype.bits // 8), np.uint8)
                    scale_array = np.empty(scales[0].shape, scales[0].dtype.numpy)
                    list(pool.map(partial(fill, first, code_array, scale_array), _ranges(first)))
                    _require_finite(scale_array, name)
                    yield from ((first.key, code_array), (scales[0].key, scale_array))
                else:
                    yield first.key, self._floats(first)
                advance(sizes[name])


def _ranges(part: Part) -> list[slice]:
    return row_ranges(part, _ELEMENTS_AT_ONCE // part.columns)


def _require_finite(array: Array, name: str) -> None:
    if not np.isfinite(array).all():
        remedy = ', or one too large for f16; try weights="f32"' if array.dtype == np.float16 else ""
        raise FormatError(f"{name} holds a NaN or an infinite value{remedy}")
