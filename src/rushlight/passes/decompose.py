"""Replaces each composite that no kernel will take with its decomposition."""

from __future__ import annotations

from collections.abc import Callable

from rushlight.ir.graph import Graph, Node, Value, substitute
from rushlight.ir.reductions import Composite


def decompose(graph: Graph, has_kernel: Callable[[Node], bool]) -> Graph:
    while True:
        replacements: dict[Value, Value] = {}
        for node in graph.nodes():
            if isinstance(node.op, Composite) and not has_kernel(node):
                parts = node.op.decompose(*node.inputs)
                results = parts if isinstance(parts, list) else [parts]
                replacements.update(zip(node.outputs, results, strict=True))
        if not replacements:
            return graph
        graph = substitute(graph, replacements)
