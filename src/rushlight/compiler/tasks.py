"""Cuts each step out of its graph and generates its kernels, once for all steps that look alike."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence, Set
from dataclasses import dataclass

from rushlight.compiler.fusion import Group
from rushlight.core import expr
from rushlight.core.errors import UnsupportedError
from rushlight.ir.graph import Node, Value, ancestors
from rushlight.ir.leaves import Constant
from rushlight.ir.movement import Copy
from rushlight.kernels.registry import choose_routes
from rushlight.kernels.task import Declined, Launch, Route, Stored, Task
from rushlight.plan.profile import Profile
from rushlight.plan.storage import Storage, storage_of

_COPY = Copy()


@dataclass(frozen=True)
class Lowered:
    """A step's routes. A launch's numbered slots index `values`: what the step reads, then `writes`."""

    op: str
    routes: Sequence[tuple[Route, Sequence[Launch]]]
    declined: Sequence[Declined]
    reads: Sequence[Value]
    writes: Sequence[Value]

    @property
    def values(self) -> list[Value]:
        return [*self.reads, *self.writes]


def storage_for(value: Value) -> Storage:
    return storage_of(value.dtype, constant=isinstance(value.op, Constant))


class Generator:
    def __init__(self, profile: Profile, symbols: Mapping[str, int]) -> None:
        self._profile = profile
        self._symbols = symbols
        self._known: dict[Hashable, tuple[list[tuple[Route, Sequence[Launch]]], list[Declined]]] = {}

    def lower(self, group: Group, stored: Set[Value]) -> Lowered:
        """`stored` holds the values that have buffers."""
        nodes = ancestors(group.results, lambda node: [x for x in node.inputs if x not in stored])
        reads = list(dict.fromkeys(x for node in nodes for x in node.inputs if x in stored))
        return self._lower(nodes, group.anchor, reads, group.results, group.results)

    def lower_copy(self, source: Value, destination: Value) -> Lowered:
        copy = _COPY(source)
        return self._lower([copy.node], copy.node, [source], [copy], [destination])

    def _lower(
        self,
        nodes: list[Node],
        anchor: Node | None,
        reads: list[Value],
        results: Sequence[Value],
        writes: Sequence[Value],
    ) -> Lowered:
        slots = [Stored(i, x.shape, x.dtype, storage_for(x)) for i, x in enumerate([*reads, *writes])]
        numbers = {x: i for i, x in enumerate([*reads, *(x for node in nodes for x in node.outputs)])}
        ops = [_COPY if isinstance(node.op, Copy) else node.op for node in nodes]
        key = (*slots, *((op, *map(numbers.get, node.inputs)) for op, node in zip(ops, nodes, strict=True)))
        if key not in self._known:
            twins = {value: slot() for value, slot in zip(reads, slots, strict=False)}
            for node in nodes:
                _check_size(node)
                twin = Node(node.op, [twins[x] for x in node.inputs])
                twins.update(zip(node.outputs, twin.outputs, strict=True))
            ends = tuple(twins[x] for x in results)
            main = twins[anchor.outputs[0]].node if anchor else _COPY(*ends).node
            task = Task(
                main,
                ends if anchor else main.outputs,
                tuple(slots[len(reads) :]),
                self._profile,
                self._symbols,
            )
            routes, declined = choose_routes(task)
            if not routes:
                raise UnsupportedError(f"no kernel takes {main.op}: {'; '.join(d.reason for d in declined)}")
            self._known[key] = [(route, list(route.build())) for route in routes], declined
        name = type(anchor.op).__name__ if anchor else "Map"
        return Lowered(name, *self._known[key], reads, writes)


def _check_size(node: Node) -> None:
    for value in node.outputs:
        if expr.upper(value.numel) >= 1 << 31:
            raise UnsupportedError(
                f"the tensor {value} may have over 2^31 elements; lower the inputs' bounds"
            )
