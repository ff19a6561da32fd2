"""Naming a piece of a checkpoint, so that a kept plan can say where its weights come from."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from rushlight.core.dtypes import Array, DType


@dataclass(frozen=True)
class Part:
    """Rows `start` to `stop` of one of the matrices that hold a tensor on the device."""

    tensor: str
    role: str
    """"values", or the name of a plane of its format."""
    dtype: DType
    columns: int
    start: int
    stop: int

    @property
    def key(self) -> str:
        return f"{self.tensor}.{self.role}"

    @property
    def shape(self) -> tuple[int, int]:
        return self.stop - self.start, self.columns


@dataclass(frozen=True)
class PartReader:
    """A constant's `read` that says what it reads."""

    read: Callable[[Part], Array]
    part: Part

    def __call__(self) -> Array:
        return self.read(self.part)

    def rows(self, start: int, stop: int) -> PartReader:
        first = self.part.start
        return replace(self, part=replace(self.part, start=first + start, stop=first + stop))
