"""A flow and a tester for `executorch.backends.test.suite`. The device runs the whole program."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from executorch.backends.test import harness
from executorch.backends.test.harness import stages
from executorch.backends.test.suite.flow import TestFlow
from torch.utils import _pytree as pytree

from rushlight.api.load import load
from rushlight.frontends.export.exporter import Partitioner, mended_exporter

TOLERANCE = 1e-3
"""In place of the suite's 0.1, which lets a wrong kernel pass."""


class Serialize(stages.Serialize):  # type: ignore[misc]
    def run_artifact(self, inputs: Any) -> list[torch.Tensor]:
        with load(bytes(self.buffer)) as program:
            return program.load_method("forward").execute(pytree.tree_leaves(inputs))


class Tester(harness.Tester):  # type: ignore[misc]
    def __init__(self, module: torch.nn.Module, example_inputs: Any, dynamic_shapes: Any = None) -> None:
        stage_classes = harness.Tester.default_stage_classes() | {
            stages.StageType.TO_EDGE_TRANSFORM_AND_LOWER: partial(
                stages.ToEdgeTransformAndLower, Partitioner
            ),
            stages.StageType.SERIALIZE: Serialize,
        }
        super().__init__(module, example_inputs, stage_classes, dynamic_shapes)

    def _run_stage(self, *args: Any, **kwargs: Any) -> Any:
        with mended_exporter():
            return super()._run_stage(*args, **kwargs)

    def run_method_and_compare_outputs(self, *args: Any, **kwargs: Any) -> Any:
        return super().run_method_and_compare_outputs(
            *args, **kwargs | {"atol": TOLERANCE, "rtol": TOLERANCE}
        )


# Were it marked as delegated, a case with nothing to delegate would pass without running.
FLOW = TestFlow("rushlight", backend="rushlight", tester_factory=Tester, is_delegated=False)
