"""A GGUF model's tensors under their names in a Transformers checkpoint, repacked as they are uploaded."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rushlight.checkpoints.cache import cached
from rushlight.checkpoints.cache_file import CacheFile
from rushlight.checkpoints.gguf_files import Gguf
from rushlight.checkpoints.tensors import THREADS, Form, Shape, Tensors, parts_of, row_ranges
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import FormatError, UnsupportedError
from rushlight.core.parts import Part
from rushlight.core.workers import Workers
from rushlight.formats.gguf import GgufTensor
from rushlight.quant import GGUF_FORMATS, WeightFormat

ROPE_DIVISORS = "rope_freqs.weight"
LONGROPE_DIVISORS = {"long_factor": "rope_factors_long.weight", "short_factor": "rope_factors_short.weight"}

_FORMS: dict[str, Form] = {"F32": DType.F32, "F16": DType.F16, "BF16": DType.BF16, **GGUF_FORMATS}
_BYTES_AT_ONCE = 4 << 20  # With less, the threads mostly wait for the interpreter's lock.


@dataclass(frozen=True)
class Stored:
    """A tensor that the converter did more to than rename."""

    name: str
    order: Callable[[int], Array] | None = None
    """Given the count of rows: for each of the checkpoint's, which of the file's it is."""
    restore: Callable[[Array], Array] | None = None
    """The checkpoint's values from the file's, for a small tensor."""


GgufNames = Mapping[str, str | Stored]
"""From the checkpoint's modules to the file's, without `.weight` or `.bias`. `{}` is a layer's number."""


def interleaved(name: str, heads: int) -> Stored:
    """Queries or keys whose rows are ordered for a rope that pairs neighbours."""
    return Stored(name, lambda rows: np.arange(rows).reshape(heads, -1, 2).swapaxes(1, 2).reshape(-1))


def plus_one(name: str) -> Stored:
    """The gain of a norm that multiplies by 1 plus its weight. The file holds the sum."""
    return Stored(name, restore=lambda gain: gain - 1)


class GgufTensors(Tensors):
    """`ignored` matches the file's names of the tensors that no model reads."""

    def __init__(self, gguf: Gguf, names: GgufNames, ignored: str) -> None:
        self._gguf = gguf
        self._stored = partial(stored_as, names)
        self._ignored = ignored
        if others := sorted({tensor.type for tensor in gguf.tensors.values()} - _FORMS.keys()):
            raise UnsupportedError(
                f"it holds tensors of type {', '.join(others)}; "
                f"use a quantisation made of {', '.join(_FORMS)}"
            )

    def __contains__(self, name: str) -> bool:
        return self._stored(name).name in self._gguf.tensors

    def form(self, name: str, shape: Shape, *, is_matrix: bool) -> Form:
        stored = self._stored(name)
        if (tensor := self._gguf.tensors.get(stored.name)) is None:
            raise FormatError(f"it lacks {stored.name}, which its metadata calls for")
        if [size for size in tensor.shape if size != 1] != [size for size in shape if size != 1]:
            raise FormatError(
                f"{tensor.name} has shape {list(tensor.shape)}, but its metadata implies {list(shape)}"
            )
        is_as_stored = is_matrix and tensor.shape[-1:] == shape[-1:] and not stored.restore
        return _FORMS[tensor.type] if is_as_stored else DType.F32

    def unused(self, used: Collection[str]) -> list[str]:
        read = {ROPE_DIVISORS, *LONGROPE_DIVISORS.values(), *(self._stored(name).name for name in used)}
        return [
            name for name in self._gguf.tensors if name not in read and not re.fullmatch(self._ignored, name)
        ]

    def cache_entry(self) -> CacheFile:
        """It is empty, since repacking is about as quick as reading a copy would be."""
        return cached(self._gguf.identity, "gguf", ascii(self._gguf.stamps), list)

    def read(self, part: Part) -> Array:
        stored = self._stored(part.tensor)
        tensor = self._gguf.tensors[stored.name]
        form = _FORMS[tensor.type]
        if part.role == "values":
            values = tensor.data.view(part.dtype.numpy) if form is part.dtype else floats(tensor)
            if stored.restore:
                values = stored.restore(values)
            if stored.order:
                values = values.reshape(tensor.shape[0], -1)[stored.order(tensor.shape[0])]
            return values.reshape(-1, part.columns)[part.start : part.stop]
        assert isinstance(form, WeightFormat)
        return _repacked(tensor, stored, part)


def stored_as(names: GgufNames, name: str) -> Stored:
    """A name that the family does not list is looked up as it is."""
    numbers, pattern = re.findall(r"\.(\d+)\.", name), re.sub(r"\.\d+\.", ".{}.", name)
    module, dot, parameter = pattern.rpartition(".")
    found, suffix = (names[pattern], "") if pattern in names else (names.get(module, module), dot + parameter)
    stored = Stored(found) if isinstance(found, str) else found
    return replace(stored, name=stored.name.format(*numbers) + suffix)


def floats(tensor: GgufTensor) -> Array:
    """A small tensor, decoded on the host."""
    if (form := _FORMS.get(tensor.type)) is None:
        raise UnsupportedError(f"{tensor.name} is of type {tensor.type}, which is not implemented")
    if isinstance(form, DType):
        return tensor.data.view(form.numpy).astype(np.float32)
    parts = parts_of(tensor.name, tensor.shape, form)
    return form.dequantize(*(_repacked(tensor, Stored(tensor.name), part) for part in parts))


def _repacked(tensor: GgufTensor, stored: Stored, part: Part) -> Array:
    weight_format = GGUF_FORMATS[tensor.type]
    data = tensor.data.reshape(math.prod(tensor.shape[:-1]), -1)
    order = stored.order(len(data)) if stored.order else None
    plane = np.empty(part.shape, part.dtype.numpy)

    def fill(rows: slice) -> None:
        assert weight_format.record is not None
        records = data[rows if order is None else order[rows]].reshape(-1).view(weight_format.record)
        items = weight_format.repack(part.role, records)
        target = plane[rows.start - part.start : rows.stop - part.start].reshape(items.shape)
        if items.ndim > 1:  # NumPy copies a record's field four times as fast when it is one item.
            target, items = (array.view(f"V{items.shape[-1] * items.itemsize}") for array in (target, items))
        target[...] = items

    ranges = row_ranges(part, _BYTES_AT_ONCE // data.shape[1])
    with Workers(THREADS, "repack") as pool:
        list((pool.map if len(ranges) > 1 else map)(fill, ranges))
    return plane
