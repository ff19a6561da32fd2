"""What the readers return. A value is None, a number, a string, a list of numbers or one of these records."""

from __future__ import annotations

import math
from dataclasses import dataclass

from rushlight.core.dtypes import DType
from rushlight.core.errors import FormatError, UnsupportedError

MOST_AXES = 16
MOST_ELEMENTS = 1 << 40


@dataclass(frozen=True)
class Data:
    """A tensor's bytes. Equal keys mean equal bytes."""

    key: str
    content: memoryview


@dataclass(frozen=True)
class Tensor:
    dtype: DType
    shape: tuple[int, ...]
    """Upper bounds, if it is dynamic."""
    data: Data | None = None
    dynamic: bool = False
    order: tuple[int, ...] = ()
    """The axes as they lie in `data`, outermost first. Empty means row-major."""
    name: str = ""
    place: tuple[int, ...] | None = None
    """Where the memory plan puts it. A view that no instruction makes shares its base's place."""

    def __post_init__(self) -> None:
        if len(self.shape) > MOST_AXES:
            raise UnsupportedError(f"a tensor has {len(self.shape)} axes, and the limit is {MOST_AXES}")
        if min(self.shape, default=0) < 0 or math.prod(max(size, 1) for size in self.shape) > MOST_ELEMENTS:
            raise FormatError(f"it is damaged: a tensor has the shape {list(self.shape)}")
        if self.order and sorted(self.order) != list(range(len(self.shape))):
            raise FormatError("it is damaged: a tensor's axes have no valid order")
        if self.data is not None and len(self.data.content) < self.nbytes:
            raise FormatError(
                f"it is damaged: the data of a {self.dtype}{list(self.shape)} tensor is too short"
            )

    @property
    def nbytes(self) -> int:
        """Each row of int4 codes starts at a whole byte."""
        return math.prod(self.shape[:-1]) * -(-math.prod(self.shape[-1:]) * self.dtype.bits // 8)


@dataclass(frozen=True)
class References:
    """A list of other values, by position. A negative position stands for None."""

    items: tuple[int, ...]


@dataclass(frozen=True)
class SymInt:
    """An integer that an op or the caller provides."""


@dataclass(frozen=True)
class Call:
    """An op by its serialised name. `arguments` are positions of values, and include the results."""

    name: str
    arguments: tuple[int, ...]


def dtype_of(code: int, table: dict[int, DType]) -> DType:
    if code not in table:
        raise UnsupportedError(f"a tensor has the element type {code}, such as an 8-bit float")
    return table[code]
