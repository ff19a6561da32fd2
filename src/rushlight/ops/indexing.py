"""Lookups by index tensors."""

from __future__ import annotations

from rushlight import ir
from rushlight.ir import Value
from rushlight.ops.registry import lowers


@lowers("aten.embedding")
def embedding(weight: Value, indices: Value, *_: object) -> Value:
    return ir.take(weight, indices)
