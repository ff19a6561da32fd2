"""The formats in which a checkpoint's tensors lie on the GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rushlight.core.dtypes import DType
from rushlight.core.errors import InputError

GROUP = 32
"""How many neighbours in a row share one f16 scale."""

FORMATS = {"int4": DType.I4, "int8": DType.I8, "f16": DType.F16, "f32": DType.F32}

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Part:
    """One array of a tensor: its `values`, or its `codes` or `scales`."""

    tensor: str
    role: str
    shape: tuple[int, ...]
    dtype: DType

    @property
    def key(self) -> str:
        return f"{self.tensor}.{self.role}"


def weight_format(choice: str | None, shapes: Shapes) -> DType:
    """What `weights=` names. Small models lose the most to 4 bits, and have the least need of them."""
    if choice is None:
        return DType.I8 if sum(map(math.prod, shapes.values())) < 10**9 else DType.I4
    if not isinstance(choice, str) or choice not in FORMATS:
        raise InputError(f"weights must be one of {', '.join(FORMATS)}, not {choice!r}")
    return FORMATS[choice]


def parts_of(name: str, shape: tuple[int, ...], dtype: DType) -> list[Part]:
    """Gains and biases stay f32, and a matrix whose rows are not whole groups is kept in f16."""
    if len(shape) == 1:
        return [Part(name, "values", shape, DType.F32)]
    if dtype.is_float or shape[1] % GROUP:
        return [Part(name, "values", shape, dtype if dtype.is_float else DType.F16)]
    return [Part(name, "codes", shape, dtype), Part(name, "scales", (shape[0], shape[1] // GROUP), DType.F16)]
