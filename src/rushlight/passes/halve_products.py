"""`precision="f16"`: the operands of matrix products become f16. Sums, norms and softmax stay in f32."""

from __future__ import annotations

from rushlight.core.dtypes import DType
from rushlight.ir import weights
from rushlight.ir.attention import Attention
from rushlight.ir.elementwise import cast
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.leaves import Constant
from rushlight.ir.matmul import Dequantize, Linear, Matmul
from rushlight.ir.movement import Pad
from rushlight.ir.views import View


def halve_products(graph: Graph) -> Graph:
    replacements: dict[Value, Value] = {}
    for node in graph.nodes():
        if isinstance(node.op, Attention):
            q, k, v, *mask = node.inputs
            replacements[node.outputs[0]] = node.op(q, _halved(k), _halved(v), *mask)
        if not isinstance(node.op, Linear | Matmul) or isinstance(node.inputs[1].op, Dequantize):
            continue
        a, b, *rest = node.inputs
        # What a fused norm is about to rescale may be beyond f16's range.
        replacements[node.outputs[0]] = node.op(a if rest else _halved(a), _halved(b), *rest)
    return substitute(graph, replacements)


def _halved(x: Value) -> Value:
    """Round beneath views and padding, which may repeat each element many times."""
    if x.dtype.bits <= 16 or not x.dtype.is_float:
        return x
    if isinstance(x.op, View | Pad):
        return x.op(*map(_halved, x.inputs))
    return weights.as_halves(x) if isinstance(x.op, Constant) else cast(x, DType.F16)
