"""Softmax and the norms. All work in f32, and round only their result."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import ShapeError, UnsupportedError
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ops.registry import lowers
from rushlight.ops.windows import along


@lowers("aten._softmax")
def softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    return ir.softmax(ir.widen(x), dim) if x.numel != 0 else x


@lowers("aten._safe_softmax")
def safe_softmax(x: Value, dim: int, _dtype: object = None) -> Value:
    """Zeros where a row is wholly masked."""
    if x.numel == 0:
        return x
    return ir.where(ir.apply("eq", ir.reduce("max", x, [dim], keep=True), -math.inf), 0.0, softmax(x, dim))


@lowers("aten._log_softmax")
def log_softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    if x.numel == 0:
        return x
    largest = ir.reduce("max", ir.widen(x), [dim], keep=True)
    total = ir.reduce("sum", ir.apply("exp", ir.widen(x) - largest), [dim], keep=True)
    return ir.widen(x) - largest - ir.apply("log", total)


@lowers("et_vk.rms_norm")
def rms_norm_of_rows(x: Value, weight: Value, eps: float) -> Value:
    return ir.norm(x, weight, eps)


@lowers("aten.rms_norm")
def rms_norm(x: Value, shape: Sequence[Size], weight: Value | None = None, eps: float | None = None) -> Value:
    if eps is None:  # PyTorch takes the precision of the type that it computes in.
        eps = float(np.finfo(np.float64 if x.dtype is DType.F64 else np.float32).eps)
    return ir.reshape(ir.norm(_rows(x, shape), _flat(weight), eps), x.shape)


@lowers("aten.native_layer_norm")
def native_layer_norm(
    x: Value, shape: Sequence[Size], weight: Value | None, bias: Value | None, eps: float
) -> list[Value]:
    y = ir.reshape(ir.norm(ir.widen(_rows(x, shape)), _flat(weight), eps, center=True), x.shape)
    mean, variance = _moments(x, range(x.rank - len(shape), x.rank))
    return [y if bias is None else y + bias, mean, ir.apply("rsqrt", variance + eps)]


@lowers("aten.layer_norm")
def layer_norm(
    x: Value,
    shape: Sequence[Size],
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Value:
    return native_layer_norm(x, shape, weight, bias, eps)[0]


@lowers("aten.native_group_norm")
def native_group_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    _batch: Size,
    _channels: Size,
    _area: Size,
    groups: int,
    eps: float,
) -> list[Value]:
    """The sizes among the arguments are ignored: a `.pte` may hold only their upper bounds."""
    mean, variance = _moments(_grouped(x, groups), [2])
    statistics = [ir.select(value, 2, 0) for value in (mean, ir.apply("rsqrt", variance + eps))]
    return [group_norm(x, groups, weight, bias, eps), *statistics]


@lowers("aten.group_norm")
def group_norm(
    x: Value,
    groups: Size,
    weight: Value | None = None,
    bias: Value | None = None,
    eps: float = 1e-5,
    _cudnn: bool = True,
) -> Value:
    y = ir.norm(ir.widen(_grouped(x, groups)), None, eps, center=True)
    return _scale_channels(ir.reshape(y, x.shape), weight, bias)


@lowers("aten.instance_norm")
def instance_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    _cudnn: bool = True,
) -> Value:
    if mean is None:
        return group_norm(x, x.shape[1], weight, bias, eps)
    return batch_norm(x, weight, bias, mean, variance, training, momentum, eps)


@lowers("aten.batch_norm")
def batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    eps: float,
    _cudnn: bool = True,
) -> Value:
    if mean is None or variance is None:
        return batch_norm_by_batch(x, weight, bias, training, momentum, eps)[0]
    if training:
        raise UnsupportedError("updating a norm's running statistics is training; call eval() on the model")
    return batch_norm_by_statistics(x, weight, bias, mean, variance, momentum, eps)[0]


@lowers("aten._native_batch_norm_legit_no_training")
def batch_norm_by_statistics(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    _momentum: float,
    eps: float,
) -> list[Value]:
    """One factor and one term a channel, which are worked out at load if the statistics are constants."""
    factor = ir.apply("rsqrt", ir.widen(variance) + eps)
    factor = factor if weight is None else factor * weight
    term = -(mean * factor) if bias is None else bias - mean * factor
    unused = ir.full((0,), 0, DType.F32)
    return [_scale_channels(x, factor, term), unused, unused]


@lowers("aten._native_batch_norm_legit.no_stats")
def batch_norm_by_batch(
    x: Value, weight: Value | None, bias: Value | None, _training: bool, _momentum: float, eps: float
) -> list[Value]:
    by_channel = ir.move_axis(x, 1, 0)
    rows = ir.reshape(by_channel, (x.shape[1], expr.product(by_channel.shape[1:])))
    y = ir.move_axis(ir.reshape(ir.norm(ir.widen(rows), None, eps, center=True), by_channel.shape), 0, 1)
    mean, variance = (ir.select(value, 1, 0) for value in _moments(rows, [1]))
    return [_scale_channels(y, weight, bias), mean, ir.apply("rsqrt", variance + eps)]


def _flat(x: Value | None) -> Value | None:
    return None if x is None else ir.reshape(x, [x.numel])


def _rows(x: Value, shape: Sequence[Size]) -> Value:
    """`x`, with the axes that `shape` covers as one."""
    if not 0 < len(shape) <= x.rank:
        raise ShapeError(f"cannot normalise {x} over the shape {list(shape)}")
    return ir.reshape(x, (*x.shape[: -len(shape)], expr.product(x.shape[-len(shape) :])))


def _grouped(x: Value, groups: Size) -> Value:
    return ir.reshape(x, (x.shape[0], groups, x.shape[1] // groups * expr.product(x.shape[2:])))


def _moments(x: Value, axes: Sequence[int]) -> tuple[Value, Value]:
    mean = ir.mean(ir.widen(x), axes, keep=True)
    centred = ir.widen(x) - mean
    return mean, ir.mean(centred * centred, axes, keep=True)


def _scale_channels(x: Value, factor: Value | None, term: Value | None) -> Value:
    x = x if factor is None else x * along(factor, [1], x.rank)
    return x if term is None else x + along(term, [1], x.rank)
