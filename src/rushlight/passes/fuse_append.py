"""Paged attention takes in the step that writes its keys and values, so that decoding saves a dispatch."""

from __future__ import annotations

from rushlight.ir.attention import AppendHeads
from rushlight.ir.graph import Graph, Node, Value, substitute
from rushlight.ir.leaves import is_empty
from rushlight.ir.paged_attention import AppendAndAttend, PagedAttention


def fuse_append(graph: Graph) -> Graph:
    uses = graph.use_counts()
    replacements: dict[Value, Value] = {}
    for node in graph.nodes():
        if not isinstance(node.op, PagedAttention):
            continue
        q, keys, values, *layout = node.inputs
        append, segments = q.node, layout[3]
        is_own = isinstance(append.op, AppendHeads) and append.outputs == (q, keys, values) and uses[q] == 1
        if isinstance(append.op, AppendHeads) and is_own and not is_empty(segments):
            fused = Node(AppendAndAttend(append.op, node.op), [*append.inputs, *layout])
            replacements.update(zip((node.outputs[0], keys, values), fused.outputs, strict=True))
    return substitute(graph, replacements)
