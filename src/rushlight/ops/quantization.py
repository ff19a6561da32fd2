"""The quantising ops of PyTorch and torchao, with a scale and a zero point for each block of a tensor."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import Array, DType, pack_int4
from rushlight.core.errors import ShapeError, UnsupportedError
from rushlight.core.expr import Size
from rushlight.ir import Constant, Operand, Value
from rushlight.ir.leaves import Fill
from rushlight.ir.quantization import (
    INT8_RANGE,
    FitCodes,
    clamp,
    decode,
    encode,
    extremes,
    fit_codes,
    in_steps,
)
from rushlight.ir.reference import computed
from rushlight.ir.views import layout, unreshaped
from rushlight.ops.registry import lowers

# A few bytes of a file can declare a vast tensor of repeats, which the host must not spell out.
_MOST_REPEATED = 1 << 14


def stored_weight(codes: Value, scales: Value, group: int) -> Value:
    """`codes [N, K]` times `scales [N, K / group]`, in the form that products and lookups read in place."""
    exact = _constant_array(scales)
    if exact is None:
        return ir.dequantize(codes, ir.widen(scales), group)
    with np.errstate(over="ignore"):
        halves = exact.astype(np.float16)
    compact = halves if np.array_equal(halves, exact) else np.ascontiguousarray(exact, np.float32)
    return ir.dequantize(codes, ir.constant(compact), group)


def is_zero(zero: Value | None) -> bool:
    array = np.zeros(()) if zero is None else _constant_array(zero)
    return array is not None and not array.any()


@lowers("quantized_decomposed.quantize_per_tensor", "quantized_decomposed.quantize_per_tensor.tensor")
def quantize_per_tensor(x: Value, scale: Operand, zero: Operand, low: int, high: int, *_: object) -> Value:
    return encode(x, _scalar(scale), _scalar(zero), low, high)


@lowers("quantized_decomposed.dequantize_per_tensor", "quantized_decomposed.dequantize_per_tensor.tensor")
def dequantize_per_tensor(codes: Value, scale: Operand, zero: Operand, *_: object) -> Value:
    return decode(codes, _scalar(scale), _scalar(zero))


@lowers("quantized_decomposed.quantize_per_channel")
def quantize_per_channel(
    x: Value, scales: Value, zeros: Value, axis: int, low: int, high: int, *_: object
) -> Value:
    return _quantize_blocks(x, _channel_block(x, axis), scales, zeros, low, high)


@lowers("quantized_decomposed.dequantize_per_channel")
def dequantize_per_channel(codes: Value, scales: Value, zeros: Value | None, axis: int, *_: object) -> Value:
    return dequantize_affine(codes, _channel_block(codes, axis), scales, zeros)


@lowers("quantized_decomposed.quantize_per_token")
def quantize_per_token(x: Value, scales: Value, zeros: Value, low: int, high: int, *_: object) -> Value:
    """Unlike the others, it rounds after adding the zero point."""
    return clamp(ir.apply("round", in_steps(x, scales) + zeros), low, high)


@lowers("quantized_decomposed.dequantize_per_token")
def dequantize_per_token(codes: Value, scales: Value, zeros: Value, *_: object) -> Value:
    return decode(codes, scales, zeros)


@lowers("quantized_decomposed.dequantize_per_channel_group")
def dequantize_per_channel_group(
    codes: Value,
    scales: Value,
    zeros: Value | None,
    _low: int,
    _high: int,
    _dtype: object,
    group: int = 128,
    *_: object,
) -> Value:
    return dequantize_affine(codes, (1, expr.minimum(group, codes.shape[1])), scales, zeros)


@lowers("torchao.quantize_affine")
def quantize_affine(
    x: Value,
    block: Sequence[Size],
    scales: Value,
    zeros: Value | None,
    _dtype: object,
    low: int | None = None,
    high: int | None = None,
    *,
    dtype: DType,
) -> Value:
    fit = unreshaped(scales).op
    is_fitted_to_int8 = isinstance(fit, FitCodes) and (fit.low, fit.high) == INT8_RANGE
    if low is None and dtype is not DType.I8 and is_fitted_to_int8:
        raise UnsupportedError(f"the scales were chosen for int8, not {dtype}; pass quant_min and quant_max")
    return _quantize_blocks(x, block, scales, zeros, *_code_range(dtype, low, high))


@lowers("torchao.dequantize_affine")
def dequantize_affine(
    codes: Value,
    block: Sequence[Size],
    scales: Value,
    zeros: Value | None,
    _dtype: object = None,
    low: int | None = None,
    high: int | None = None,
    *_: object,
) -> Value:
    if low is not None and high is not None and low >= -8 and high <= 7:
        codes = _as_int4(codes)
    blocks, counts = _blocks(codes, block)
    is_weight = isinstance(codes.op, Constant) and codes.rank == 2 and block[0] == 1
    if is_weight and isinstance(block[1], int) and is_zero(zeros):
        return stored_weight(codes, ir.reshape(scales, counts[::2]), block[1])
    return ir.reshape(decode(blocks, ir.reshape(scales, counts), _per_block(zeros, counts)), codes.shape)


@lowers("torchao.choose_qparams_affine")
def choose_qparams_affine(
    x: Value,
    mapping: str,
    block: Sequence[Size],
    target: object,
    low: int | None = None,
    high: int | None = None,
    eps: float | None = None,
    _scale_dtype: object = None,
    _zero_dtype: object = None,
    keepdim: bool = False,
) -> list[Value]:
    # A delegate drops the target type. Its runtimes then take int8.
    low, high = _code_range(DType.I8 if target is None else target, low, high)
    eps = float(np.finfo(np.float16 if x.dtype is DType.F16 else np.float32).tiny) if eps is None else eps
    blocks, counts = _blocks(x, block)
    by_block = ir.permute(blocks, [*range(0, blocks.rank, 2), *range(1, blocks.rank, 2)])
    rows = ir.reshape(by_block, (expr.product(counts), expr.product(block)))
    if mapping == "ASYMMETRIC":
        scale, zero = fit_codes(rows, low, high, eps)
    else:
        scale = ir.apply("maximum", _symmetric_scale(rows, mapping, low, high), eps)
        zero = ir.full(scale.shape, int((high + low + 1) / 2), DType.I32)
    kept = [
        count for count, size in zip(counts[::2], block, strict=True) if keepdim or count != 1 or size == 1
    ]
    return [ir.reshape(value, kept) for value in (scale, zero)]


@lowers("quantized_decomposed.choose_qparams.tensor")
def choose_qparams(x: Value, low: int, high: int, eps: float, *_: object) -> list[Value]:
    return [ir.reshape(value, (1,)) for value in fit_codes(ir.reshape(x, (1, x.numel)), low, high, eps)]


@lowers("quantized_decomposed.choose_qparams_per_token_asymmetric")
def choose_qparams_per_token(x: Value, *_: object) -> list[Value]:
    """The zero point comes from whichever end of the range is nearer to 0, as in XNNPACK."""
    low, high = INT8_RANGE
    least, most = extremes(x)
    scale = ir.apply("maximum", (most - least) / (high - low), float(np.finfo(np.float32).eps))
    below, above = least / scale, most / scale
    zero = ir.where((low + below) + (high + above) > 0, low - below, high - above)
    return [scale, ir.apply("round", clamp(zero, low, high))]


def _as_int4(codes: Value) -> Value:
    """torchao keeps each 4-bit code of a weight in a byte."""
    stored = codes.op
    is_byte_matrix = codes.dtype is DType.I8 and codes.rank == 2
    if not isinstance(stored, Constant) or not is_byte_matrix or stored.shape[1] % 8:
        return codes

    def read() -> Array:
        array = stored.read()
        if array.min() < -8 or array.max() > 7:
            raise UnsupportedError(
                "a weight has codes outside its quant_min and quant_max; quantise it again"
            )
        return pack_int4(array)

    return Constant(f"{stored} packed", stored.shape, DType.I4, read)()


def _symmetric_scale(rows: Value, mapping: str, low: int, high: int) -> Value:
    least, most = extremes(rows)
    if mapping == "SYMMETRIC":
        return ir.apply("maximum", -least, most) / ((high - low) / 2)
    if mapping == "SYMMETRIC_NO_CLIPPING_ERR":
        return ir.apply("maximum", least / low, most / high)
    raise UnsupportedError(f"the mapping {mapping!r} is not known")


def _scalar(x: Operand) -> Operand:
    return ir.reshape(x, ()) if isinstance(x, Value) else x


def _constant_array(x: Value) -> Array | None:
    base = layout(x)[0]
    if not isinstance(base.op, Constant | Fill) or not all(isinstance(size, int) for size in x.shape):
        return None
    stored = expr.upper(base.numel) if isinstance(base.op, Constant) else 0
    return computed(x) if expr.upper(x.numel) <= max(stored, _MOST_REPEATED) else None


def _code_range(dtype: object, low: int | None, high: int | None) -> tuple[int, int]:
    if low is not None and high is not None:
        return low, high
    if not (isinstance(dtype, DType) and dtype.is_integer):
        raise UnsupportedError("the range of the codes is not known; pass quant_min and quant_max")
    limits = np.iinfo(dtype.numpy)
    return int(limits.min) if low is None else low, int(limits.max) if high is None else high


def _channel_block(x: Value, axis: int) -> list[Size]:
    return [1 if other == ir.axis_of(x, axis) else size for other, size in enumerate(x.shape)]


def _blocks(x: Value, block: Sequence[Size]) -> tuple[Value, list[Size]]:
    """`x` with each axis split into a count of blocks and a block, and the shape of one number a block."""
    if len(block) != x.rank:
        raise ShapeError(f"{x} cannot be cut into blocks of {list(block)}")
    pairs = [(size // part, part) for size, part in zip(x.shape, block, strict=True)]
    return ir.reshape(x, [size for pair in pairs for size in pair]), [s for n, _ in pairs for s in (n, 1)]


def _per_block(zeros: Value | None, counts: Sequence[Size]) -> Operand:
    return 0 if zeros is None or zeros.numel == 0 else ir.reshape(zeros, counts)


def _quantize_blocks(
    x: Value, block: Sequence[Size], scales: Value, zeros: Value | None, low: int, high: int
) -> Value:
    blocks, counts = _blocks(x, block)
    codes = encode(blocks, ir.reshape(scales, counts), _per_block(zeros, counts), low, high)
    return ir.reshape(codes, x.shape)
