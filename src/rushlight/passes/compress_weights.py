"""`weights=`: the float weights of products and embeddings are stored in fewer bits."""

from __future__ import annotations

from functools import partial

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import UnsupportedError
from rushlight.ir import weights
from rushlight.ir.elementwise import cast
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.leaves import Constant
from rushlight.ir.matmul import Linear, Matmul, dequantize
from rushlight.ir.movement import Take
from rushlight.ir.views import layout
from rushlight.quant import BLOCK
from rushlight.quant.grouped import quantize

# A smaller table saves little, and is often no weight at all, but positions or a list of values.
_LEAST_TABLE = 1 << 20
# Quantising takes several times its rows' size in temporaries.
_CHUNK = 1 << 20


def compress_weights(graph: Graph, dtype: DType) -> Graph:
    """`dtype` is f16, int8 or int4. What does not fit whole blocks, as a convolution's weight, gets f16."""
    nodes = list(graph.nodes())
    matrices = {node.inputs[1] for node in nodes if isinstance(node.op, Linear)}
    replacements: dict[Value, Value] = {}
    for node in nodes:
        result, operands = node.outputs[0], list(node.inputs)
        if isinstance(node.op, Linear):
            operands[1] = _compressed(operands[1], dtype)
        elif isinstance(node.op, Take) and (operands[0] in matrices or _is_large_table(operands[0])):
            operands[0] = _compressed(operands[0], dtype)
        elif isinstance(node.op, Matmul):
            operands = [_compressed(x, DType.F16) for x in operands]
        if operands != list(node.inputs):
            replacements[result] = cast(node.op(*operands), result.dtype)
    return substitute(graph, replacements)


def _is_large_table(x: Value) -> bool:
    return isinstance(x.numel, int) and x.numel >= _LEAST_TABLE and x.rank == 2 and x.numel != x.shape[0]


def _compressed(weight: Value, dtype: DType) -> Value:
    base, view = layout(weight)
    if not isinstance(base.op, Constant) or not base.dtype.is_float:
        return weight
    if dtype is not DType.F16 and (view.is_dense and weight.rank == 2 and weight.numel == base.numel):
        rows, columns = weight.shape
        if isinstance(rows, int) and isinstance(columns, int) and columns % BLOCK == 0:
            return _quantized(base.op, rows, columns, dtype)
    return weight if base.dtype.bits <= 16 else view.rebuild(weights.as_halves(base))[0]


def _quantized(weight: Constant, rows: int, columns: int, dtype: DType) -> Value:
    unread: dict[str, Array] = {}

    def read(plane: str) -> Array:
        """One pass makes both planes, and each is kept only until it is read."""
        if (array := unread.pop(plane, None)) is None:
            planes = dict(zip(("codes", "scales"), _quantize(weight, dtype), strict=True))
            array = planes.pop(plane)
            unread.update(planes)
        return array

    key = f"{weight} as {dtype}"
    codes = Constant(f"{key} codes", (rows, columns), dtype, partial(read, "codes"))()
    scales = Constant(f"{key} scales", (rows, columns // BLOCK), DType.F16, partial(read, "scales"))()
    return dequantize(codes, scales, BLOCK)


def _quantize(weight: Constant, dtype: DType) -> tuple[Array, Array]:
    flat = weight.read().reshape(-1)
    parts = [quantize(flat[at : at + _CHUNK].astype(np.float32), dtype) for at in range(0, flat.size, _CHUNK)]
    codes, scales = map(np.concatenate, zip(*parts, strict=True))
    if not np.isfinite(scales).all():
        raise UnsupportedError(
            f"a weight is too large for {dtype}'s scales, or not finite; leave out `weights`"
        )
    return codes, scales
