"""The backward ops of norms, embeddings, dropout and attention, and the forward ops that only training uses.

Each gives every gradient, whichever its mask asks for. One that nothing reads is never computed.
"""

from __future__ import annotations

from collections.abc import Sequence

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import UnsupportedError
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ir.attention_gradients import Attended
from rushlight.ir.gradients import norm_gradient
from rushlight.ops.normalization import batch_norm_by_statistics
from rushlight.ops.registry import lowers
from rushlight.ops.windows import along


@lowers("aten.native_layer_norm_backward")
def layer_norm_backward(
    dy: Value, x: Value, shape: Sequence[Size], mean: Value, factor: Value, weight: Value | None, *_: object
) -> list[Value]:
    lead, dy = x.rank - len(shape), ir.widen(dy)
    normed = (ir.widen(x) - mean) * factor
    weighted = dy if weight is None else dy * weight
    dx = norm_gradient(weighted, normed, factor, range(lead, x.rank), center=True)
    return [dx, *_affine_gradients(dy, normed, range(lead))]


@lowers("aten.native_group_norm_backward")
def group_norm_backward(
    dy: Value, x: Value, mean: Value, factor: Value, weight: Value | None, *_: object
) -> list[Value]:
    batch, groups = mean.shape
    grouped = batch, groups, x.shape[1] // groups * expr.product(x.shape[2:])
    dy, factor = ir.widen(dy), ir.unsqueeze(factor, 2)
    normed = (ir.reshape(ir.widen(x), grouped) - ir.unsqueeze(mean, 2)) * factor
    dx = norm_gradient(ir.reshape(_by_channel(dy, weight), grouped), normed, factor, [2], center=True)
    return [ir.reshape(dx, x.shape), *_affine_gradients(dy, ir.reshape(normed, x.shape), _beside_channels(x))]


@lowers("aten._native_batch_norm_legit_functional")
def batch_norm_with_update(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value,
    running_variance: Value,
    training: bool,
    momentum: float,
    eps: float,
) -> list[Value]:
    """The result, the batch's mean and factor, and then the new running statistics."""
    if not training:
        results = batch_norm_by_statistics(x, weight, bias, running_mean, running_variance, momentum, eps)
        return [*results, running_mean, running_variance]
    axes = _beside_channels(x)
    count = expr.product(x.shape[axis] for axis in axes)
    ir.require_le(2, count, "a batch norm needs more than one value a channel to train")
    mean = ir.mean(ir.widen(x), axes)
    centred = ir.widen(x) - along(mean, [1], x.rank)
    variance = ir.mean(centred * centred, axes)
    factor = ir.apply("rsqrt", variance + eps)
    y = _by_channel(_by_channel(centred, factor), weight)
    pairs = (running_mean, mean), (running_variance, variance * count / (count - 1))
    running = [ir.widen(old) * (1 - momentum) + new * momentum for old, new in pairs]
    return [y if bias is None else y + along(bias, [1], x.rank), mean, factor, *running]


@lowers("aten.native_batch_norm_backward")
def batch_norm_backward(
    dy: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value,
    running_variance: Value,
    mean: Value,
    factor: Value,
    training: bool,
    eps: float,
    _mask: object,
) -> list[Value]:
    if not training:
        mean, factor = running_mean, ir.apply("rsqrt", ir.widen(running_variance) + eps)
    dy, axes, factor = ir.widen(dy), _beside_channels(x), along(factor, [1], x.rank)
    normed = (ir.widen(x) - along(mean, [1], x.rank)) * factor
    dx = norm_gradient(dy, normed, factor, axes, center=True) if training else dy * factor
    return [_by_channel(dx, weight), *_affine_gradients(dy, normed, axes)]


@lowers("aten.embedding_dense_backward")
def embedding_backward(
    dy: Value, indices: Value, rows: Size, padding_index: int, by_frequency: bool
) -> Value:
    indices = ir.checked_index(ir.reshape(indices, [indices.numel]), rows)
    updates = ir.where(ir.unsqueeze(ir.apply("eq", indices, padding_index), 1), 0.0, ir.as_rows(ir.widen(dy)))

    def summed(terms: Value) -> Value:
        zeros = ir.full((rows, terms.shape[1]), 0, DType.F32)
        return ir.scatter(zeros, (1, *zeros.shape), indices, terms, "add")

    if not by_frequency:
        return summed(updates)
    return summed(updates) / ir.apply("maximum", summed(ir.full((indices.numel, 1), 1, DType.F32)), 1)


@lowers("aten.native_dropout_backward")
def dropout_backward(dy: Value, kept: Value, scale: float) -> Value:
    return dy * kept * scale


@lowers("aten._scaled_dot_product_flash_attention_for_cpu")
def attention_with_log_totals(
    q: Value,
    k: Value,
    v: Value,
    dropout: float = 0.0,
    causal: bool = False,
    mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    """What SDPA becomes in a graph that has gradients."""
    use = _attended(q, k, v, dropout, causal, mask, scale)
    y = ir.attention(use.q, use.k, use.v, mask, scale=use.scale, causal_offset=0 if causal else None)
    return [ir.move_axis(y, 2, 1), use.log_totals()]


@lowers("aten._scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    dy: Value,
    q: Value,
    k: Value,
    v: Value,
    y: Value,
    log_totals: Value,
    dropout: float,
    causal: bool,
    mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    use = _attended(q, k, v, dropout, causal, mask, scale)
    gradients = use.gradients(ir.move_axis(y, 1, 2), ir.move_axis(dy, 1, 2), log_totals)
    return [ir.move_axis(x, 2, 1) for x in gradients]


def _attended(
    q: Value, k: Value, v: Value, dropout: float, causal: bool, mask: Value | None, scale: float | None
) -> Attended:
    if dropout or not isinstance(channels := q.shape[3], int) or not isinstance(v.shape[3], int):
        raise UnsupportedError("it takes neither dropout nor heads of a dynamic size")
    q, k, v = (ir.move_axis(x, 1, 2) for x in (q, k, v))
    return Attended(q, k, v, channels**-0.5 if scale is None else scale, causal, mask)


def _affine_gradients(dy: Value, normed: Value, axes: Sequence[int]) -> list[Value]:
    """Of a norm's weight and its bias."""
    return [ir.reduce("sum", dy * normed, axes), ir.reduce("sum", dy, axes)]


def _beside_channels(x: Value) -> list[int]:
    return [0, *range(2, x.rank)]


def _by_channel(x: Value, factor: Value | None) -> Value:
    return x if factor is None else x * along(factor, [1], x.rank)
