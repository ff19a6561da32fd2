"""`silu(x @ gate) * (x @ up)` becomes one product over both weights, as does GeGLU, its like with GELU."""

from __future__ import annotations

from collections import Counter
from itertools import permutations

from rushlight.ir import weights
from rushlight.ir.elementwise import Map, is_map
from rushlight.ir.graph import Graph, Value, ancestors, substitute
from rushlight.ir.leaves import as_number
from rushlight.ir.matmul import ACTIVATIONS, Linear
from rushlight.ir.views import reshape, unreshaped


def fuse_swiglu(graph: Graph, binding_bytes: int) -> Graph:
    uses = graph.use_counts()
    replacements: dict[Value, Value] = {}
    for node in graph.nodes():
        result = node.outputs[0]
        if (found := _projections(result)) is None:
            continue
        gate, up, activation = found
        matrices = [gate.inputs[1], up.inputs[1]]
        if (
            all(uses[w] == 1 for w in matrices)
            and weights.can_stack(matrices, binding_bytes)
            and _is_private(result, (gate, up), uses)
        ):
            fused = Linear(gated=True, activation=activation)(gate.inputs[0], weights.stack(matrices))
            replacements[result] = reshape(fused, result.shape)
    return substitute(graph, replacements)


def _projections(result: Value) -> tuple[Value, Value, str] | None:
    """Gate, up and the activation's name, if `result` is `gate * sigmoid(f(gate)) * up` in any order."""
    if not is_map(result, "mul"):
        return None
    for inner, outer in permutations(map(unreshaped, result.inputs)):
        if not is_map(inner, "mul"):
            continue
        for gate, sigmoid, up in permutations([*map(unreshaped, inner.inputs), outer]):
            plain = gate.op == up.op == Linear() and gate is not up and gate.shape == up.shape
            if plain and is_map(sigmoid, "sigmoid") and gate.inputs[0] is up.inputs[0]:
                for name, formula in ACTIVATIONS.items():
                    if _is_same(sigmoid.inputs[0], formula(gate)):
                        return gate, up, name
    return None


def _is_same(x: Value, formula: Value) -> bool:
    """Whether they are the same arithmetic on the same values, in whatever shape."""
    x = unreshaped(x)
    if (number := as_number(formula)) is not None:
        return as_number(x) == number
    is_alike = isinstance(formula.op, Map) and x.op == formula.op
    return x is formula or (is_alike and all(map(_is_same, x.inputs, formula.inputs)))


def _is_private(result: Value, projections: tuple[Value, Value], uses: Counter[Value]) -> bool:
    """Whether nothing else reads the projections or what lies between them and `result`."""
    inside = ancestors([result], lambda node: () if node.outputs[0] in projections else node.inputs)
    used = Counter(x for node in inside if node.outputs[0] not in projections for x in node.inputs)
    # Every layer shares the numbers in a formula.
    return all(uses[x] == count or as_number(x) is not None for x, count in used.items())
