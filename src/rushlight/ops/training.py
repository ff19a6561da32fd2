"""ExecuTorch's training ops, and a linear layer fused with its loss."""

from __future__ import annotations

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import ShapeError
from rushlight.ir import Value
from rushlight.ir.gradients import After, cross_entropy
from rushlight.ir.optimizers import AdamW, in_place
from rushlight.ir.quantization import clamp
from rushlight.ops.int4 import int4_codes
from rushlight.ops.quantization import stored_weight
from rushlight.ops.registry import lowers


@lowers("rushlight.adamw_step")
@lowers("et_vk.adamw_step", mutates=(0, 1, 2))
def adamw_step(
    parameter: Value,
    average: Value,
    square: Value,
    gradient: Value,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    weight_decay: float,
    correction1: float,
    correction2: float,
) -> list[Value]:
    *moments, gradient = (ir.reshape(x, parameter.shape) for x in (average, square, gradient))
    numbers = map(ir.widen, (lr, correction1, correction2))
    stepped = in_place(AdamW((beta1, beta2), eps, weight_decay), [parameter, *moments], gradient, *numbers)
    return [*stepped, *stepped]  # As the results, and then as what the changed arguments hold.


@lowers("et_vk.fused_ce")
def fused_ce(logits: Value, labels: Value, count: float) -> list[Value]:
    if logits.rank != 2 or labels.rank != 1:
        raise ShapeError(f"the logits {logits} must be a matrix, with a row for each of the labels {labels}")
    ir.require_equal(logits.shape[0], labels.shape[0], "the counts of rows and labels")
    loss, gradient = cross_entropy(logits, labels)
    return [loss / count, gradient / count] if count else [loss, gradient]


@lowers("et_vk.linear_dW")
def linear_weight_gradient(dy: Value, x: Value) -> Value:
    return ir.matmul(ir.transpose(ir.as_rows(dy)), ir.as_rows(x))


@lowers("et_vk.linear_q4gsw_backward")
def linear_q4gsw_backward(dy: Value, packed: Value, scales: Value, group: int) -> Value:
    weight = stored_weight(int4_codes(packed, low_first=True), _by_row(scales, packed, group), group)
    return ir.matmul(dy, weight)


@lowers("et_vk.q4gsw_requant")
def q4gsw_requant(latent: Value, scales: Value, group: int) -> Value:
    """Two codes a byte, the first in its low half. A scale of zero gives the code of zero."""
    by_row = ir.widen(_by_row(scales, latent, group))
    rows, columns = latent.shape
    steps = ir.take(by_row, ir.iota(columns) // group, 1)
    rounded = ir.where(ir.apply("eq", steps, 0), 0.0, ir.apply("round", ir.widen(latent) / steps))
    codes = ir.pad(ir.cast(clamp(rounded, -8, 7), DType.I32) + 8, [0, 0], [0, columns % 2])
    pairs = ir.reshape(codes, (rows, expr.ceildiv(columns, 2), 2))
    return ir.select(pairs, 2, 0) + ir.select(pairs, 2, 1) * 16


@lowers("rushlight.linear_cross_entropy")
def linear_cross_entropy(
    x: Value, weight: Value, bias: Value | None, labels: Value, most_rows: int, trains_weight: bool
) -> list[Value]:
    """The summed loss of `x [R, K]`'s logits, then the gradients of x, the weight and the bias.

    It holds the logits of `most_rows` at a time. A row with a negative label counts for nothing.
    """
    rows, width = x.shape
    count = -(-expr.upper(rows) // most_rows)
    each = expr.ceildiv(rows, count)
    pieces = ir.reshape(ir.pad(ir.widen(x), [0, 0], [count * each - rows, 0]), (count, each, width))
    labels = ir.reshape(ir.pad(labels, [0], [count * each - rows], -1), (count, each))
    loss, dxs = ir.widen(0.0), []
    dweight, dbias = (ir.full(shape, 0, DType.F32) for shape in (weight.shape, weight.shape[:1]))
    for number in range(count):
        piece = ir.select(pieces, 0, number)
        logits = ir.linear(piece, weight)
        part, dy = cross_entropy(logits if bias is None else logits + bias, ir.select(labels, 0, number))
        dxs.append(ir.matmul(dy, weight))
        dweight = dweight + linear_weight_gradient(dy, piece) if trains_weight else dweight
        dbias = dbias if bias is None else dbias + ir.reduce("sum", dy, [0])
        loss = After()(loss + part, dxs[-1], dweight, dbias)
    return [loss, ir.narrow(ir.concat(dxs, 0), 0, 0, rows), dweight, dbias]


def _by_row(scales: Value, weight: Value, group: int) -> Value:
    """The exporter stores scales as `[K / group, N]`, and may pad N."""
    are_matrices = weight.rank == scales.rank == 2
    if not are_matrices or group < 1 or not expr.provably_le(weight.shape[0], scales.shape[1]):
        raise ShapeError(f"the scales {scales} do not fit the weight {weight} in groups of {group}")
    return ir.transpose(ir.narrow(scales, 1, 0, weight.shape[0]))
