"""A training `.pte`, whose `forward` returns the loss, other results, the gradients and the parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.core.errors import FormatError, UnsupportedError
from rushlight.frontends.objective import Objective
from rushlight.ir.graph import ancestors, substitute
from rushlight.ir.views import unreshaped

_NAMES = "__et_training_fqn_forward"


def objective_of(graphs: Mapping[str, ir.Graph]) -> Objective:
    if _NAMES not in graphs or "forward" not in graphs:
        raise UnsupportedError(
            "it holds no gradients; pass the exported program through "
            "torch.export.experimental._export_forward_backward before to_edge"
        )
    graph, names = graphs["forward"], [str(name) for name in graphs[_NAMES].literals.values()]
    count = len(set(names))
    if not 0 < count == len(names) < len(graph.outputs) / 2 or graph.outputs[0].numel != 1:
        raise FormatError("it is damaged: its results are not a loss, gradients and parameters")
    loss, gradients, held = graph.outputs[0], graph.outputs[-2 * count : -count], graph.outputs[-count:]
    needed = set(ancestors([loss]))
    parameters = {}
    for name, stored, gradient in zip(names, map(unreshaped, held), gradients, strict=True):
        if not isinstance(state := stored.op, ir.State) or stored.node not in needed:
            raise UnsupportedError(
                f"its loss does not read the parameter {name[:80]} that it returns, as happens when a "
                "delegate keeps a copy; export it with no partitioner"
            )
        if gradient.shape != stored.shape or not stored.dtype.is_float or stored in parameters:
            raise FormatError(f"it is damaged: {name[:80]} does not fit its gradient")
        parameters[stored] = replace(state, name=name, dtype=DType.F32)()
    graph = replace(graph, outputs=(loss, *gradients), literals={})
    graph = substitute(graph, {old: ir.cast(new, old.dtype) for old, new in parameters.items()})
    return Objective(graph, tuple(parameters.values()))
