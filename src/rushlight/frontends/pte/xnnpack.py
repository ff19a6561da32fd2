"""Traces one call of an XNNPACK delegate.

Inside it a tensor is held as its real values: a quantised one is rounded to its codes where it is made.
An image keeps its channels first for as long as its readers allow, so the transposes that the exporter
puts around convolutions cancel, and elementwise work joins the convolution before it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import Error, FormatError, UnsupportedError
from rushlight.formats.flatbuffer import pick
from rushlight.formats.records import Tensor
from rushlight.formats.xn01 import Graph, Node, PerChannel, PerTensor, PerToken, Value
from rushlight.frontends.pte.scope import Scope, stored
from rushlight.ir.quantization import RoundRows, decode, encode
from rushlight.ops.int4 import int4_codes
from rushlight.ops.quantization import stored_weight
from rushlight.ops.xnnpack import NODE_TYPES, TO_CHANNELS_FIRST, TO_CHANNELS_LAST, Layout, for_channels_first

# XNNPACK puts no floor under a fitted scale. This one only keeps a row of zeros from dividing by zero.
_LEAST_SCALE = float(np.finfo(np.float32).tiny)


class _Held(NamedTuple):
    value: ir.Value
    channels_first: bool = False
    """Whether its axes are NCHW, where the file says NHWC."""

    def laid_out(self, *, channels_first: bool) -> ir.Value:
        """An operand of a lower rank gains the axes that broadcasting would give it."""
        x = self.value
        if channels_first == self.channels_first:
            return x
        x = ir.reshape(x, (*[1] * (4 - x.rank), *x.shape))
        return ir.permute(x, TO_CHANNELS_FIRST if channels_first else TO_CHANNELS_LAST)


def call_xnnpack(outer: Scope, graph: Graph, arguments: Sequence[int]) -> None:
    if {*graph.inputs.values(), *graph.outputs.values()} != set(range(len(arguments))):
        raise FormatError("it is damaged: a delegate's inputs and outputs do not match its call")
    held: dict[int, _Held] = {}

    def get(position: int) -> _Held:
        if position not in held:
            held[position] = _constant(pick(graph.values, position, "value"))
        return held[position]

    for position, place in graph.inputs.items():
        argument = arguments[place]
        held[position] = _entering(outer.get(argument), outer.record(argument), graph.values[position])
    for node in graph.calls:
        operands = [get(position) for position in node.inputs]
        try:
            held.update(zip(node.outputs, _results(node, operands, graph.values), strict=True))
        except Error as error:
            raise type(error)(f"XNNPACK's {node.kind}: {error}") from None
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            given = str([*(x.value for x in operands), node.options])[:200]
            raise UnsupportedError(f"XNNPACK's {node.kind} cannot take the arguments {given}") from error
    for position, place in graph.outputs.items():
        argument = arguments[place]
        outer.set(argument, _leaving(get(position), outer.record(argument), graph.values[position]))


def _results(node: Node, operands: list[_Held], values: list[Value]) -> list[_Held]:
    function, layout, moves_only = NODE_TYPES[node.kind]
    if layout is Layout.EITHER:
        first = any(x.channels_first for x in operands) and all(x.value.rank <= 4 for x in operands)
        laid_out = [x.laid_out(channels_first=first) for x in operands]
    else:
        first = layout is Layout.CHANNELS_FIRST
        laid_out = [x.laid_out(channels_first=first and x.value.rank == 4) for x in operands]
    returned = function(*laid_out, **(for_channels_first(node.options) if first else node.options))
    low, high = node.bounds
    results = []
    for position, x in zip(node.outputs, returned if isinstance(returned, list) else [returned], strict=True):
        declared = pick(values, position, "value")
        x = x if low == -math.inf else ir.apply("maximum", x, low)
        x = x if high == math.inf else ir.apply("minimum", x, high)
        result = _Held(x, first and x.rank == 4)
        is_same_type = all(_type(values[source]) == _type(declared) for source in node.inputs)
        is_exact = moves_only and is_same_type and (low, high) == (-math.inf, math.inf)
        results.append(result if is_exact else _converted(result, declared))
    return results


def _type(declared: Value) -> object:
    return declared.tensor.dtype, declared.quantization


def _converted(held: _Held, declared: Value) -> _Held:
    """The nearest values that the declared type holds."""
    match declared.quantization:
        case PerTensor(scale, zero):
            return held._replace(value=decode(_codes(held.value, declared), scale, zero))
        case PerToken(axes):
            first = held.channels_first and axes >= 3  # The order within a block does not matter.
            x = ir.widen(held.laid_out(channels_first=first))
            cut = max(x.rank - axes, 0)
            rows = ir.reshape(x, (expr.product(x.shape[:cut]), expr.product(x.shape[cut:])))
            return _Held(ir.reshape(RoundRows(_LEAST_SCALE)(rows), x.shape), first)
        case PerChannel():
            raise FormatError("it is damaged: a constant is written")
    return held._replace(value=ir.cast(held.value, declared.tensor.dtype))


def _codes(x: ir.Value, declared: Value) -> ir.Value:
    if not isinstance(steps := declared.quantization, PerTensor):
        return x
    limits = np.iinfo(declared.tensor.dtype.numpy)
    return encode(x, steps.scale, steps.zero, int(limits.min), int(limits.max))


def _real(x: ir.Value, declared: Value) -> ir.Value:
    if isinstance(steps := declared.quantization, PerTensor):
        return decode(x, steps.scale, steps.zero)
    return ir.cast(x, declared.tensor.dtype)


def _constant(declared: Value) -> _Held:
    tensor, steps = declared.tensor, declared.quantization
    if tensor.data is None:
        raise FormatError("it is damaged: a value is read before it is computed")
    if isinstance(steps, PerChannel):
        return _weight(tensor, stored(steps.scales), steps.axis, steps.group)
    if isinstance(steps, PerTensor) and steps.zero == 0 and len(tensor.shape) > 1 and tensor.nbytes:
        scales = ir.full((tensor.shape[0], 1), steps.scale, DType.F32)
        return _weight(tensor, scales, 0, math.prod(tensor.shape[1:]))
    return _Held(_real(stored(tensor), declared))


def _weight(tensor: Tensor, scales: ir.Value, axis: int, group: int) -> _Held:
    """Codes that stay packed on the device, as a matrix with a row for each place on `axis`."""
    if tensor.dtype is DType.I4:
        rows, columns = tensor.shape
        packed = stored(Tensor(DType.U8, (rows, (columns + 1) // 2), tensor.data))
        return _Held(stored_weight(int4_codes(packed, columns, low_first=True), scales, group))
    first = len(tensor.shape) == 4 and group * tensor.shape[axis] == math.prod(tensor.shape)
    axis = TO_CHANNELS_LAST[axis] if first else axis
    codes = ir.move_axis(_Held(stored(tensor)).laid_out(channels_first=first), axis, 0)
    weight = stored_weight(ir.reshape(codes, (codes.shape[0], -1)), scales, group)
    return _Held(ir.move_axis(ir.reshape(weight, codes.shape), 0, axis), first)


def _entering(x: object, record: object, declared: Value) -> _Held:
    if not isinstance(x, ir.Value) or isinstance(declared.quantization, PerChannel | PerToken):
        raise FormatError("it is damaged: an input of a delegate is no plain tensor")
    x = _real(x, declared)
    order = _memory_order(record)
    if order == TO_CHANNELS_LAST:
        return _Held(x, channels_first=True)
    return _Held(ir.permute(x, order) if order else ir.reshape(x, x.shape or (1,)))


def _leaving(held: _Held, record: object, declared: Value) -> ir.Value:
    x = held._replace(value=_codes(held.value, declared)).laid_out(channels_first=False)
    if order := _memory_order(record):
        x = ir.permute(x, np.argsort(order).tolist())
    if not isinstance(record, Tensor) or x.rank != max(len(record.shape), 1):
        raise FormatError(f"it is damaged: a delegate's result {x} does not fit its call")
    return x if record.shape else ir.reshape(x, ())


def _memory_order(record: object) -> tuple[int, ...]:
    """A delegate sees a tensor's axes as they lie in memory. Empty means in their own order."""
    if not isinstance(record, Tensor):
        return ()
    long_axes = [axis for axis in record.order if record.shape[axis] > 1]
    return () if long_axes == sorted(long_axes) else record.order
