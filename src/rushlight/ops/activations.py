"""Activation functions."""

from __future__ import annotations

import math

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir import Number, Value
from rushlight.ops.arithmetic import clamp
from rushlight.ops.registry import lowers


@lowers("aten.relu")
def relu(x: Value) -> Value:
    return ir.apply("maximum", x, 0)


@lowers("aten.hardtanh")
def hardtanh(x: Value, low: Number = -1, high: Number = 1) -> Value:
    return clamp(x, low, high, dtype=x.dtype)


@lowers("aten.leaky_relu")
def leaky_relu(x: Value, slope: float = 0.01) -> Value:
    return ir.where(x > 0, x, x * slope)


@lowers("aten.elu")
def elu(x: Value, alpha: float = 1.0, scale: float = 1.0, input_scale: float = 1.0) -> Value:
    x = ir.widen(x)
    return ir.where(x > 0, x * scale, ir.apply("expm1", x * input_scale) * (alpha * scale))


@lowers("aten.gelu")
def gelu(x: Value, approximate: str = "none") -> Value:
    x = ir.widen(x)
    if approximate == "tanh":
        return ir.gelu_tanh(x)
    return 0.5 * x * (1.0 + ir.apply("erf", x * math.sqrt(0.5)))


@lowers("aten.hardswish")
def hardswish(x: Value) -> Value:
    x = ir.widen(x)
    return x * (clamp(x + 3.0, 0, 6, dtype=DType.F32) * (1 / 6))


@lowers("aten.hardshrink")
def hardshrink(x: Value, limit: float = 0.5) -> Value:
    return ir.where(ir.apply("abs", x) <= limit, 0, x)


@lowers("aten.glu")
def glu(x: Value, dim: int = -1) -> Value:
    size = x.shape[ir.axis_of(x, dim)]
    half = size // 2
    ir.require_equal(size, 2 * half, "a gated axis and twice its half")
    return ir.narrow(x, dim, 0, half) * ir.apply("sigmoid", ir.narrow(x, dim, half, half))


@lowers("et_vk.swiglu")
def swiglu(gate: Value, up: Value) -> Value:
    return ir.silu(gate) * up
