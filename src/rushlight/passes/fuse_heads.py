"""The norms and rotations of q and k, and both cache writes, become one step."""

from __future__ import annotations

from collections import Counter

from rushlight.ir import weights
from rushlight.ir.attention import AppendHeads, Attention, Rope
from rushlight.ir.graph import Graph, Node, Value, ancestors, substitute
from rushlight.ir.leaves import Constant
from rushlight.ir.movement import Write
from rushlight.ir.reductions import Norm
from rushlight.ir.views import layout, reshape, unreshaped

# The bindings of the rotated q, the two caches and the fault buffer.
_RESULTS_AND_FAULT = 4


def fuse_heads(graph: Graph, storage_buffers: int) -> Graph:
    uses = graph.use_counts()
    replacements: dict[Value, Value] = {}
    places = {node: place for place, node in enumerate(graph.nodes())}
    for node in places:
        if not isinstance(node.op, Attention):
            continue
        q, keys, values = results = [layout(x)[0] for x in node.inputs[:3]]
        if any(x in replacements for x in results) or _feed_one_another(results, places):
            continue
        fused = _append_heads(q, keys, values, uses)
        if fused and _bindings(fused) <= storage_buffers:
            replacements.update(zip(results, fused.outputs, strict=True))
    return substitute(graph, replacements)


def _feed_one_another(results: list[Value], places: dict[Node, int]) -> bool:
    """Whether one is computed from another, as the queries are in a layer that reuses an earlier cache."""
    first = min(places[x.node] for x in results)
    operands = [operand for x in results for operand in x.inputs]
    needed = ancestors(operands, lambda node: node.inputs if places[node] > first else ())
    return any(x.node in needed for x in results)


def _append_heads(q: Value, keys: Value, values: Value, uses: Counter[Value]) -> Node | None:
    if not (isinstance(keys.op, Write) and keys.op == values.op and keys.op.axis == 1 and keys is not values):
        return None
    (key_cache, k), (value_cache, v) = keys.inputs, values.inputs
    if not (isinstance(q.op, Rope) and q.op == k.op and q.inputs[1:] == k.inputs[1:]):
        return None
    # Beyond attention and the state update, another reader might tie two such steps into a cycle.
    if uses[q] != 1 or uses[k] != 1 or uses[keys] > 2 or uses[values] > 2:
        return None
    heads, gains, eps = [q.inputs[0], k.inputs[0]], [], None
    norms = [unreshaped(x) for x in heads]
    if isinstance(norm := norms[0].op, Norm) and all(_is_head_norm(x, norm, q, uses) for x in norms):
        heads = [reshape(unreshaped(x.inputs[0]), head.shape) for x, head in zip(norms, heads, strict=True)]
        gains, eps = [reshape(weights.stack([x.inputs[1] for x in norms]), (2, q.shape[3]))], norm.eps
    op = AppendHeads(keys.op.start, q.op.interleaved, eps)
    return Node(op, [*heads, v, key_cache, value_cache, *q.inputs[1:], *gains])


def _is_head_norm(x: Value, norm: Norm, q: Value, uses: Counter[Value]) -> bool:
    per_head = x.op == norm and not norm.center and x.shape[1] == q.shape[3]
    return per_head and uses[x] == 1 and isinstance(x.inputs[1].op, Constant)


def _bindings(node: Node) -> int:
    return len({layout(x)[0] for x in node.inputs[:3]}) + len(node.inputs[5:]) + _RESULTS_AND_FAULT
