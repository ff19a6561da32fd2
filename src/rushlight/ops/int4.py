"""ExecuTorch's 4-bit weights."""

from __future__ import annotations

import numpy as np

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import ShapeError, UnsupportedError
from rushlight.core.expr import Size
from rushlight.ir import Constant, Value
from rushlight.ir.leaves import Fill
from rushlight.ir.reference import evaluate
from rushlight.ir.views import layout
from rushlight.ops.registry import lowers


@lowers("et_vk.linear_q4gsw")
def linear_q4gsw(x: Value, packed: Value, scales: Value, group: int, bias: Value | None = None) -> Value:
    """The exporter pads K to a multiple of 8, and the scales `[K / group, N]` and the bias to one of 4."""
    rows = packed.shape[0]
    if group < 1 or not expr.provably_le(rows, scales.shape[1]):
        raise ShapeError(f"the scales {scales} do not fit the 4-bit weight {packed}")
    columns = expr.minimum(expr.upper(x.shape[-1]), 2 * packed.shape[1])
    by_row = ir.transpose(ir.narrow(scales, 1, 0, rows))
    product = ir.linear(x, int4_weight(packed, by_row, group, columns, low_first=True))
    return product if bias is None else product + ir.narrow(bias, 0, 0, expr.minimum(rows, bias.shape[0]))


@lowers("et_vk.embedding_q4gsw")
def embedding_q4gsw(
    packed: Value, scales: Value, group: int, indices: Value, low_first: bool = False
) -> Value:
    return ir.take(int4_weight(packed, scales, group, 2 * packed.shape[1], low_first=low_first), indices)


def int4_weight(packed: Value, scales: Value, group: int, columns: Size, *, low_first: bool) -> Value:
    """A weight from bytes `[N, K / 2]` and scales `[N, K / group]`. `low_first` is the nibbles' order."""
    stored = packed.op
    if not isinstance(stored, Constant) or packed.dtype.bits != 8 or packed.rank != 2:
        raise UnsupportedError(f"a 4-bit weight must be a constant matrix of bytes, not {packed}")

    def read() -> Array:
        data = stored.read().view(np.uint8)
        return data if low_first else (data >> 4) | (data << 4)

    key = stored.key if low_first else f"{stored.key} swapped"
    codes = Constant(key, (stored.shape[0], 2 * stored.shape[1]), DType.I4, read)()
    return ir.dequantize(ir.narrow(codes, 1, 0, columns), _compact(scales), group)


def _compact(scales: Value) -> Value:
    """Constant scales in row-major order, as f16 if that loses nothing."""
    if not isinstance(layout(scales)[0].op, Constant | Fill):
        raise UnsupportedError("the scales of a 4-bit weight must be constants")
    [exact] = evaluate([scales], {}, expr.upper)
    with np.errstate(over="ignore"):
        halves = exact.astype(np.float16)
    return ir.constant(halves if np.array_equal(halves, exact) else np.ascontiguousarray(exact))
