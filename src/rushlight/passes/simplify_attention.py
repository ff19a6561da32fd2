"""Attention drops a mask that changes nothing, and reads repeated key heads from their one copy.

A mask that is causal stays a mask. The causal kernels skip later keys and values, so they would lose the NaN
that adding to a hidden score, or weighing a hidden value by zero, carries into the result.
"""

from __future__ import annotations

from functools import cache

from rushlight.core import expr
from rushlight.ir.attention import Attention
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.leaves import as_number
from rushlight.ir.views import View, layout, move_axis, narrow, select, unreshaped
from rushlight.passes.compose_views import composed
from rushlight.passes.masks import fixed, unrepeated


def simplify_attention(graph: Graph) -> Graph:
    replacements: dict[Value, Value] = {}
    is_zero = cache(_is_zero)  # The layers of a model share their mask.
    for node in graph.nodes():
        if not isinstance(op := node.op, Attention):
            continue
        q, k, v, *masks = node.inputs
        keys, values = _distinct_heads(k), _distinct_heads(v)
        if keys.shape[2] == values.shape[2] != k.shape[2]:
            k, v = keys, values
        while masks and is_zero(masks[-1]):
            masks.pop()
        if (q, k, v, *masks) != node.inputs:
            replacements[node.outputs[0]] = op(q, k, v, *masks)
    return substitute(graph, replacements)


def _distinct_heads(x: Value) -> Value:
    """Undoes `repeat_kv`, which broadcasts to `[B, G, copies, T, D]` and merges the second and third axes."""
    if layout(x)[1].strides[2] == 0:
        return narrow(x, 2, 0, 1)
    batch, length, heads, channels = x.shape
    copies = unreshaped(composed(move_axis(x, 2, 1)))
    if not (isinstance(copies.op, View) and copies.rank == 5 and copies.op.strides[2] == 0):
        return x
    groups = copies.shape[1]
    if copies.shape != (batch, groups, expr.exact_quotient(heads, groups), length, channels):
        return x
    return move_axis(select(copies, 2, 0), 1, 2)


def _is_zero(mask: Value) -> bool:
    return as_number(mask) == 0 or ((array := fixed(unrepeated(mask))) is not None and not array.any())
