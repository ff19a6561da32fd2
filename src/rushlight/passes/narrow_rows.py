"""Computes only the rows that are used.

An LLM's logits need the last token alone, so its final layer works on one row after the cache is written.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from rushlight.core import expr
from rushlight.core.expr import Size
from rushlight.ir.attention import Attention
from rushlight.ir.elementwise import Map
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.matmul import Linear
from rushlight.ir.quantization import RoundRows
from rushlight.ir.reductions import Norm
from rushlight.ir.views import View, dense_strides, reshape, strided


class Window(NamedTuple):
    """A run of a value's elements in row-major order."""

    start: Size
    length: Size


def narrow_rows(graph: Graph) -> Graph:
    nodes = list(graph.nodes())
    wanted: defaultdict[Value, set[Window | None]] = defaultdict(set)
    for value in graph.roots:
        wanted[value].add(None)
    narrowed: dict[Value, tuple[Window, list[Window | None]]] = {}
    for node in reversed(nodes):
        value = node.outputs[0]
        window = next(iter(wanted[value])) if len(wanted[value]) == 1 else None
        if window is None and _is_slice(value):
            window = Window(0, value.numel)
        needs = _operand_windows(value, window) if window else None
        if window and needs:
            narrowed[value] = window, needs
        for operand, need in zip(node.inputs, needs or [None] * len(node.inputs), strict=True):
            wanted[operand].add(need)

    runs: dict[Value, Value] = {}
    replacements: dict[Value, Value] = {}
    for value in (node.outputs[0] for node in nodes if node.outputs[0] in narrowed):
        window, needs = narrowed[value]
        operands = [_part(x, need, narrowed, runs) for x, need in zip(value.inputs, needs, strict=True)]
        runs[value] = reshape(_on_window(value, window, operands), (window.length,))
        if _is_slice(value) and window.length == value.numel and value.inputs[0] in runs:
            replacements[value] = reshape(runs[value], value.shape)
    return substitute(graph, replacements)


def _is_slice(value: Value) -> bool:
    return isinstance(value.op, View) and value.op.is_dense and value.numel != value.inputs[0].numel


def _part(
    x: Value,
    need: Window | None,
    narrowed: dict[Value, tuple[Window, list[Window | None]]],
    runs: dict[Value, Value],
) -> Value:
    if need is None:
        return x
    if x in runs and narrowed[x][0] == need:
        return runs[x]
    return strided(x, (need.length,), dense_strides((need.length,)), need.start)


def _rows(window: Window, width: Size) -> Window | None:
    start, count = (expr.exact_quotient(size, width) for size in window)
    return None if start is None or count is None else Window(start, count)


def _operand_windows(value: Value, window: Window) -> list[Window | None] | None:
    """What `window` of a value needs of each operand (None for all of it), or None if it cannot be had."""
    op, operands = value.op, value.inputs
    if isinstance(op, Map):
        return [window] * len(operands)
    if isinstance(op, View) and op.is_dense:
        return [Window(op.offset + window.start, window.length)]
    if isinstance(op, Linear | Norm | RoundRows):
        axes = 1
    elif isinstance(op, Attention) and value.shape[0] == 1 and len(operands) == 3:
        axes = 2
    else:
        return None
    if (rows := _rows(window, expr.product(value.shape[axes:]))) is None:
        return None
    width = expr.product(operands[0].shape[axes:])
    return [Window(rows.start * width, rows.length * width), *[None] * (len(operands) - 1)]


def _on_window(value: Value, window: Window, operands: list[Value]) -> Value:
    op = value.op
    if isinstance(op, View):
        return operands[0]
    if isinstance(op, Map):
        return op(*operands)
    axes = 2 if isinstance(op, Attention) else 1
    rows = _rows(window, expr.product(value.shape[axes:]))
    assert rows is not None
    if isinstance(op, Attention) and op.causal_offset is not None:
        op = replace(op, causal_offset=op.causal_offset + rows.start)
    shape = (*value.shape[: axes - 1], rows.length, *value.inputs[0].shape[axes:])
    return op(reshape(operands[0], shape), *operands[1:])
