"""Computes only the rows that a lookup will take, as `narrow_rows` does for a slice.

A batch wants the logits of a few tokens alone, so its last layer works on those once the cache is written.
"""

from __future__ import annotations

from collections import Counter

from rushlight.core import expr
from rushlight.ir.elementwise import Map
from rushlight.ir.graph import Graph, Value, ancestors, substitute
from rushlight.ir.leaves import Fill
from rushlight.ir.matmul import Linear
from rushlight.ir.movement import Take
from rushlight.ir.paged_attention import PagedAttention
from rushlight.ir.reductions import Norm
from rushlight.ir.views import is_reshape, layout, narrow, reshape, strided


def take_rows_early(graph: Graph) -> Graph:
    uses = graph.use_counts()
    lookups = (node.outputs[0] for node in graph.nodes() if node.op == Take(checked=False))
    return substitute(graph, {x: early for x in lookups if (early := _taken_early(x, uses))})


def _taken_early(lookup: Value, uses: Counter[Value]) -> Value | None:
    table, rows = lookup.inputs
    count = table.shape[0]
    if rows.rank != 1 or not table.dtype.is_float or isinstance(count, int):
        return None
    # A value is computed on the taken rows alone if all of its readers are. Readers come first here.
    wanted, narrowed = Counter([table]), []
    for value in (node.outputs[0] for node in reversed(ancestors([table]))):
        if wanted[value] == uses[value] and (operands := _row_operands(value, count)):
            wanted.update(value.inputs[position] for position in operands)
            narrowed.append(value)
    if not any(isinstance(value.op, Linear) for value in narrowed):
        return None

    taken: dict[Value, Value] = {}

    def rows_of(x: Value) -> Value:
        """As a matrix."""
        shape = (rows.shape[0], x.numel // count)
        if x in taken:
            return reshape(taken[x], shape)
        base, view = layout(matrix := reshape(x, (count, shape[1])))
        if isinstance(base.op, Fill) or view.strides[0] == 0:
            return strided(base, shape, view.strides, view.offset)
        return lookup.op(matrix, rows)

    for value in reversed(narrowed):
        operands = _row_operands(value, count)
        inputs = [rows_of(x) if position in operands else x for position, x in enumerate(value.inputs)]
        taken[value] = _on_rows(value, inputs)
    return reshape(taken[table], lookup.shape)


def _row_operands(value: Value, count: expr.Size) -> tuple[int, ...]:
    """The operands of which each of a value's `count` rows needs only that row. Empty if it mixes rows."""
    if isinstance(value.op, Map) or is_reshape(value):
        return tuple(range(len(value.inputs)))
    if isinstance(value.op, Linear | Norm) and value.shape[0] == count:
        return (0,)
    # Attention has a query, a position and a lane for each row.
    return (0, 3, 4) if isinstance(value.op, PagedAttention) and value.shape[1] == count else ()


def _on_rows(value: Value, operands: list[Value]) -> Value:
    if is_reshape(value):
        return operands[0]
    if not isinstance(value.op, PagedAttention):
        return value.op(*operands)
    q, keys, values, positions, lanes, pages, segments, sinks = operands
    rows = q.shape[0]
    q = reshape(q, (1, rows, *value.inputs[0].shape[2:]))
    positions, lanes = reshape(positions, [rows]), reshape(lanes, [rows])
    return value.op(q, keys, values, positions, lanes, pages, narrow(segments, 0, 0, 0), sinks)
