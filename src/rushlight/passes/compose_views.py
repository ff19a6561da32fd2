"""A permutation of a view becomes one view, so that its reader steps through memory without dividing.

Lowerings compose their views as they go. Stacked ones appear when a pass puts a view in a value's place.
"""

from __future__ import annotations

from rushlight.core.expr import Size
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.views import View, layout, permute, reshape


def compose_views(graph: Graph) -> Graph:
    while True:
        values = (node.outputs[0] for node in graph.nodes())
        replacements = {x: simpler for x in values if (simpler := composed(x)) is not x}
        if not replacements:
            return graph
        graph = substitute(graph, replacements)


def composed(x: Value) -> Value:
    """`x` with one view less, if its strides only reorder the axes of some reshape of the view below."""
    if not (isinstance(view := x.op, View) and isinstance((below := x.inputs[0]).op, View)):
        return x
    order = [axis for axis, size in enumerate(view.shape) if size == 1]
    covered: Size = 1
    while len(order) < x.rank:
        matches = [axis for axis in range(x.rank) if axis not in order and view.strides[axis] == covered]
        if not matches:
            return x
        order.insert(0, matches[0])
        covered = covered * view.shape[matches[0]]
    if view.offset != 0 or covered != below.numel:
        return x
    in_order = reshape(below, [view.shape[axis] for axis in order])
    if layout(in_order)[0] is below:
        return x
    return permute(in_order, [order.index(axis) for axis in range(x.rank)])
