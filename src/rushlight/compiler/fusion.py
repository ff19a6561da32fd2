"""Decides which values get a buffer. All others are computed inside the kernels that read them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from rushlight.compiler.in_place import is_given
from rushlight.core import expr
from rushlight.core.errors import UnsupportedError
from rushlight.core.time_limit import check_time
from rushlight.ir.control import Repeat
from rushlight.ir.elementwise import Map, is_widening
from rushlight.ir.graph import Graph, Node, Value
from rushlight.ir.matmul import Dequantize
from rushlight.ir.movement import Concat, Pad, Take
from rushlight.ir.views import View, is_reshape, unreshaped
from rushlight.kernels.registry import FAMILIES
from rushlight.kernels.scalars import may_fault

# Bounds the size of a shader, and the depth to which its generator recurses.
_MOST_INLINED = 96
_MOST_RECOMPUTED = 24
_MOST_BROADCAST = 4
_FAULT = "fault"


@dataclass(frozen=True)
class Group:
    """One step: the node whose kernel runs (None for the generated one), and the values that it stores."""

    anchor: Node | None
    results: tuple[Value, ...]


class _Access(NamedTuple):
    """One way in which a kernel reads a value."""

    reader: Node
    path: Hashable = ()
    """What lies between, if it moves elements. Empty means the very position that the reader stores."""
    repeats: bool = False


class _Cone(NamedTuple):
    """What computing a value inline takes: buffers to bind and nodes to emit."""

    buffers: frozenset[Hashable] = frozenset()
    nodes: frozenset[Node] = frozenset()


def fuse(graph: Graph, storage_buffers: int) -> list[Group]:
    """The steps, in an order in which they can run."""
    nodes = list(graph.nodes())
    stored = {unreshaped(value) for value in graph.roots}
    for node in nodes:
        stored.update(() if node.op.inlines else node.outputs)
        stored.update(node.inputs[position] for position in node.op.overwrites.values())
        stored.update(node.inputs if isinstance(node.op, Repeat) else ())
    while True:
        # Cuts that are forced before shared work is stored would mostly be needless, so they go into a copy.
        accesses = _store_shared_work(nodes, stored, _cones(nodes, set(stored), storage_buffers))
        count = len(stored)
        cones = _cones(nodes, stored, storage_buffers)
        if len(stored) == count:
            break

    kept = {unreshaped(value) for value in graph.roots}
    anchors: dict[Node, Node] = {}
    for node in nodes:
        value = node.outputs[0]
        if node.op.inlines or is_given(value) or node.op.overwrites or len(node.outputs) > 1 or value in kept:
            continue
        (reader, path, _), *others = accesses[value]
        if not others and not path and reader.op.inlines:
            epilogue = _inline_cone(reader, cones).buffers - {value}
            if len(epilogue | _operand_cone(node, cones).buffers) + _other_bindings(node) <= storage_buffers:
                anchors[reader] = node
    fused = set(anchors.values())
    return [
        Group(anchors.get(node, None if node.op.inlines else node), node.outputs)
        for node in nodes
        if node.outputs[0] in stored and node not in fused and not is_given(node.outputs[0])
    ]


def _store_shared_work(
    nodes: Sequence[Node], stored: set[Value], cones: dict[Value, _Cone]
) -> dict[Value, set[_Access]]:
    """Store each value that would otherwise be computed more than once. Returns how values are read."""
    accesses: defaultdict[Value, set[_Access]] = defaultdict(set)
    for node in reversed(nodes):
        check_time()
        value = node.outputs[0]
        if value not in stored and _is_worth_storing(value, accesses[value], cones[value]):
            stored.add(value)
        readers = [_Access(node)] if value in stored else accesses[value]
        for position, operand in enumerate(node.inputs):
            accesses[operand].update(_through(node, position, access) for access in readers)
    return accesses


def _is_worth_storing(value: Value, accesses: set[_Access], cone: _Cone) -> bool:
    reads = cone.buffers - {_FAULT}
    is_index_maths = len(cone.nodes) <= _MOST_RECOMPUTED and (not reads or _is_input_index(value, reads))
    if not isinstance(value.op, Map | Take | Pad | Concat) or is_widening(value) or is_index_maths:
        return False
    if len(accesses) != 1:
        return True
    [access] = accesses
    # A little arithmetic under a broadcast costs less than a dispatch. Padding is read in place, as a
    # convolution's patches are.
    is_cheap = access.reader.op.inlines and len(cone.nodes) <= _MOST_BROADCAST
    return access.repeats and not is_cheap and not isinstance(value.op, Pad)


def _is_input_index(value: Value, reads: frozenset[Hashable]) -> bool:
    """Whether it is a little arithmetic on given integers, as in finding a token's row in a split table."""
    given = all(isinstance(x, Value) and is_given(x) and x.dtype.is_integer for x in reads)
    return isinstance(value.op, Map | Take) and not value.dtype.is_float and given and len(reads) <= 2


