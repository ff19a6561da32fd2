"""What a front end gives a trainer: a loss with its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from rushlight.core.errors import InputError
from rushlight.ir import Graph, State, Value


@dataclass(frozen=True)
class Objective:
    graph: Graph
    """Its outputs are the loss, and then each parameter's gradient. Its updates are the buffers'."""
    parameters: tuple[Value, ...]
    """f32 `State` leaves by the model's names, in about the order in which the loss uses them."""

    def without(self, frozen: Sequence[str]) -> Objective:
        """With no gradient for these parameters, or for those of these submodules."""
        kept = dict(zip(self.parameters, self.graph.outputs[1:], strict=True))
        for name in frozen:
            if not (named := [x for x in self.parameters if f"{name_of(x)}.".startswith(f"{name}.")]):
                some = ", ".join(map(name_of, self.parameters[:3]))
                raise InputError(
                    f"frozen names {name!r}, but the trainable parameters have names like {some}"
                )
            kept = {parameter: gradient for parameter, gradient in kept.items() if parameter not in named}
        if not kept:
            raise InputError("every parameter is frozen, so there is nothing to train")
        return Objective(replace(self.graph, outputs=(self.graph.outputs[0], *kept.values())), tuple(kept))


def name_of(state: Value) -> str:
    assert isinstance(state.op, State)
    return state.op.name
