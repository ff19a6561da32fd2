"""Distances between rows."""

from __future__ import annotations

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir import Value
from rushlight.ops.reductions import vector_norm
from rushlight.ops.registry import lowers


@lowers("aten._cdist_forward")
def cdist(x: Value, y: Value, p: float, _mode: int | None = None) -> Value:
    """Always from differences: the product that a mode may ask for loses nearby points to rounding."""
    return vector_norm(ir.unsqueeze(ir.widen(x), -2) - ir.unsqueeze(y, -3), p, [-1])


@lowers("aten._pdist_forward")
def pdist(x: Value, p: float = 2.0) -> Value:
    """Counted from the end, the pairs come in runs of 1, 2, 3 and so on that share their first row."""
    rows = x.shape[0]
    count = expr.quotient(rows * expr.maximum(rows - 1, 0), 2)
    back = (count - 1) - ir.iota(count)
    # The root is taken a little short, so that one exact comparison settles the run.
    run = ir.cast(ir.apply("sqrt", back * 2.0 + 0.25) - 0.75, DType.I32)
    run = ir.where((run + 1) * (run + 2) // 2 <= back, run + 1, run)
    first, second = (rows - 2) - run, (rows - 1) - (back - run * (run + 1) // 2)
    return vector_norm(ir.widen(ir.take(x, first)) - ir.take(x, second), p, [-1])
