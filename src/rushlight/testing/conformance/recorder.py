"""Saves the suite's programs in a manifest, so that each is exported once and replayed on any adapter."""

from __future__ import annotations

import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from rushlight.core.errors import Error
from rushlight.frontends.export import capture, with_flat_results
from rushlight.frontends.export.exporter import write_pte
from rushlight.frontends.export.tensors import to_numpy
from rushlight.testing.conformance.flow import FLOW, TOLERANCE
from rushlight.testing.conformance.xnnpack import write_xnnpack_pte
from rushlight.testing.golden import labelled
from rushlight.testing.manifest import Entry, Expectation, Script, save_entry


@dataclass
class Recorder:
    """Stands in for the suite's runner, which skips what ExecuTorch's CPU kernels lack."""

    folder: Path
    case: str
    is_model: bool
    delegate: str
    entries: list[Entry] = field(default_factory=list)
    _flow = FLOW

    def lower_and_run_model(
        self, model: Any, inputs: Any, generate_random_test_inputs: bool = True, dynamic_shapes: Any = None
    ) -> None:
        """The calls take the suite's own inputs, which are random already where they may be."""
        name = f"{self.case}.{len(self.entries)}"
        model.eval()
        try:
            program = with_flat_results(capture(model, inputs, None, dynamic_shapes))
            calls = [_expect(model, inputs)]
            if dynamic_shapes:
                calls.append(_expect(model, _largest(inputs, dynamic_shapes)))
            # An untrained model's outputs can be so small that any result would be within a fixed limit.
            scale = max(float(abs(x).max()) for x in calls[0].outputs.values()) if self.is_model else 1.0
            script = Script(calls, TOLERANCE * min(scale, 1.0), TOLERANCE)
            pte = write_xnnpack_pte(program) if self.delegate == "xnnpack" else write_pte(program, {})
            entry = save_entry(self.folder, name, pte, script)
        except Error as error:
            entry = Entry(self.folder, name, required=False, failure=str(error)[:500])
        self.entries.append(entry)


def _expect(model: Any, inputs: Any) -> Expectation:
    """A `.pte` returns the inputs that it changes ahead of its results."""
    given = copy.deepcopy(inputs)
    versions = {x: x._version for x in pytree.tree_leaves(given) if isinstance(x, torch.Tensor)}
    with torch.no_grad():
        results = model(*given)
    changed = [x for x, version in versions.items() if x._version != version]
    outputs = labelled((changed, results) if changed else results)
    return Expectation([to_numpy(torch.as_tensor(leaf)) for leaf in pytree.tree_leaves(inputs)], outputs)


def _largest(inputs: Any, dynamic_shapes: Any) -> list[torch.Tensor]:
    """Random inputs with every dynamic size at its bound."""
    dims = dynamic_shapes.values() if isinstance(dynamic_shapes, dict) else dynamic_shapes
    return [
        torch.randn([axes[axis].max if axis in axes else size for axis, size in enumerate(x.shape)])
        if axes
        else x
        for x, axes in zip(inputs, dims, strict=True)
    ]
