"""Moves a widening cast off a weight, so that the passes and kernels that look for a constant find one."""

from __future__ import annotations

from rushlight.ir.elementwise import cast, is_widening
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.leaves import Constant
from rushlight.ir.matmul import Linear
from rushlight.ir.movement import Take
from rushlight.ir.views import layout


def keep_weights_narrow(graph: Graph) -> Graph:
    replacements: dict[Value, Value] = {}
    for node in graph.nodes():
        result = node.outputs[0]
        if node.op == Linear() and (weight := _before_widening(node.inputs[1])):
            replacements[result] = node.op(node.inputs[0], weight)
        elif isinstance(node.op, Take) and (table := _before_widening(node.inputs[0])):
            replacements[result] = cast(node.op(table, node.inputs[1]), result.dtype)
    return substitute(graph, replacements)


def _before_widening(x: Value) -> Value | None:
    base, view = layout(x)
    if not is_widening(base) or not isinstance((stored := base.inputs[0]).op, Constant):
        return None
    return view.rebuild(stored)[0] if stored.dtype.is_float else None