def _through(node: Node, position: int, access: _Access) -> _Access:
    """How a read of `node` reads one of its operands."""
    op, result, operand = node.op, node.outputs[0], node.inputs[position]
    if isinstance(op, Map) or is_reshape(result):
        return access
    if not op.inlines:
        rereads = not isinstance(op, Repeat) and position < FAMILIES[type(op)].rereads
        return _Access(node, (position,), rereads)
    grows = isinstance(op, View | Take) and expr.upper(result.numel) > expr.upper(operand.numel)
    path = (hash((access.path, node, position)),)
    return _Access(access.reader, path, access.repeats or grows)


def _cones(nodes: Sequence[Node], stored: set[Value], storage_buffers: int) -> dict[Value, _Cone]:
    """Each value's cone, storing operands wherever a kernel would bind too many buffers or grow too long."""
    cones: dict[Value, _Cone] = {}
    for node in nodes:
        check_time()
        room = storage_buffers - _other_bindings(node)
        cone_of = _inline_cone if node.op.inlines else _operand_cone
        while len((cone := cone_of(node, cones)).buffers) > room or len(cone.nodes) > _MOST_INLINED:
            inlined = [x for x in node.inputs if _can_store(x, stored)]
            if not inlined:
                raise UnsupportedError(f"{node.op} needs more than {storage_buffers} storage buffers")
            largest = max(inlined, key=lambda x: (len(cones[x].buffers), len(cones[x].nodes)))
            source = _beneath_views(largest, stored)
            alike = {x for x in inlined if _beneath_views(x, stored) is source}
            if len(alike) == 1 or not _can_store(source, stored):
                source, alike = largest, {largest}
            stored.add(source)  # Views of one value share its binding, where each would need its own.
            cones.update(dict.fromkeys([source, *alike], _Cone(frozenset([source]))))
        for value in node.outputs:
            cones[value] = _Cone(frozenset([value])) if value in stored else cone
    return cones


def _can_store(value: Value, stored: set[Value]) -> bool:
    return value not in stored and not isinstance(value.op, Dequantize)


def _beneath_views(value: Value, stored: set[Value]) -> Value:
    while isinstance(value.op, View) and value not in stored:
        value = value.inputs[0]
    return value


def _union(cones: Iterable[_Cone]) -> _Cone:
    buffers, nodes = zip(_Cone(), *cones, strict=True)
    return _Cone(frozenset().union(*buffers), frozenset().union(*nodes))


def _operand_cone(node: Node, cones: dict[Value, _Cone]) -> _Cone:
    unread = range(len(node.inputs)) if isinstance(node.op, Repeat) else node.op.overwrites.values()
    return _union(cones[x] for position, x in enumerate(node.inputs) if position not in unread)


def _inline_cone(node: Node, cones: dict[Value, _Cone]) -> _Cone:
    buffers, nodes = _operand_cone(node, cones)
    return _Cone(buffers | {_FAULT} if may_fault(node) else buffers, nodes | {node})


def _other_bindings(node: Node) -> int:
    if isinstance(node.op, Repeat):  # It is no kernel.
        return 0
    family = FAMILIES.get(type(node.op))
    return len(node.outputs) + (family.spare_bindings if family else 0)
