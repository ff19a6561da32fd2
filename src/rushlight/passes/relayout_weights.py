"""Stores a linear layer's weight in the order in which its kernels read it."""

from __future__ import annotations

from functools import partial

from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.leaves import Constant
from rushlight.ir.matmul import Linear
from rushlight.ir.views import View


def relayout_weights(graph: Graph) -> Graph:
    uses = graph.use_counts()
    replacements: dict[Value, Value] = {}
    for node in graph.nodes():
        if not isinstance(node.op, Linear) or not isinstance(view := node.inputs[1].op, View):
            continue
        weight = node.inputs[1]
        [base] = weight.inputs
        static = all(isinstance(size, int) for size in (*view.shape, *view.strides, view.offset))
        if not (isinstance(base.op, Constant) and static and weight.numel == base.numel):
            continue
        if uses[base] == 1 and base.dtype is not DType.I4:  # Otherwise the device would hold it twice.
            key, shape = f"{base.op.key} through {view}", tuple(map(expr.upper, view.shape))
            replacements[weight] = Constant(key, shape, base.dtype, partial(_read, base.op, view))()
    return substitute(graph, replacements)


def _read(constant: Constant, view: View) -> Array:
    return view.evaluate(expr.upper, constant.array())
