"""A model that a front end has read, ready to be compiled for any profile."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from rushlight.compiler import compile_graphs, optimize
from rushlight.core.dtypes import DType
from rushlight.core.time_limit import time_limit
from rushlight.ir import Graph
from rushlight.plan.profile import Profile
from rushlight.plan.schema import Plan, Weights
from rushlight.runtime.executor import Executable
from rushlight.runtime.gpu import Gpu


@dataclass(frozen=True)
class Model:
    """Its constants are read only on upload, so it costs little to keep."""

    graphs: Mapping[str, Graph]
    precision: DType = DType.F32
    fuse: bool = True
    planning_seconds: float = math.inf

    def optimized(self, profile: Profile) -> dict[str, Graph]:
        half = self.precision is DType.F16
        return {
            name: optimize(g, profile, half_precision=half, fuse=self.fuse) for name, g in self.graphs.items()
        }

    def compile(self, profile: Profile) -> tuple[Plan, Weights]:
        with time_limit(self.planning_seconds):
            return compile_graphs(self.optimized(profile), profile)

    def load(self, gpu: Gpu) -> Executable:
        return Executable(gpu, *self.compile(gpu.profile))
