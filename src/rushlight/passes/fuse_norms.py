"""An RMS norm moves into the linear layers that read it, if nothing else does."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.matmul import Linear
from rushlight.ir.reductions import Norm


def fuse_norms(graph: Graph) -> Graph:
    uses = graph.use_counts()
    products = [node for node in graph.nodes() if isinstance(node.op, Linear) and node.op.norm_eps is None]
    readers = Counter(node.inputs[0] for node in products)
    replacements: dict[Value, Value] = {}
    for node in products:
        assert isinstance(node.op, Linear)
        x, weight = node.inputs
        if isinstance(x.op, Norm) and not x.op.center and uses[x] == readers[x]:
            rows, gain = x.inputs
            replacements[node.outputs[0]] = replace(node.op, norm_eps=x.op.eps)(rows, weight, gain)
    return substitute(graph, replacements)
