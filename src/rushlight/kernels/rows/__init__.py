"""Kernels that work along rows: reductions, softmax, the norms and rounding to int8."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir.graph import Value
from rushlight.ir.quantization import RoundRows
from rushlight.ir.reductions import Norm, Reduce
from rushlight.ir.views import layout
from rushlight.kernels import scalars
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Declined, Launch, Route, Task, scratch

# Longer rows are reduced in pieces. That fills the GPU, and keeps a thread well within the 65,535 loop
# iterations after which Debian 12's lavapipe silently stops.
_LONGEST_ROW = 8192
_PIECE = 2048
_LONGEST_RESCALED_ROW = 16384

_COMBINE = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


def reduce_routes(task: Task) -> Iterator[Route]:
    yield Route("reduce", lambda: list(_reduce(task, task.node.inputs[0], None, 0)))


def rescale_routes(task: Task) -> Iterator[Route | Declined]:
    name = _rescale_name(task)
    if expr.upper(task.node.inputs[0].shape[1]) > _LONGEST_RESCALED_ROW:
        yield Declined(name, f"rows are longer than {_LONGEST_RESCALED_ROW}")
    else:
        yield Route(name, lambda: [rescale(task)])


def rescale(task: Task) -> Launch:
    op, x = task.node.op, task.node.inputs[0]
    kernel = Kernel(_rescale_name(task), task)
    run = _run(x)
    kernel.reader("load", x, run=run)
    if isinstance(op, Norm):
        kernel.reader("load_gain", task.node.inputs[1], run=run)
    kernel.writer("store", run=run)
    threads, lanes = _team(kernel, x, expr.upper(x.shape[1]) // run)
    return kernel.launch(
        "rows/round_rows" if isinstance(op, RoundRows) else "rows/rescale",
        threads=threads,
        groups=expr.ceildiv(x.shape[0], threads // lanes),
        flops=4 * x.numel,
        lanes=lanes,
        rows=x.shape[0],
        runs=x.shape[1] // run,
        run=run,
        softmax=not isinstance(op, Norm),
        center=isinstance(op, Norm) and op.center,
        eps=scalars.literal(op.eps if isinstance(op, Norm | RoundRows) else 0, DType.F32),
    )


def _reduce(task: Task, x: Value, places: Value | None, stage: int) -> Iterator[Launch]:
    """One stage, then those that reduce its pieces. `places` says where each of `x` first stood."""
    op = task.node.op
    assert isinstance(op, Reduce)
    (rows, length), run = x.shape, _run(x)
    last = expr.upper(length) <= _LONGEST_ROW
    parts = 1 if last else expr.ceildiv(length, _PIECE)
    span = (expr.upper(length) if last else _PIECE) // run
    values = scratch(f"values{stage}", (rows, parts), x.dtype)
    found = scratch(f"places{stage}", (rows, parts), DType.I32)
    ranked = {"argmax": ">", "argmin": "<"}.get(op.name)

    kernel = Kernel(op.name, task)
    kernel.reader("load", x, run=run)
    if places is not None:
        kernel.reader("load_place", places)
    kernel.writer("store", 0 if last else found if ranked else values, shape=(rows, parts))
    if ranked and not last:
        kernel.writer("store_value", values)
    threads, lanes = _team(kernel, x, span)
    yield kernel.launch(
        "rows/reduce",
        threads=threads,
        groups=expr.ceildiv(rows * parts, threads // lanes),
        flops=x.numel,
        lanes=lanes,
        rows=rows,
        parts=parts,
        span=span,
        runs=length // run,
        run=run,
        kind=scalars.scalar_type(x.dtype),
        combine=None if ranked else scalars.operation(_COMBINE[op.name], x.dtype, x.dtype).format("a", "b"),
        identity=scalars.literal(_identity(op.name, x.dtype), x.dtype),
        ranked=ranked,
        placed=places is not None,
        last=last,
    )
    if not last:
        yield from _reduce(task, values(), found() if ranked else None, stage + 1)


def _rescale_name(task: Task) -> str:
    op = task.node.op
    if isinstance(op, RoundRows):
        return "round_rows"
    return "softmax" if not isinstance(op, Norm) else "layer_norm" if op.center else "rms_norm"


def _run(x: Value) -> int:
    return 4 if expr.divides(4, x.shape[1]) else 1


def _team(kernel: Kernel, x: Value, runs: int) -> tuple[int, int]:
    """A workgroup's threads, and how many of them share a row of up to `runs` loads."""
    threads = kernel.threads(128)
    rows_adjoin = layout(x)[1].strides[0] == 1 and expr.upper(x.shape[0]) >= 4096
    if kernel.task.profile.software or rows_adjoin or runs <= 9:
        return threads, 1
    return threads, min(threads, 1 << (runs // 2).bit_length() - 1)


def _identity(name: str, dtype: DType) -> float:
    if name in ("sum", "prod"):
        return int(name == "prod")
    low, high = (-math.inf, math.inf) if dtype.is_float else (-(2**31), 2**31 - 1)
    return low if name.endswith("max") else high
