"""Attention drops a mask that is empty or merely causal, and reads repeated key heads from their one copy."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import numpy as np

from rushlight.core import expr
from rushlight.ir.attention import Attention
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.leaves import as_number
from rushlight.ir.views import View, layout, move_axis, narrow, select, unreshaped
from rushlight.passes.compose_views import composed
from rushlight.passes.masks import HIDDEN, fixed, unrepeated


def simplify_attention(graph: Graph) -> Graph:
    replacements: dict[Value, Value] = {}
    without_mask = cache(_without_mask)  # The layers of a model share their mask.
    for node in graph.nodes():
        if not isinstance(op := node.op, Attention):
            continue
        q, k, v, *masks = node.inputs
        keys, values = _distinct_heads(k), _distinct_heads(v)
        if keys.shape[2] == values.shape[2] != k.shape[2]:
            k, v = keys, values
        if masks and (unmasked := without_mask(op, masks[0])):
            op, masks = unmasked, []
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


def _without_mask(op: Attention, mask: Value) -> Attention | None:
    if as_number(mask) == 0:
        return op
    if (array := fixed(unrepeated(mask))) is None:
        return None
    if not array.any():
        return op
    queries, keys = array.shape[2:]
    if op.causal_offset is None and (queries, keys) == mask.shape[2:] and queries <= keys:
        seen = np.tri(queries, keys, keys - queries, dtype=bool)
        if np.where(seen, array == 0, array <= HIDDEN).all():
            return replace(op, causal_offset=keys - queries)
    return None
