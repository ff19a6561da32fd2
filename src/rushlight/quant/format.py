"""What every quantised format has in common.

A row of weights is cut into blocks of 32, and each weight is `scale * (code - zero) - minimum`. A format says
how a block's codes, scale and minimum are stored. The kernels do the rest, so a new format needs no kernel.

A file interleaves those parts in records of odd sizes. On the device each part is a matrix of its own, a
plane, so that every load is aligned. Repacking moves bits and never rounds.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from rushlight.core.dtypes import Array, DType

BLOCK = 32


@dataclass(frozen=True)
class Plane:
    """A matrix with a row for each row of weights, which holds `count` elements for every `blocks` blocks.

    In WGSL it is the field `block.<name>`. Four bytes of integers or more arrive as they are stored: a `u32`,
    `vec2u`, `vec4u` or an array of `vec4u`. Anything else arrives as numbers: a scalar, or a `vec2`.
    """

    name: str
    dtype: DType
    count: int
    repack: Callable[[Array], Array] | None = field(default=None, compare=False)
    """Its elements, in order, from an array of the file's records."""
    blocks: int = 1

    @property
    def words(self) -> int:
        """How many raw words a block gets, or 0 if it gets numbers."""
        return 0 if self.dtype.is_float else self.count * self.dtype.bits // 32

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        return rows, columns // (BLOCK * self.blocks) * self.count


@dataclass(frozen=True, repr=False)
class WeightFormat:
    """`codes`, `scale` and `minimum` are WGSL expressions of `block` and `quad`, which counts from 0 to 7."""

    name: str
    planes: tuple[Plane, ...]
    decode: Callable[..., Array] = field(compare=False)
    """The NumPy decoder: f32 weights in order, from each plane's elements as a matrix with a row an item."""
    bits: int
    """Every code is below `2 ** bits`."""
    zero: int
    codes: str
    """A `u32` whose bytes are the codes of weights `4 * quad` to `4 * quad + 3`."""
    scale: str
    minimum: str | None = None
    scales_per_block: int = 1
    """1, or 2 if each half of a block has a scale and a minimum of its own."""
    functions: str = ""
    """WGSL that the expressions call, besides that of `packing.py`."""
    record: np.dtype[Any] | None = None
    """The layout in a GGUF file."""
    group: int | None = None
    """Set if the planes are just signed codes and a scale for each `group` of them, as in PyTorch."""
    evens_first: bool = False
    """Whether two neighbouring quads hold weights 0, 2, 4, 6 and then 1, 3, 5, 7."""

    def __repr__(self) -> str:
        return self.name

    @property
    def span(self) -> int:
        """How many weights share a record. A row must be a whole number of records."""
        return BLOCK * max(plane.blocks for plane in self.planes)

    def repack(self, name: str, records: Array) -> Array:
        """The elements of the plane of that name, from an array of a file's records."""
        [repack] = (plane.repack for plane in self.planes if plane.name == name)
        assert repack is not None
        return repack(records)

    def dequantize(self, *planes: Array) -> Array:
        """The f32 matrix that these planes hold."""
        items = []
        for plane, array in zip(self.planes, planes, strict=True):
            dtype = np.float32 if plane.dtype.is_float else plane.dtype.numpy
            items.append(np.asarray(array, dtype).reshape(-1, plane.count))
        return self.decode(*items).astype(np.float32, copy=False).reshape(len(planes[0]), -1)
