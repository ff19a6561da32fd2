"""`silu(x @ gate) * (x @ up)` becomes one product over both weights."""

from __future__ import annotations

from collections import Counter
from itertools import permutations

from rushlight.ir import weights
from rushlight.ir.elementwise import is_map
from rushlight.ir.graph import Graph, Value, ancestors, substitute
from rushlight.ir.matmul import Linear
from rushlight.ir.views import reshape, unreshaped


def fuse_swiglu(graph: Graph, binding_bytes: int) -> Graph:
    uses = graph.use_counts()
    replacements: dict[Value, Value] = {}
    for node in graph.nodes():
        result = node.outputs[0]
        if (found := _projections(result)) is None:
            continue
        gate, up = found
        matrices = [gate.inputs[1], up.inputs[1]]
        if (
            all(uses[w] == 1 for w in matrices)
            and weights.can_stack(matrices, binding_bytes)
            and _is_private(result, found, uses)
        ):
            replacements[result] = reshape(
                Linear(gated=True)(gate.inputs[0], weights.stack(matrices)), result.shape
            )
    return substitute(graph, replacements)


def _projections(result: Value) -> tuple[Value, Value] | None:
    """The gate and up projections, if `result` is `gate * sigmoid(gate) * up` in any order."""
    if not is_map(result, "mul"):
        return None
    for inner, outer in permutations(map(unreshaped, result.inputs)):
        if not is_map(inner, "mul"):
            continue
        for gate, sigmoid, up in permutations([*map(unreshaped, inner.inputs), outer]):
            plain = gate.op == up.op == Linear() and gate is not up and gate.shape == up.shape
            squashed = is_map(sigmoid, "sigmoid") and unreshaped(sigmoid.inputs[0]) is gate
            if plain and squashed and gate.inputs[0] is up.inputs[0]:
                return gate, up
    return None


def _is_private(result: Value, projections: tuple[Value, Value], uses: Counter[Value]) -> bool:
    """Whether nothing else reads the projections or what lies between them and `result`."""
    inside = ancestors([result], lambda node: () if node.outputs[0] in projections else node.inputs)
    used = Counter(x for node in inside if node.outputs[0] not in projections for x in node.inputs)
    return all(uses[value] == count for value, count in used.items())
