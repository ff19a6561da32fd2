"""Matrix products, dense and quantised."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import ShapeError
from rushlight.ir.elementwise import apply, cast, result_type
from rushlight.ir.graph import Live, Primitive, Type, Value
from rushlight.ir.quantization import RoundRows
from rushlight.ir.reductions import Composite, Norm, reduce
from rushlight.ir.tracing import require_equal
from rushlight.ir.views import (
    as_rows,
    broadcast_shapes,
    broadcast_to,
    narrow,
    reshape,
    transpose,
    unsqueeze,
)
from rushlight.quant import BLOCK, WeightFormat

_GELU_SLOPE = 2 * math.sqrt(2 / math.pi)

# Each is `x * sigmoid(f(x))`, for this f. `gate.wgsl` has them too.
ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "silu": lambda x: x,
    "gelu_tanh": lambda x: x * (x * x * (0.044715 * _GELU_SLOPE) + _GELU_SLOPE),
}


@dataclass(frozen=True)
class Dequantize(Primitive):
    """A quantised matrix `[N, K]` as f32. Each operand is a matrix with a row for each of its rows."""

    inlines = True


@dataclass(frozen=True)
class DequantizeBlocks(Dequantize):
    """The operands are the planes of a weight format."""

    format: WeightFormat

    def infer(self, *inputs: Value) -> Type:
        first = self.format.planes[0]
        rows, items = inputs[0].shape
        return Type((rows, items // first.count * first.blocks * BLOCK), DType.F32)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        return self.format.dequantize(*arrays)


@dataclass(frozen=True)
class DequantizeGroups(Dequantize):
    """Integer codes `[N, K]` times scales `[N, K / group]`, each scale serving `group` neighbours."""

    group: int

    def infer(self, *inputs: Value) -> Type:
        codes, scales = inputs
        rows, columns = codes.shape
        if self.group < 1 or scales.shape != (rows, expr.ceildiv(columns, self.group)):
            raise ShapeError(f"the scales {scales} do not fit the codes {codes} in groups of {self.group}")
        return Type(codes.shape, DType.F32)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        codes, scales = arrays
        return np.asarray(codes * np.repeat(scales, self.group, axis=1)[:, : codes.shape[1]])


@dataclass(frozen=True)
class Matmul(Composite):
    """Every row of `a [B, M, K]` times every row of `b [B, N, K]`, summed in f32: `[B, M, N]`."""

    def infer(self, *inputs: Value) -> Type:
        a, b = inputs
        return Type((*a.shape[:2], b.shape[1]), DType.F32)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        return np.asarray(arrays[0] @ arrays[1].swapaxes(1, 2))

    def decompose(self, *inputs: Value) -> Value:
        a, b = (cast(x, DType.F32) for x in inputs)
        return reduce("sum", unsqueeze(a, 2) * unsqueeze(b, 1), [3])


@dataclass(frozen=True)
class Linear(Composite):
    """`x [M, K]` times the rows of `weight [N, K]`, with the neighbours that passes have folded in."""

    norm_eps: float | None = None
    """If set, `x` goes through an RMS norm first, whose gain is a third operand."""
    gated: bool = False
    """SwiGLU or GeGLU: the result is `activation(first half of the columns) * second half`."""
    round_eps: float | None = None
    """If set, `x` then goes through `RoundRows`."""
    activation: str = "silu"

    def infer(self, *inputs: Value) -> Type:
        x, weight = inputs[:2]
        return Type((x.shape[0], weight.shape[0] // (2 if self.gated else 1)), DType.F32)

    def decompose(self, *inputs: Value) -> Value:
        x, weight, *gain = inputs
        if self.norm_eps is not None:
            x = Norm(self.norm_eps, center=False)(x, *gain)
        if self.round_eps is not None:
            x = RoundRows(self.round_eps)(x)
        y = reshape(Matmul()(unsqueeze(x, 0), unsqueeze(weight, 0)), (x.shape[0], weight.shape[0]))
        if not self.gated:
            return y
        half = weight.shape[0] // 2
        return activate(self.activation, narrow(y, 1, 0, half)) * narrow(y, 1, half, half)


def dequantize(codes: Value, scales: Value, group: int) -> Value:
    return DequantizeGroups(group)(codes, scales)


def dequantize_planes(weight_format: WeightFormat, planes: Sequence[Value]) -> Value:
    group = weight_format.group
    return (DequantizeBlocks(weight_format) if group is None else DequantizeGroups(group))(*planes)


def activate(name: str, x: Value) -> Value:
    return x * apply("sigmoid", ACTIVATIONS[name](x))


def silu(x: Value) -> Value:
    return activate("silu", x)


def gelu_tanh(x: Value) -> Value:
    """GELU's tanh approximation. `1 + tanh(u)` is `2 * sigmoid(2u)`, which loses no digits to the sum."""
    return activate("gelu_tanh", x)


def linear(x: Value, weight: Value) -> Value:
    """`x [..., K]` times the rows of `weight [N, K]`. The weight may be kept in a narrower type."""
    if not x.rank or weight.rank != 2:
        raise ShapeError(f"cannot multiply {x} by the rows of {weight}")
    if not x.dtype.is_float:
        return matmul(x, transpose(weight))
    require_equal(x.shape[-1], weight.shape[1], "a product's inner sizes")
    rows = as_rows(x)
    rows = broadcast_to(rows, (rows.shape[0], weight.shape[1]))
    return cast(reshape(Linear()(rows, weight), (*x.shape[:-1], weight.shape[0])), x.dtype)


def matmul(a: Value, b: Value) -> Value:
    """`a [..., M, K] @ b [..., K, N]`, broadcasting the leading axes."""
    if a.rank < 2 or b.rank < 2:
        raise ShapeError(f"cannot multiply {a} by {b}")
    dtype = result_type(a, b)
    if b.rank == 2 and dtype.is_float:
        return linear(cast(a, dtype), transpose(b))
    (m, k), n = a.shape[-2:], b.shape[-1]
    require_equal(k, b.shape[-2], "a product's inner sizes")
    if not dtype.is_float:  # The tiled kernels sum in f32, which would round large integers.
        return reduce("sum", unsqueeze(a, -1) * unsqueeze(b, -3), [-2])
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left = reshape(broadcast_to(a, (*batch, m, k)), (expr.product(batch), m, k))
    right = reshape(broadcast_to(transpose(b), (*batch, n, k)), (expr.product(batch), n, k))
    return cast(reshape(Matmul()(left, right), (*batch, m, n)), dtype)
