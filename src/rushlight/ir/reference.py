"""The NumPy interpreter: what a graph means. Tests and `verify` compare the device with it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.core.expr import Size
from rushlight.core.time_limit import check_time
from rushlight.ir.graph import Graph, Live, Primitive, Value, ancestors
from rushlight.ir.leaves import State
from rushlight.ir.reductions import Composite


def interpret(graph: Graph, inputs: Sequence[Array], state: dict[str, Array] | None = None) -> list[Array]:
    """Run a graph on the host, updating `state` in place."""
    state = {} if state is None else state
    sizes = {
        symbol.name: inputs[source.input].shape[source.axis]
        if source.axis is not None
        else int(inputs[source.input].flat[source.element or 0])
        for symbol, source in graph.symbols.items()
    }

    def live(size: Size) -> int:
        return expr.evaluate(size, sizes)

    known = dict(zip(graph.inputs, inputs, strict=True))
    for node in graph.nodes():
        if isinstance(op := node.op, State):
            start = op.initial().reshape(op.shape) if op.initial else np.zeros(op.shape, op.dtype.numpy)
            known[node.outputs[0]] = state.get(op.name, start)
    results, _ = evaluate_graph(graph, known, live)
    for leaf, array in zip(graph.updates, results[len(graph.outputs) :], strict=True):
        assert isinstance(leaf.op, State)
        state[leaf.op.name] = array
    return results[: len(graph.outputs)]


def evaluate_graph(graph: Graph, known: Mapping[Value, Array], live: Live) -> tuple[list[Array], Live]:
    """The outputs and then the updates, and a `live` that also knows the sizes which the graph measures."""
    for symbol, value in graph.measures.items():
        live = knowing(live, {symbol.name: int(evaluate([value], known, live)[0])})
    return evaluate([*graph.outputs, *graph.updates.values()], known, live), live


def knowing(live: Live, values: Mapping[str, int]) -> Live:
    return lambda size: live(expr.substitute(size, values))


def computed(value: Value) -> Array:
    """The elements of a value that depends on no input, state or dynamic size."""
    return evaluate([value], {}, expr.upper)[0]


def evaluate(roots: Sequence[Value], known: Mapping[Value, Array], live: Live) -> list[Array]:
    """The arrays of `roots`. Each op works in float64 and rounds its result to the declared type."""
    arrays = dict(known)
    unknown = [root for root in roots if root not in known]
    for node in ancestors(unknown, lambda node: [value for value in node.inputs if value not in known]):
        check_time()
        with np.errstate(all="ignore"):
            if isinstance(node.op, Composite) and type(node.op).evaluate is Primitive.evaluate:
                parts = node.op.decompose(*node.inputs)
                results = evaluate(parts if isinstance(parts, list) else [parts], arrays, live)
            else:
                result = node.op.evaluate(live, *(_widened(arrays[x], x.dtype) for x in node.inputs))
                results = result if isinstance(result, list) else [result]
            for value, array in zip(node.outputs, results, strict=True):
                arrays[value] = np.asarray(array).astype(value.dtype.numpy)
    return [arrays[root] for root in roots]


def _widened(array: Array, dtype: DType) -> Array:
    return array.astype(np.float64) if dtype.is_float else array
