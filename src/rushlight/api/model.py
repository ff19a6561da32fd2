"""A model that a front end has read, ready to be compiled for any profile."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from rushlight.compiler import compile_graphs, optimize
from rushlight.core.dtypes import DType
from rushlight.core.errors import InputError
from rushlight.core.time_limit import time_limit
from rushlight.ir import Graph
from rushlight.plan.profile import Profile
from rushlight.plan.schema import Plan, Weights
from rushlight.runtime.executor import Executable
from rushlight.runtime.gpu import Gpu

_WEIGHT_TYPES = {None: None, "f32": None, "f16": DType.F16, "int8": DType.I8, "int4": DType.I4}


def weight_type(choice: str | None) -> DType | None:
    """The type that a `weights` argument names. None leaves them as they are."""
    if not isinstance(choice, str | None) or choice not in _WEIGHT_TYPES:
        raise InputError(f'weights must be "f32", "f16", "int8" or "int4", not {choice!r}')
    return _WEIGHT_TYPES[choice]


@dataclass(frozen=True)
class Model:
    """Its constants are read only on upload, so it costs little to keep."""

    graphs: Mapping[str, Graph]
    precision: DType = DType.F32
    fuse: bool = True
    planning_seconds: float = math.inf
    weights: DType | None = None
    rounds_activations: bool = False
    """Whether products with narrow weights may round their activations to 8 bits, as in an LLM."""

    def optimized(self, profile: Profile) -> dict[str, Graph]:
        half = self.precision is DType.F16
        return {
            name: optimize(g, profile, half_precision=half, fuse=self.fuse, weights=self.weights)
            for name, g in self.graphs.items()
        }

    def compile(self, profile: Profile) -> tuple[Plan, Weights]:
        profile = replace(profile, integer_dots=profile.integer_dots and self.rounds_activations)
        with time_limit(self.planning_seconds):
            return compile_graphs(self.optimized(profile), profile)

    def load(self, gpu: Gpu) -> Executable:
        return Executable(gpu, *self.compile(gpu.profile))
