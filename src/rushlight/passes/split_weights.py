"""Cuts a weight that exceeds the binding limit into runs of rows, for linear layers, experts and lookups."""

from __future__ import annotations

from dataclasses import replace

from rushlight.core import expr
from rushlight.core.errors import UnsupportedError
from rushlight.ir import weights
from rushlight.ir.elementwise import apply, where
from rushlight.ir.experts import GroupedLinear, expert_of_rows
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.matmul import Linear
from rushlight.ir.movement import Take, checked_index, concat, take
from rushlight.ir.views import reshape, unsqueeze


def split_weights(graph: Graph, binding_bytes: int) -> Graph:
    replacements: dict[Value, Value] = {}
    for node in graph.nodes():
        if isinstance(node.op, Linear) and not node.op.gated:  # A gated weight was stacked to fit.
            x, weight, *gain = node.inputs
            if shards := _shards(weight, binding_bytes):
                replacements[node.outputs[0]] = concat([node.op(x, w, *gain) for w in shards.values()], 1)
        elif isinstance(node.op, GroupedLinear) and _shards(node.inputs[1], binding_bytes):
            replacements[node.outputs[0]] = _by_experts(node.op, *node.inputs, binding_bytes=binding_bytes)
        elif isinstance(node.op, Take) and (shards := _shards(node.inputs[0], binding_bytes)):
            replacements[node.outputs[0]] = _take(node.inputs[0], shards, node.inputs[1])
    return substitute(graph, replacements)


def _shards(weight: Value, binding_bytes: int) -> dict[int, Value]:
    """The shards by their first rows. Empty if the weight needs no cutting, or cannot be cut."""
    if not weights.is_weight(weight):
        return {}
    count, most = expr.upper(weight.shape[0]), weights.rows_that_fit(weight, binding_bytes)
    if not 0 < most < count:
        return {}
    most -= most % 4 if most > 4 else 0  # Whole vec4s of results.
    return {start: weights.rows(weight, start, min(start + most, count)) for start in range(0, count, most)}


def _by_experts(op: GroupedLinear, x: Value, weight: Value, groups: Value, *, binding_bytes: int) -> Value:
    """Each shard holds whole experts, and computes their rows alone."""
    count, (to_next, to_up) = len(op.experts), op.strides
    matrix_rows = expr.upper(weight.shape[0]) // (count * op.halves)
    if not (most := weights.rows_that_fit(weight, binding_bytes) // (matrix_rows * op.halves)):
        raise UnsupportedError(
            f"one expert's weights exceed this device's largest buffer of {binding_bytes >> 20} MB; "
            "use a smaller quantisation"
        )
    result, owners = None, unsqueeze(expert_of_rows(groups, x.shape[0]), 1)
    for first in range(0, count, most):
        held = op.experts[first : first + most]
        starts = [first * to_next + half * to_up for half in range(1 if op.paired else op.halves)]
        runs = [
            weights.rows(weight, s * matrix_rows, (s + len(held) * to_next) * matrix_rows) for s in starts
        ]
        y = replace(op, experts=held)(x, weights.stack(runs), groups)
        result = y if result is None else where(owners < held.start, result, y)
    assert result is not None
    return result


def _take(table: Value, shards: dict[int, Value], positions: Value) -> Value:
    positions = checked_index(positions, table.shape[0])
    spread = reshape(positions, positions.shape + (1,) * (table.rank - 1))
    result = None
    for start, shard in shards.items():
        rows = take(shard, apply("minimum", apply("maximum", positions - start, 0), shard.shape[0] - 1))
        result = rows if result is None else where(spread < start, result, rows)
    assert result is not None
    return result
