"""Bounds for the sizes that were exported without one, since memory is planned for the largest shapes."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import torch
from torch.export import ExportedProgram
from torch.utils._sympy.value_ranges import ValueRanges

from rushlight.core.errors import UnsupportedError
from rushlight.frontends.export.symbols import Symbols
from rushlight.frontends.export.tensors import user_inputs
from rushlight.ir.tracing import CAPACITY, FIRST_CAPACITY

Place: TypeAlias = tuple[int, int | None]
"""An input's position in the method, and one of its axes. None stands for an input that is an integer."""


def dynamic_sizes(program: ExportedProgram) -> Iterator[tuple[Place, Any]]:
    for position, node in enumerate(_inputs(program)):
        example = node.meta["val"]
        sizes = enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]
        yield from (((position, axis), size) for axis, size in sizes if not isinstance(size, int))


def unbounded_axes(program: ExportedProgram) -> dict[Place, int]:
    """The axes that have no upper bound, each with its example's size."""
    symbols = Symbols(program.range_constraints)
    return {
        place: size.node.hint or 1
        for place, size in dynamic_sizes(program)
        if place[1] is not None and symbols.bounds(size)[1] is None
    }


def require_bounds(program: ExportedProgram) -> None:
    for position, axis in unbounded_axes(program):
        raise UnsupportedError(
            f"dimension {axis} of the input {_inputs(program)[position].name} is dynamic but has no upper "
            'bound, which a .pte or a bundle needs; give it one, as in Dim("length", max=512)'
        )


def with_ceilings(program: ExportedProgram, ceilings: Mapping[Place, int]) -> ExportedProgram:
    """The program for sizes up to those given. An axis that still has no bound gets its example's size."""
    ceilings = {**unbounded_axes(program), **ceilings}
    symbols = Symbols(program.range_constraints)
    ranges: dict[Any, Any] = {}
    for place, size in dynamic_sizes(program):
        if place in ceilings:
            low, high = symbols.bounds(size)
            ceiling = ceilings[place] if high is None else min(ceilings[place], high)
            ranges.setdefault(size.node.expr, ValueRanges(low or 0, max(ceiling, low or 0, 1)))
    program = copy.copy(program)
    program._range_constraints = {**program.range_constraints, **ranges}
    return program


def capacity_in(ceilings: Mapping[Place, int]) -> int:
    return ceilings.get(CAPACITY, FIRST_CAPACITY)


def _inputs(program: ExportedProgram) -> list[torch.fx.Node]:
    """Those that the method takes. The export has baked the others in."""
    return [x for x in user_inputs(program) if isinstance(x.meta.get("val"), torch.Tensor | torch.SymInt)]
