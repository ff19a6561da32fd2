"""Softmax and the norms."""

from __future__ import annotations

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.ir import Value
from rushlight.ops.registry import lowers


@lowers("aten._softmax")
def softmax(x: Value, dim: int, half_to_float: bool = False, *, dtype: DType) -> Value:
    return ir.softmax(ir.cast(x, dtype), dim)


@lowers("et_vk.rms_norm")
def rms_norm(x: Value, weight: Value, eps: float) -> Value:
    return ir.norm(x, weight, eps)
