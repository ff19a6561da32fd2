"""Linear layers that read the same input, such as Q, K and V, become one wherever their formats agree."""

from __future__ import annotations

from collections import Counter, defaultdict

from rushlight.core.expr import Size
from rushlight.ir import weights
from rushlight.ir.elementwise import is_map
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.leaves import Constant
from rushlight.ir.matmul import Linear
from rushlight.ir.views import broadcast_to, layout, narrow, reshape, unreshaped


def merge_linears(graph: Graph, binding_bytes: int) -> Graph:
    uses = graph.use_counts()
    siblings: defaultdict[tuple[Value, object], list[Value]] = defaultdict(list)
    biased: dict[Value, tuple[Value, Value]] = {}
    for node in graph.nodes():
        value = node.outputs[0]
        if node.op == Linear() and uses[node.inputs[1]] == 1:
            siblings[node.inputs[0], weights.form(node.inputs[1])].append(value)
        elif found := _bias_add(value, uses):
            biased[found[0]] = value, found[1]

    replacements: dict[Value, Value] = {}
    for (x, _), products in siblings.items():
        matrices = [product.inputs[1] for product in products]
        if len(products) < 2 or not weights.can_stack(matrices, binding_bytes):
            continue
        merged, results = Linear()(x, weights.stack(matrices)), products
        if all(product in biased for product in products):
            results = [biased[product][0] for product in products]
            merged = merged + weights.stack([biased[product][1] for product in products])
        start: Size = 0
        for product, result in zip(products, results, strict=True):
            replacements[result] = reshape(narrow(merged, 1, start, product.shape[1]), result.shape)
            start += product.shape[1]
    return substitute(graph, replacements)


def _bias_add(value: Value, uses: Counter[Value]) -> tuple[Value, Value] | None:
    """The product and the bias, if `value` adds a constant row to a product that nothing else reads."""
    if not is_map(value, "add"):
        return None
    for shaped, spread in (value.inputs, value.inputs[::-1]):
        product, bias = unreshaped(shaped), layout(spread)[0]
        if product.op != Linear() or uses[product] != 1 or uses[shaped] != 1 or not value.rank:
            continue
        is_row = isinstance(bias.op, Constant) and bias.shape == product.shape[1:] == value.shape[-1:]
        if is_row and layout(broadcast_to(bias, value.shape))[1] == layout(spread)[1]:
            return product, bias
    return None
