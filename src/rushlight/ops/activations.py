"""Activation functions."""

from __future__ import annotations

import math

from rushlight import ir
from rushlight.ir import Value
from rushlight.ops.registry import lowers


@lowers("aten.relu")
def relu(x: Value) -> Value:
    return ir.apply("maximum", x, 0)


@lowers("aten.sigmoid")
def sigmoid(x: Value) -> Value:
    return ir.apply("sigmoid", x)


@lowers("aten.tanh")
def tanh(x: Value) -> Value:
    return ir.apply("tanh", x)


@lowers("aten.gelu")
def gelu(x: Value, approximate: str = "none") -> Value:
    if approximate == "tanh":
        return 0.5 * x * (1.0 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
    return 0.5 * x * (1.0 + ir.apply("erf", x * math.sqrt(0.5)))


@lowers("et_vk.swiglu")
def swiglu(gate: Value, up: Value) -> Value:
    return ir.silu(gate) * up
