"""Inserts the copies that make writing in place safe, and works out which values share a buffer."""

from __future__ import annotations

from dataclasses import replace

from rushlight.core.time_limit import check_time
from rushlight.ir.control import Repeat
from rushlight.ir.graph import Graph, Node, Value, substitute
from rushlight.ir.leaves import Argument, Constant, Input, State
from rushlight.ir.movement import Copy
from rushlight.ir.views import unreshaped


def is_given(value: Value) -> bool:
    """Whether a value's buffer is filled before the call, or before the body that takes it."""
    return isinstance(value.op, Input | Constant | State | Argument)


def owner(value: Value) -> Value:
    """The first of the values that follow one another in `value`'s buffer."""
    check_time()
    while (position := value.op.overwrites.get(value.node.outputs.index(value))) is not None:
        value = value.inputs[position]
    return value


def protect_buffers(graph: Graph) -> Graph:
    """A graph in which nothing reads what has been overwritten."""
    uses = graph.use_counts()
    replacements: dict[Value, Value] = {}
    for node in graph.nodes():
        inputs = list(node.inputs)
        if isinstance(node.op, Repeat):  # An operand that was folded may be stored as no argument is.
            inputs = [Copy()(x) if isinstance(x.op, Constant) else x for x in inputs]
        for position in node.op.overwrites.values():
            old = inputs[position]
            if uses[old] > 1 or (is_given(old) and old not in graph.updates):
                inputs[position] = Copy()(old)
        if inputs != list(node.inputs):
            replacements.update(zip(node.outputs, Node(node.op, inputs).outputs, strict=True))
    graph = substitute(graph, replacements)

    # State is written last, so whatever is read after that must not lie in a buffer that changes.
    def detached(value: Value, state: Value | None = None) -> Value:
        base = unreshaped(value)
        final = graph.updates.get(owner(base)) is base and state in (None, owner(base))
        return Copy()(value) if is_given(owner(base)) and not final else value

    return replace(
        graph,
        outputs=tuple(map(detached, graph.outputs)),
        updates={state: detached(value, state) for state, value in graph.updates.items()},
        measures={symbol: detached(value) for symbol, value in graph.measures.items()},
    )
