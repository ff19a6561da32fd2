"""ExecuTorch's 8-bit weights, alone or with activations that are int8 at a fixed scale (q8ta).

Codes are multiplied and summed as f32, and scaled afterwards. Each product is exact, and so is a sum
below 2^24; a larger one is rounded as its conversion to a float would round it anyway.
"""

from __future__ import annotations

from collections.abc import Sequence

from rushlight import ir
from rushlight.core import expr
from rushlight.core.errors import ShapeError, UnsupportedError
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ir.quantization import INT8_RANGE, decode, encode
from rushlight.ops.convolution import convolution
from rushlight.ops.quantization import dequantize_affine, is_zero, stored_weight
from rushlight.ops.registry import lowers
from rushlight.ops.resampling import pixel_shuffle
from rushlight.ops.windows import along


@lowers("aten._weight_int8pack_mm")
def weight_int8pack_mm(x: Value, codes: Value, scales: Value) -> Value:
    return ir.linear(x, stored_weight(codes, ir.unsqueeze(scales, 1), expr.upper(codes.shape[1])))


@lowers("quantized_decomposed.embedding_byte", "quantized_decomposed.embedding_byte.dtype")
def embedding_byte(
    codes: Value, scales: Value, zeros: Value | None, _low: int, _high: int, indices: Value, *_: object
) -> Value:
    scales = ir.reshape(scales, (codes.shape[0], -1))
    group = expr.upper(codes.shape[1] // scales.shape[1])
    if zeros is None or is_zero(zeros):
        return ir.take(stored_weight(codes, scales, group), indices)
    rows, scales, zeros = (ir.take(x, indices) for x in (codes, scales, ir.reshape(zeros, scales.shape)))
    return dequantize_affine(rows, (*[1] * indices.rank, group), scales, zeros)


@lowers("et_vk.linear_q8ta_q8csw")
def linear_q8ta_q8csw(
    x: Value, scale: float, zero: int, codes: Value, _sums: Value, scales: Value, bias: Value | None = None
) -> Value:
    x = encode(x, scale, zero, *INT8_RANGE) if x.dtype.is_float else x
    return _rescaled(ir.linear(_centred(x, zero), codes), scale, scales, bias, -1)


@lowers("et_vk.q8ta_linear", "et_vk.q8ta_linear_gemv")
def q8ta_linear(
    x: Value,
    scale: float,
    zero: int,
    codes: Value,
    sums: Value,
    scales: Value,
    out_scale: float,
    out_zero: int,
    bias: Value | None = None,
    activation: str = "none",
) -> Value:
    y = linear_q8ta_q8csw(x, scale, zero, codes, sums, scales, bias)
    return _requantized(y, activation, out_scale, out_zero)


@lowers("et_vk.q8ta_conv2d", "et_vk.q8ta_conv2d_pw", "et_vk.q8ta_conv2d_dw")
def q8ta_conv2d(
    x: Value,
    scale: float,
    zero: int,
    codes: Value,
    _sums: Value,
    scales: Value,
    out_scale: float,
    out_zero: int,
    bias: Value | None,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str,
) -> Value:
    if codes.rank == 3:  # A depthwise weight is `[H, W, OC]`.
        weight = ir.unsqueeze(ir.move_axis(codes, 2, 0), 1)
    else:
        filters = ir.move_axis(_filters(codes, x.shape[1], kernel, groups), -1, 2)
        weight = ir.reshape(filters, (codes.shape[0], *filters.shape[2:]))
    sums = convolution(_centred(x, zero), weight, None, stride, padding, dilation, False, (), groups)
    return _requantized(_rescaled(sums, scale, scales, bias, 1), activation, out_scale, out_zero)


@lowers("et_vk.q8ta_conv2d_transposed")
def q8ta_conv2d_transposed(
    x: Value,
    scale: float,
    zero: int,
    codes: Value,
    _sums: Value,
    scales: Value,
    out_scale: float,
    out_zero: int,
    bias: Value | None,
    kernel: Sequence[int],
    stride: Sequence[int],
    padding: Sequence[int],
    output_padding: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    activation: str,
) -> Value:
    filters = ir.move_axis(_filters(codes, x.shape[1], kernel, groups), -1, 1)
    weight = ir.reshape(filters, (x.shape[1], *filters.shape[2:]))
    sums = convolution(
        _centred(x, zero), weight, None, stride, padding, dilation, True, output_padding, groups
    )
    return _requantized(_rescaled(sums, scale, scales, bias, 1), activation, out_scale, out_zero)


@lowers("et_vk.q8ta_add")
def q8ta_add(
    a: Value,
    b: Value,
    a_scale: float,
    a_zero: int,
    b_scale: float,
    b_zero: int,
    out_scale: float,
    out_zero: int,
    alpha: float,
) -> Value:
    total = decode(a, a_scale, a_zero) + decode(b, b_scale, b_zero) * alpha
    return _requantized(total, "none", out_scale, out_zero)


@lowers("et_vk.q8ta_relu")
def q8ta_relu(x: Value, scale: float, zero: int, out_scale: float, out_zero: int) -> Value:
    return _requantized(decode(x, scale, zero), "relu", out_scale, out_zero)


@lowers("et_vk.q8ta_pixel_shuffle")
def q8ta_pixel_shuffle(
    x: Value, scale: float, zero: int, inverse: float, out_zero: int, factor: int
) -> Value:
    return _requantized(decode(pixel_shuffle(x, factor), scale, zero), "none", 1 / inverse, out_zero)


def with_bias(y: Value, bias: Value | None, axis: int) -> Value:
    return y if bias is None else y + _per_channel(bias, y, axis)


def _per_channel(vector: Value, y: Value, axis: int) -> Value:
    """One number for each channel of `y`, without the padding that the exporter adds."""
    axis = ir.axis_of(y, axis)
    return along(ir.narrow(vector, 0, 0, expr.minimum(y.shape[axis], vector.shape[0])), [axis], y.rank)


def _centred(codes: Value, zero: int) -> Value:
    return ir.widen(codes) - zero


def _rescaled(sums: Value, scale: float, scales: Value, bias: Value | None, axis: int) -> Value:
    return with_bias(sums * _per_channel(ir.widen(scales) * scale, sums, axis), bias, axis)


def _requantized(y: Value, activation: str, scale: float, zero: int) -> Value:
    if activation not in ("none", "relu"):
        raise UnsupportedError(f"the activation {activation!r} is not known")
    return encode(ir.apply("maximum", y, 0) if activation == "relu" else y, scale, zero, *INT8_RANGE)


def _filters(codes: Value, channels: Size, kernel: Sequence[int], groups: int) -> Value:
    """`[groups, outputs, height, width, inputs]`, from one padded row for each output channel."""
    outputs, inputs = codes.shape[0] // groups, channels // groups
    depth = inputs * expr.product(kernel)
    if not expr.provably_le(depth, codes.shape[1]):
        raise ShapeError(f"the weight {codes} is too small for {inputs} channels and the kernel {kernel}")
    return ir.reshape(ir.narrow(codes, 1, 0, depth), (groups, outputs, *kernel, inputs))
