"""RoPE on neighbouring pairs of channels, spelled out as complex multiplication, becomes one op."""

from __future__ import annotations

from itertools import product

from rushlight.core.dtypes import DType
from rushlight.ir.attention import Rope, per_channel
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.movement import Concat
from rushlight.ir.views import layout, reshape, strided, unreshaped
from rushlight.passes.patterns import either_way, is_position_table, operands, position_table


def recognize_paired_rope(graph: Graph) -> Graph:
    values = (node.outputs[0] for node in graph.nodes())
    return substitute(graph, {x: rotated for x in values if (rotated := _rope(x))})


def _rope(value: Value) -> Value | None:
    """`stack([even * cos - odd * sin, even * sin + odd * cos], -1)` on `[B, S, H, D / 2]`."""
    if value.op != Concat(4) or value.shape[4:] != (2,) or len(value.inputs) != 2:
        return None
    real, imaginary = map(unreshaped, value.inputs)
    if not (terms := operands(real, "sub")):
        return None
    crossed = {frozenset(operands(term, "mul")) for term in operands(imaginary, "add")}
    for (even, cos), (odd, sin) in product(*(either_way(term, "mul") for term in terms)):
        fits = all(x.type == (value.shape[:4], DType.F32) for x in (real, imaginary, even, odd, cos, sin))
        is_rotation = fits and crossed == {frozenset((even, sin)), frozenset((odd, cos))}
        if is_rotation and all(map(is_position_table, (cos, sin))) and (x := _interleaved(even, odd)):
            tables = (per_channel(position_table(t), interleaved=True) for t in (cos, sin))
            return reshape(Rope(interleaved=True)(x, *tables), value.shape)
    return None


def _interleaved(even: Value, odd: Value) -> Value | None:
    """The tensor whose even and odd channels those are."""
    (base, first), (other, second) = layout(even), layout(odd)
    *outer, stride = first.strides
    are_neighbours = stride == 2 and second.offset - first.offset == 1
    if base is not other or first.strides != second.strides or not are_neighbours:
        return None
    return strided(base, (*even.shape[:3], 2 * even.shape[3]), (*outer, 1), first.offset)
