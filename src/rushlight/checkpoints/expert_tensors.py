"""The many ways in which checkpoints store a layer's experts, brought to one.

Families ask for `experts.<projection>.weight`, which is `[E, out_features, in_features]`, and its `.bias`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from rushlight.checkpoints.shards import Derived, Shards
from rushlight.checkpoints.tensors import Shape
from rushlight.core.dtypes import Array
from rushlight.core.errors import FormatError
from rushlight.quant import BLOCK, mxfp4, packing

_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d{1,4})\.(\w+)\.weight")
_PROJECTIONS = {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}

ReadExpert = Callable[[int, slice], Array]
"""Some rows of one expert's matrix."""


def present_experts(shards: Shards) -> None:
    apart: defaultdict[str, dict[int, str]] = defaultdict(dict)
    for name in shards.names:
        if match := _ONE_EXPERT.fullmatch(name):
            module, number, projection = match.groups()
            apart[f"{module}.{_PROJECTIONS.get(projection, projection)}.weight"][int(number)] = name
        elif name.endswith(".experts.gate_up_proj_bias"):
            _present_interleaved(shards, name.rpartition(".")[0])
    for name, found in apart.items():
        sources = [found.get(number, f"expert {number} of {name}") for number in range(len(found))]
        _stack(shards, name, sources)
    for name in shards.names:
        if name.endswith(".experts.gate_up_proj"):
            _present_fused(shards, name.rpartition(".")[0])


def _stack(shards: Shards, name: str, sources: Sequence[str]) -> None:
    """A tensor for each expert, as Mixtral and Qwen3 have."""
    shape = _shape(shards, sources[0], rank=2)
    for source in sources:
        shards.check(source, shape)
    read = partial(read_across_experts, lambda expert, rows: shards.read(sources[expert], rows), shape[0])
    shards.derive(name, Derived((len(sources), *shape), read), sources)


def _present_fused(shards: Shards, module: str) -> None:
    """Gate and up in one tensor, as Qwen3.5 and Gemma 4 have. Qwen3-VL's matrices are also transposed."""
    names = f"{module}.gate_up_proj", f"{module}.down_proj"
    both, down = (_shape(shards, name, rank=3) for name in names)
    for name in names:
        if both[2] == down[1]:
            shards.rename(name, f"{name}.weight")
        else:
            shape, read = _transposed(shards, name)
            weight = Derived(shape, partial(read_across_experts, read, shape[1]))
            shards.derive(f"{name}.weight", weight, [name])


def _present_interleaved(shards: Shards, module: str) -> None:
    """As gpt-oss has them: gate and up take turns at rows, and the matrices are transposed or in MXFP4."""
    for stored, projections in (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",))):
        name, count = f"{module}.{stored}", len(projections)
        is_packed = f"{name}_blocks" in shards
        (experts, rows, columns), read = (_mxfp4 if is_packed else _transposed)(shards, name)
        sources = [f"{name}_blocks", f"{name}_scales"] if is_packed else [name]
        shards.check(f"{name}_bias", (experts, rows))
        for first, projection in enumerate(projections):
            own = partial(_every_nth, read, first, count)
            shape, weight_format = (experts, rows // count, columns), mxfp4.FORMAT if is_packed else None
            weight = Derived(shape, partial(read_across_experts, own, shape[1]), weight_format)
            bias = Derived(shape[:2], partial(_read_bias, shards, f"{name}_bias", first, count))
            shards.derive(f"{module}.{projection}.weight", weight, sources)
            shards.derive(f"{module}.{projection}.bias", bias, [f"{name}_bias"])


def _transposed(shards: Shards, name: str) -> tuple[Shape, ReadExpert]:
    experts, columns, count = shape = _shape(shards, name, rank=3)
    shards.check(name, shape)

    def read(expert: int, rows: slice) -> Array:
        return np.asarray(shards.stored(name)[expert : expert + 1, :, rows][0].T, np.float32)

    return (experts, count, columns), read


def _mxfp4(shards: Shards, name: str) -> tuple[Shape, ReadExpert]:
    """Its rows are read as the format's records."""
    experts, count, blocks = shape = _shape(shards, f"{name}_scales", rank=3)
    codes, scales = (shards.stored(f"{name}_{role}") for role in ("blocks", "scales"))
    if tuple(codes.get_shape()) != (*shape, BLOCK // 2) or {codes.get_dtype(), scales.get_dtype()} != {"U8"}:
        raise FormatError(f"{name}_blocks and {name}_scales are not the bytes of one MXFP4 tensor")

    def read(expert: int, rows: slice) -> Array:
        records = np.empty((rows.stop - rows.start, blocks), mxfp4.FORMAT.record)
        records["e"] = scales[expert : expert + 1, rows][0]
        if (records["e"] == 255).any():
            raise FormatError(f"{name}_scales holds a NaN")
        values = packing.unpack(codes[expert : expert + 1, rows], 4, span=1)
        records["qs"] = packing.pack(values, 4).reshape(records["qs"].shape)
        return records

    return (experts, count, blocks * BLOCK), read


def _every_nth(read: ReadExpert, first: int, count: int, expert: int, rows: slice) -> Array:
    return read(expert, slice(rows.start * count, rows.stop * count))[first::count]


def _read_bias(shards: Shards, name: str, first: int, count: int, rows: slice) -> Array:
    return shards.read(name, rows)[:, first::count]


def read_across_experts(read: ReadExpert, rows_each: int, rows: slice) -> Array:
    """Rows of all the experts' matrices, end to end."""
    pieces = []
    for expert in range(rows.start // rows_each, -(-rows.stop // rows_each)):
        start = expert * rows_each
        pieces.append(read(expert, slice(max(rows.start - start, 0), min(rows.stop - start, rows_each))))
    return np.concatenate(pieces)


def _shape(shards: Shards, name: str, *, rank: int) -> Shape:
    if name not in shards:
        raise FormatError(f"it lacks {name}, which its other experts' tensors call for")
    if len(shape := shards.shape(name)) != rank or 0 in shape:
        raise FormatError(f"{name} has shape {list(shape)}, which does not suit experts")
    return shape
