"""The methods of a training program. They share its state.

Nothing that outlasts a step changes until the host has seen that the loss and the gradients are finite. So
`backward` only adds to the gradients and notes the buffers' next values, which the other two put into effect.
"""

from __future__ import annotations

from dataclasses import replace

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.frontends.objective import Objective, name_of
from rushlight.ir import Graph, Value
from rushlight.ir.leaves import Input
from rushlight.ir.optimizers import AdamW, Sgd, accumulated, in_place

Optimizer = AdamW | Sgd

GRADIENT = "gradient"


def training_methods(objective: Objective, optimizer: Optimizer) -> dict[str, Graph]:
    buffers = objective.graph.updates
    update = _update(objective, optimizer)
    lasting = (*update.updates, *buffers, *(_beside(x, GRADIENT) for x in objective.parameters))
    return {
        "backward": _backward(objective),
        "keep_buffers": Graph((), (), {buffer: _beside(buffer, "next") for buffer in buffers}),
        "update": update,
        # It computes nothing. Its results are the buffers that hold the state.
        "state": Graph((), lasting, {state: state for state in lasting}),
    }


def _backward(objective: Objective) -> Graph:
    """A last input says whether the gradients start afresh. It gives the loss, and their squared norm."""
    graph = objective.graph
    loss, *gradients = graph.outputs
    is_first = Input(len(graph.inputs), (), DType.BOOL)()
    updates = {_beside(buffer, "next"): value for buffer, value in graph.updates.items()}
    square = ir.widen(0.0)
    # Work is done in the order in which it is needed, and from the last layer back frees activations soonest.
    for parameter, gradient in reversed(list(zip(objective.parameters, gradients, strict=True))):
        total = _beside(parameter, GRADIENT)
        [updates[total]] = in_place(accumulated, [total], ir.widen(gradient), is_first)
        square = square + ir.reduce("sum", updates[total] * updates[total], range(total.rank))
    return replace(graph, inputs=(*graph.inputs, is_first), outputs=(ir.widen(loss), square), updates=updates)


def _update(objective: Objective, optimizer: Optimizer) -> Graph:
    """Its input is a factor for the gradients, the learning rate, and the optimiser's coefficients."""
    count = 2 + len(optimizer.coefficients(1))
    settings = Input(0, (count,), DType.F32)()
    factor, *numbers = (ir.select(settings, 0, position) for position in range(count))
    updates: dict[Value, Value] = {}
    for parameter in objective.parameters:
        changed = [parameter, *(_beside(parameter, moment) for moment in optimizer.moments)]
        results = in_place(optimizer, changed, _beside(parameter, GRADIENT) * factor, *numbers)
        updates.update(zip(changed, results, strict=True))
    return Graph((settings,), (), updates)


def _beside(state: Value, role: str) -> Value:
    assert isinstance(state.op, ir.State)
    return replace(state.op, name=f"{name_of(state)}:{role}", initial=None)()
