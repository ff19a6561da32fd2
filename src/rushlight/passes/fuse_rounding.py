"""The rounding of activations to int8, as in 8da4w, moves into the one linear layer that reads them."""

from __future__ import annotations

from dataclasses import replace

from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.matmul import Linear
from rushlight.ir.quantization import RoundRows


def fuse_rounding(graph: Graph) -> Graph:
    uses = graph.use_counts()
    replacements: dict[Value, Value] = {}
    for node in graph.nodes():
        if isinstance(node.op, Linear) and node.op.norm_eps is None and node.op.round_eps is None:
            x, weight = node.inputs
            if isinstance(x.op, RoundRows) and uses[x] == 1:
                fused = replace(node.op, round_eps=x.op.eps)
                replacements[node.outputs[0]] = fused(x.inputs[0], weight)
    return substitute(graph, replacements)
