"""A graph as text, one node a line."""

from __future__ import annotations

from textwrap import indent

from rushlight.ir.control import Repeat
from rushlight.ir.graph import Graph, Value, ancestors


def format_graph(graph: Graph) -> str:
    names: dict[Value, str] = {}
    lines = []
    for node in ancestors([*graph.inputs, *graph.updates, *graph.roots]):
        for value in node.outputs:
            names[value] = f"%{len(names)}"
        results = ", ".join(f"{names[value]}: {value}" for value in node.outputs)
        lines.append(f"{results} = {node.op} {' '.join(names[value] for value in node.inputs)}".rstrip())
        if isinstance(node.op, Repeat):
            lines.append(indent(format_graph(node.op.body.graph), "    "))
    lines += [f"measure {symbol.name} = {names[value]}" for symbol, value in graph.measures.items()]
    lines += [f"update {names[state]} = {names[value]}" for state, value in graph.updates.items()]
    lines += [f"require {guard.left} <= {guard.right}" for guard in graph.guards]
    lines.append(f"return {', '.join(names[value] for value in graph.outputs)}")
    return "\n".join(lines)
