"""A case's inputs. Generated ones are stored as a formula and a seed, so their size costs nothing on disk."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np

from rushlight.core.dtypes import Array, DType


@dataclass(frozen=True)
class Dim:
    """A dynamic size. It is `max` in a call that does not name it."""

    name: str
    _: KW_ONLY
    max: int
    min: int = 0


@dataclass(frozen=True)
class Formula:
    kind: str
    shape: tuple[int | Dim, ...]
    dtype: str
    low: float
    high: float
    seed: int = 0

    def settled(self, sizes: Mapping[str, int], seed: int) -> Formula:
        shape = (sizes.get(size.name, size.max) if isinstance(size, Dim) else size for size in self.shape)
        return replace(self, shape=tuple(shape), seed=seed)

    def array(self) -> Array:
        shape = [size.max if isinstance(size, Dim) else size for size in self.shape]
        count = math.prod(shape)
        random = np.random.RandomState(self.seed)  # The one generator whose streams NumPy never changes.
        flat: Array
        match self.kind:
            case "normal":
                flat = random.normal((self.low + self.high) / 2, (self.high - self.low) / 2, count)
            case "uniform":
                flat = random.uniform(self.low, self.high, count)
            case "integers":
                flat = random.randint(int(self.low), int(self.high), count, np.int64)
            case "ramp":
                flat = np.linspace(self.low, self.high, count)
            case _:
                raise ValueError(f"there is no formula {self.kind!r}")
        if DType(self.dtype).is_complex:
            flat = flat + 1j * random.permutation(flat)
        return flat.astype(DType(self.dtype).numpy).reshape(shape)


def randn(*shape: int | Dim, mean: float = 0.0, std: float = 1.0, dtype: str = "float32") -> Formula:
    return Formula("normal", shape, dtype, mean - std, mean + std)


def uniform(*shape: int | Dim, low: float = 0.0, high: float = 1.0, dtype: str = "float32") -> Formula:
    return Formula("uniform", shape, dtype, low, high)


def ramp(*shape: int | Dim, low: float = -1.0, high: float = 1.0, dtype: str = "float32") -> Formula:
    """Even steps from `low` to `high`, in row-major order."""
    return Formula("ramp", shape, dtype, low, high)


def integers(*shape: int | Dim, low: int = 0, high: int = 10, dtype: str = "int64") -> Formula:
    """From `low` up to, but not including, `high`."""
    return Formula("integers", shape, dtype, low, high)


def booleans(*shape: int | Dim) -> Formula:
    return integers(*shape, high=2, dtype="bool")


def values(data: Any, dtype: str | None = None) -> Array:
    """Exactly these numbers. As in torch, floats are float32 and integers int64 by default."""
    array = np.array(data)
    return array.astype(DType(dtype or ("float32" if array.dtype.kind == "f" else array.dtype.name)).numpy)


def array_of(given: Formula | Array) -> Array:
    return given.array() if isinstance(given, Formula) else given
