"""An RMS norm moves into the one linear layer that reads it."""

from __future__ import annotations

from dataclasses import replace

from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.matmul import Linear
from rushlight.ir.reductions import Norm


def fuse_norms(graph: Graph) -> Graph:
    uses = graph.use_counts()
    replacements: dict[Value, Value] = {}
    for node in graph.nodes():
        if isinstance(node.op, Linear) and node.op.norm_eps is None:
            x, weight = node.inputs
            if isinstance(x.op, Norm) and not x.op.center and uses[x] == 1:
                replacements[node.outputs[0]] = replace(node.op, norm_eps=x.op.eps)(
                    x.inputs[0], weight, x.inputs[1]
                )
    return substitute(graph, replacements)
