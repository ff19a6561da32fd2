"""Rotate-half RoPE that a model spells out becomes one op, which can then join the writes to a KV cache."""

from __future__ import annotations

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir.attention import Rope
from rushlight.ir.elementwise import is_map
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.movement import Concat
from rushlight.ir.views import layout, narrow
from rushlight.passes.patterns import either_way, is_position_table, position_table, with_number


def recognize_rope(graph: Graph) -> Graph:
    values = (node.outputs[0] for node in graph.nodes())
    return substitute(graph, {x: rotated for x in values if (rotated := _rope(x))})


def _rope(value: Value) -> Value | None:
    """`x * cos + cat(-second half, first half) * sin` on `[B, S, H, D]`, with tables of positions alone."""
    if not (is_map(value, "add") and value.rank == 4 and value.dtype is DType.F32):
        return None
    for straight, crossed in either_way(value, "add"):
        for x, cos in either_way(straight, "mul"):
            for turned, sin in either_way(crossed, "mul"):
                fits = x.type == turned.type == value.type and all(map(is_position_table, (cos, sin)))
                if fits and _is_turned(turned, x):
                    return Rope(interleaved=False)(x, position_table(cos), position_table(sin))
    return None


def _is_turned(turned: Value, x: Value) -> bool:
    if turned.op != Concat(3) or len(turned.inputs) != 2 or not expr.divides(2, x.shape[3]):
        return False
    half = x.shape[3] // 2
    negated, first = with_number(turned.inputs[0], "mul"), turned.inputs[1]
    if negated is None or negated[1] != -1:
        return False
    return [layout(first), layout(negated[0])] == [layout(narrow(x, 3, start, half)) for start in (0, half)]
