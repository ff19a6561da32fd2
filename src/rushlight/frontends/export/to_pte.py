"""A `.pte` that keeps the checks which ExecuTorch's exporter would strip."""

from __future__ import annotations

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind
from torch.fx import Node

from rushlight.core.dtypes import DType
from rushlight.core.errors import Error
from rushlight.frontends.export.decompose import apply_every_rule
from rushlight.frontends.export.editing import Draft
from rushlight.frontends.export.exporter import write_pte
from rushlight.frontends.export.names import every_node
from rushlight.frontends.export.prepare import Prepared
from rushlight.frontends.export.rules import rules_for_a_file
from rushlight.frontends.export.signature import with_flat_results
from rushlight.frontends.recorded_guards import record_guards

aten = torch.ops.aten


def checked_pte(prepared: Prepared) -> bytes:
    program = prepared.captured
    if rules := rules_for_a_file({node.target for node in every_node(program)}):
        program = apply_every_rule(program, rules)
    return write_pte(with_flat_results(_with_lasting_assertions(program)), {}, _guards(prepared))


def _guards(prepared: Prepared) -> dict[str, str]:
    try:
        graph = prepared.trace(DType.F32)
    except Error:  # It may still run on another runtime, and `load` will say what it lacks.
        return {}
    # A file has an input for each argument, even one that the export baked in.
    specs = [x for x in prepared.captured.graph_signature.input_specs if x.kind is InputKind.USER_INPUT]
    return record_guards(graph, [i for i, x in enumerate(specs) if not isinstance(x.arg, ConstantArgument)])


def _with_lasting_assertions(program: ExportedProgram) -> ExportedProgram:
    """Each assertion about a tensor becomes a lookup that a result needs, out of range where it fails."""
    assertions = (aten._assert_async.default, aten._assert_async.msg)
    if not any(node.target in assertions for node in program.graph.nodes):
        return program
    draft = Draft(program)
    output = draft.graph.output_node()
    results = list(output.args[0])
    tensors = [i for i, x in enumerate(results) if isinstance(x, Node) and torch.is_tensor(x.meta["val"])]
    for node in [node for node in draft.graph.nodes if node.target in assertions and tensors]:
        with draft.graph.inserting_before(output):
            fails = draft.call(aten.logical_not.default, draft.call(aten.reshape.default, node.args[0], [1]))
            index = draft.call(aten._to_copy.default, fails, dtype=torch.int64)
            looked_up = draft.call(aten.index_select.default, fails, 0, index)
            picked = draft.call(aten.reshape.default, looked_up, [])
            results[tensors[-1]] = draft.call(aten.where.self, picked, *[results[tensors[-1]]] * 2)
    output.args = (tuple(results),)
    return draft.finish()
