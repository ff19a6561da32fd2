"""XNNPACK's node types, on tensors of real values. They have a table of their own, since no ATen op is one.

A function takes a node's inputs by position and its options by name.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any, NamedTuple

from rushlight import ir
from rushlight.core.errors import UnsupportedError
from rushlight.ir import Value
from rushlight.ops import activations
from rushlight.ops.attention import scaled_dot_product_attention
from rushlight.ops.convolution import convolution
from rushlight.ops.linear import linear
from rushlight.ops.registry import lower
from rushlight.ops.resampling import upsample_linear
from rushlight.ops.shapes import narrow
from rushlight.ops.windows import Slide, slides, windows

TO_CHANNELS_FIRST = (0, 3, 1, 2)
TO_CHANNELS_LAST = (0, 2, 3, 1)


class Layout(Enum):
    """How a function wants its tensors of rank 4. XNNPACK keeps channels last, and ATen's lowerings first."""

    AS_STORED = auto()
    CHANNELS_FIRST = auto()
    EITHER = auto()
    """If channels come first, the options that name axes are reordered to match."""


class NodeType(NamedTuple):
    function: Callable[..., Value | list[Value]]
    layout: Layout
    moves_only: bool = False
    """Whether each element of the result is one of its operands'."""


def for_channels_first(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of a node that takes either layout, for operands whose channels come first."""
    reordered = dict(options)
    for name in options.keys() & {"before", "after", "starts", "shape"}:
        batch, height, width, channels = options[name]
        reordered[name] = batch, channels, height, width
    if "axis" in options:
        reordered["axis"] = TO_CHANNELS_LAST[options["axis"]]
    return reordered


def _fully_connected(x: Value, weight: Value, bias: Value | None = None, *, transposed: bool) -> Value:
    return linear(x, ir.transpose(weight) if transposed else weight, bias)


def _batch_matmul(a: Value, b: Value, *, transposed: bool) -> Value:
    return ir.matmul(a, ir.transpose(b) if transposed else b)


def _attention(q: Value, k: Value, v: Value, scale: Value, mask: Value | None = None) -> Value:
    """Keys and values with no axis of heads serve every head. Each channel of `q` has a scale."""
    k, v = (ir.unsqueeze(x, -3) if x.rank < q.rank else x for x in (k, v))
    return scaled_dot_product_attention(q * scale, k, v, mask, scale=1.0)


def _convolve(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    extra: Sequence[int],
) -> Value:
    top, right, bottom, left = padding
    padded = ir.pad(x, (0, 0, top, left), (0, 0, bottom, right))
    return convolution(padded, weight, bias, stride, (0, 0), dilation, False, extra, groups)


def _convolve_depthwise(x: Value, weight: Value, *bias: Value, **options: Any) -> Value:
    return _convolve(x, ir.move_axis(weight, 1, 0), *bias, **options)


def _convolve_transposed(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    *,
    padding: Sequence[int],
    stride: Sequence[int],
    dilation: Sequence[int],
    groups: int,
    extra: Sequence[int],
) -> Value:
    """The weight has a row for each output channel, where ATen's has one for each input channel."""
    outputs, inputs, *kernel = weight.shape
    swapped = ir.move_axis(ir.reshape(weight, (groups, outputs // groups, inputs, *kernel)), 1, 2)
    weight = ir.reshape(swapped, (groups * inputs, outputs // groups, *kernel))
    return convolution(x, weight, bias, stride, _even(padding), dilation, True, extra, groups)


def _max_pool(
    x: Value, *, padding: Sequence[int], kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]
) -> Value:
    """The exporter spells `ceil_mode` as more padding at the ends."""
    top, right, bottom, left = padding
    down, across = slides(kernel, stride, (top, left), dilation)
    axes = [down._replace(after=bottom), across._replace(after=right)]
    return ir.reduce("max", windows(x, axes, -math.inf), (2, 3))


def _argmax_pool(x: Value, *, padding: Sequence[int], kernel: Sequence[int]) -> list[Value]:
    """`max.dim`: each window's largest element, and its place in the window."""
    if any(padding) or min(kernel) != 1:
        raise UnsupportedError("its window must lie along one axis, with no padding")
    values = windows(x, [Slide(taps, taps, 1, 0, 0) for taps in kernel])
    return [ir.reduce(name, values, (2, 3)) for name in ("max", "argmax")]


def _average_pool(
    x: Value, *, padding: Sequence[int], kernel: Sequence[int], stride: Sequence[int], **_: object
) -> list[Value]:
    """Padding does not count towards an average."""
    return lower("aten.avg_pool2d", [x, kernel, stride, _even(padding), False, False], [x.dtype])


def _global_average_pool(x: Value, *, keep: bool) -> Value:
    return ir.mean(x, (2, 3), keep=keep)


def _resize(x: Value, *, size: Sequence[int], align_corners: bool) -> Value:
    return upsample_linear(x, size, align_corners, None)


def _even(padding: Sequence[int]) -> list[int]:
    top, right, bottom, left = padding
    if (top, left) != (bottom, right):
        raise UnsupportedError(f"its padding must be the same at both ends of an axis, but is {padding}")
    return [top, left]


def _reshape(x: Value, *, shape: Sequence[int]) -> Value:
    """0 stands for the size that is left over."""
    return ir.reshape(x, [size or -1 for size in shape])


def _slice(x: Value, *, starts: Sequence[int], shape: Sequence[int]) -> Value:
    for axis, start, size in zip(range(x.rank), starts, shape, strict=True):
        x = narrow(x, axis, start, size)
    return x


def _pad(x: Value, *, before: Sequence[int], after: Sequence[int], filler: float) -> Value:
    return ir.pad(x, before, after, filler)


def _unary(name: str, x: Value) -> Value:
    """Unlike `ir.apply`, this and the next fix the count of operands, which a damaged file may get wrong."""
    return ir.apply(name, x)


def _binary(name: str, a: Value, b: Value) -> Value:
    return ir.apply(name, a, b)


_UNARY = {
    "Abs": "abs",
    "Ceiling": "ceil",
    "Cos": "cos",
    "Exp": "exp",
    "Floor": "floor",
    "Log": "log",
    "ReciprocalSquareRoot": "rsqrt",
    "Sigmoid": "sigmoid",
    "Sin": "sin",
    "SquareRoot": "sqrt",
    "Tanh": "tanh",
}
_BINARY = {
    "Add": "add",
    "Div": "div",
    "Maximum": "maximum",
    "Minimum": "minimum",
    "Multiply": "mul",
    "Subtract": "sub",
}
_ELEMENTWISE: dict[str, Callable[..., Value]] = {
    **{kind: partial(_unary, name) for kind, name in _UNARY.items()},
    **{kind: partial(_binary, name) for kind, name in _BINARY.items()},
    "ApproxGelu": partial(activations.gelu, approximate="tanh"),
    "ELU": activations.elu,
    "Gelu": activations.gelu,
    "Hardswish": activations.hardswish,
    "LeakyReLU": activations.leaky_relu,
    "Negate": lambda x: -x,
    "PReLU": lambda x, slopes: ir.where(x > 0, x, x * slopes),
    "Square": lambda x: x * x,
    "StaticConstantPad": _pad,
}
_CONCATENATE = NodeType(lambda *parts, axis: ir.concat(parts, axis), Layout.EITHER, moves_only=True)

NODE_TYPES = {
    **{kind: NodeType(function, Layout.EITHER) for kind, function in _ELEMENTWISE.items()},
    # Any node's result is clamped to its bounds and converted to its declared type.
    **dict.fromkeys(("Clamp", "Convert", "Copy"), NodeType(lambda x: x, Layout.EITHER, moves_only=True)),
    **{f"Concatenate{count}": _CONCATENATE for count in range(2, 6)},
    "StaticSlice": NodeType(_slice, Layout.EITHER, moves_only=True),
    "StaticReshape": NodeType(_reshape, Layout.AS_STORED, moves_only=True),
    "StaticTranspose": NodeType(lambda x, order: ir.permute(x, order), Layout.AS_STORED, moves_only=True),
    "Softmax": NodeType(lambda x: ir.softmax(x, -1), Layout.AS_STORED),
    "FullyConnected": NodeType(_fully_connected, Layout.AS_STORED),
    "BatchMatrixMultiply": NodeType(_batch_matmul, Layout.AS_STORED),
    "ScaledDotProductAttention": NodeType(_attention, Layout.AS_STORED),
    "Conv2d": NodeType(_convolve, Layout.CHANNELS_FIRST),
    "DepthwiseConv2d": NodeType(_convolve_depthwise, Layout.CHANNELS_FIRST),
    "ConvTranspose2d": NodeType(_convolve_transposed, Layout.CHANNELS_FIRST),
    "MaxPooling2d": NodeType(_max_pool, Layout.CHANNELS_FIRST, moves_only=True),
    "ArgMaxPooling2d": NodeType(_argmax_pool, Layout.CHANNELS_FIRST),
    "AvgPooling2d": NodeType(_average_pool, Layout.CHANNELS_FIRST),
    "GlobalAvgPooling2d": NodeType(_global_average_pool, Layout.CHANNELS_FIRST),
    "StaticResizeBilinear2D": NodeType(_resize, Layout.CHANNELS_FIRST),
}
