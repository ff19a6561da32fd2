"""ExecuTorch's 4-bit weights."""

from __future__ import annotations

import numpy as np

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import ShapeError, UnsupportedError
from rushlight.core.expr import Size
from rushlight.ir import Constant, Value
from rushlight.ir.quantization import round_rows
from rushlight.ops.int8 import embedding_byte, with_bias
from rushlight.ops.quantization import stored_weight
from rushlight.ops.registry import lowers


@lowers("et_vk.linear_q4gsw")
def linear_q4gsw(x: Value, packed: Value, scales: Value, group: int, bias: Value | None = None) -> Value:
    """The exporter pads K to a multiple of 8, and the scales `[K / group, N]` and the bias to one of 4."""
    rows = packed.shape[0]
    if group < 1 or scales.rank != 2 or not expr.provably_le(rows, scales.shape[1]):
        raise ShapeError(f"the scales {scales} do not fit the 4-bit weight {packed}")
    by_row = ir.transpose(ir.narrow(scales, 1, 0, rows))
    weight = stored_weight(int4_codes(packed, x.shape[-1], low_first=True), by_row, group)
    return with_bias(ir.linear(x, weight), bias, -1)


@lowers("et_vk.linear_dq8ca_q4gsw")
def linear_dq8ca_q4gsw(
    x: Value,
    scale: Value,
    zero: Value,
    packed: Value,
    _sums: Value,
    scales: Value,
    group: int,
    bias: Value | None = None,
) -> Value:
    """8da4w: each row of `x` is rounded to int8 codes, whose values meet the 4-bit weight."""
    return linear_q4gsw(round_rows(x, scale, zero), packed, scales, group, bias)


@lowers("et_vk.linear_qcs4w")
def linear_qcs4w(x: Value, packed: Value, scales: Value) -> Value:
    codes = int4_codes(packed, x.shape[-1], low_first=False)
    return ir.linear(x, stored_weight(codes, ir.unsqueeze(scales, 1), expr.upper(codes.shape[1])))


@lowers("et_vk.embedding_q4gsw")
def embedding_q4gsw(
    packed: Value, scales: Value, _group: int, indices: Value, low_first: bool = False
) -> Value:
    return embedding_byte(int4_codes(packed, low_first=low_first), scales, None, -8, 7, indices)


@lowers("quantized_decomposed.embedding_4bit", "quantized_decomposed.embedding_4bit.dtype")
def embedding_4bit(
    packed: Value, scales: Value, zeros: Value | None, low: int, high: int, indices: Value, *_: object
) -> Value:
    return embedding_byte(int4_codes(packed, low_first=False), scales, zeros, low, high, indices)


def int4_codes(packed: Value, columns: Size | None = None, *, low_first: bool) -> Value:
    """The codes in bytes `[N, K / 2]`, less any padding after `columns`."""
    stored = packed.op
    if not isinstance(stored, Constant) or packed.dtype.bits != 8 or packed.rank != 2:
        raise UnsupportedError(f"a 4-bit weight must be a constant matrix of bytes, not {packed}")

    def read() -> Array:
        data = stored.read().view(np.uint8)
        return data if low_first else (data >> 4) | (data << 4)

    key, width = stored.key if low_first else f"{stored.key} swapped", 2 * stored.shape[1]
    codes = Constant(key, (stored.shape[0], width), DType.I4, read)()
    return codes if columns is None else ir.narrow(codes, 1, 0, min(expr.upper(columns), width))
