"""The grouped product in which Transformers runs a mixture of experts."""

from __future__ import annotations

from dataclasses import replace

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import ShapeError, UnsupportedError
from rushlight.ir import Constant, Value
from rushlight.ir.elementwise import Map
from rushlight.ir.experts import GroupedLinear
from rushlight.ir.leaves import is_empty
from rushlight.ir.movement import Copy
from rushlight.ir.views import unreshaped
from rushlight.ops.registry import lowers


@lowers("aten._grouped_mm", "transformers.grouped_mm_fallback")
def grouped_mm(
    x: Value, matrices: Value, ends: Value | None = None, bias: Value | None = None, *_: object
) -> Value:
    """The rows up to each of `ends` meet that group's matrix. Those after the last give zeros."""
    if bias is not None or matrices.rank != 3 or x.rank != (3 if ends is None else 2):
        raise UnsupportedError(
            "only rows in groups, or a batch, can meet a stack of matrices, and with no bias"
        )
    if ends is None:
        return ir.matmul(x, matrices)
    if ends.rank != 1 or not x.dtype.is_float:
        raise ShapeError(f"cannot group {x} by {ends}")
    rows, (count, depth, width) = x.shape[0], map(expr.upper, matrices.shape)
    sizes = *matrices.shape, x.shape[1], ends.numel
    for size, fixed in zip(sizes, (count, depth, width, depth, count), strict=True):
        ir.require_equal(size, fixed, "the sizes of a grouped product's operands")
    if is_empty(x) or is_empty(matrices):
        return ir.full((rows, width), 0, x.dtype)
    ends = ir.cast(ir.checked_index(ends, rows + 1), DType.I32)
    starts = ir.narrow(ir.pad(ends, [1], [0]), 0, 0, count)
    # The same starts, but now ends that descend fail the call.
    starts = ends - ir.checked_index(ends - starts, rows + 1)
    row = ir.unsqueeze(ir.iota(rows), 1)
    owners = ir.reduce("sum", ir.cast(starts <= row, DType.I32), [1]) - 1
    groups = Copy()(ir.concat([starts, ir.full([1], rows, DType.I32), owners], 0))
    # Each row is read many times, so it is computed once into a buffer.
    x = ir.broadcast_to(Copy()(x) if isinstance(x.op, Map) else x, (rows, depth))
    product = GroupedLinear(range(count))(x, _end_to_end(matrices, count * width, depth), groups)
    return ir.where(row < ir.select(ends, 0, -1), product, 0)


def _end_to_end(matrices: Value, rows: int, columns: int) -> Value:
    """A weight stays a plain constant, which the passes can cut or quantise."""
    weight = ir.reshape(ir.transpose(matrices), (rows, columns))
    stored = unreshaped(weight).op
    return replace(stored, shape=(rows, columns))() if isinstance(stored, Constant) else weight
