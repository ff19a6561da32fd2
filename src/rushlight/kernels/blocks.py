"""A quantised matrix as kernels read it: a block of 32 weights at a time, through its format's WGSL."""

from __future__ import annotations

from typing import NamedTuple

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir.graph import Value
from rushlight.ir.matmul import DequantizeBlocks, DequantizeGroups
from rushlight.kernels.bindings import WORDS
from rushlight.kernels.scalars import scalar_type
from rushlight.kernels.task import Stored
from rushlight.quant import BLOCK, Plane, WeightFormat
from rushlight.quant.grouped import grouped


class Blocks(NamedTuple):
    format: WeightFormat
    planes: tuple[Value, ...]

    @staticmethod
    def of(weight: Value) -> Blocks | None:
        """None unless the matrix is quantised, and every row is whole blocks that each have one scale."""
        op = weight.op
        if isinstance(op, DequantizeBlocks):
            return Blocks(op.format, weight.inputs)
        if not isinstance(op, DequantizeGroups) or op.group % BLOCK:
            return None
        codes = weight.inputs[0].op
        is_packed = isinstance(codes, Stored) and codes.storage.value in (DType.I4, DType.I8)
        if is_packed and expr.divides(op.group, weight.shape[1]):
            return Blocks(grouped(weight.inputs[0].dtype, op.group), weight.inputs)
        return None


def field_type(plane: Plane) -> str:
    """The type of a plane's field in the format's WGSL struct."""
    if plane.words:
        return WORDS.get(plane.words) or f"array<vec4u, {plane.words // 4}>"
    return scalar_type(plane.dtype) if plane.count == 1 else f"vec{plane.count}<{scalar_type(plane.dtype)}>"
