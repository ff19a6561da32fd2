"""The kernels of recurrent layers. Each reads one snapshot and writes another, in the same buffer."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from rushlight.core import expr
from rushlight.core.batch import Segment
from rushlight.core.dtypes import DType
from rushlight.ir.graph import Value
from rushlight.ir.recurrent import UNIT_EPS, GatedDeltaRule, ShortConvolution
from rushlight.ir.reductions import Norm
from rushlight.ir.views import as_rows, transpose
from rushlight.kernels import scalars
from rushlight.kernels.builder import Kernel
from rushlight.kernels.rows import rescale
from rushlight.kernels.task import Declined, Launch, Route, Task, at_most, scratch

# Tokens that the state takes in at once. The work within a chunk grows with its square.
_CHUNK = 16
# With up to this many tokens beyond one a sequence, taking them in turn costs less than two more dispatches.
_MOST_EXTRA_STEPS = 7
_STEP_THREADS = 256
# Debian 12's lavapipe silently stops a thread's loops after 65,535 iterations in all.
_MOST_ITERATIONS = 60_000

_DELTA_OPERANDS = ("q", "k", "v", "log_decay", "rate", "gain", "gate")
_BY_QUADS = {"q", "k", "v", "gain", "gate"}


def convolution_routes(task: Task) -> Iterator[Route]:
    yield Route("short_convolution", lambda: [_convolution(task)])


def delta_routes(task: Task) -> Iterator[Route | Declined]:
    (tokens, _, key_dim), segments = task.node.inputs[0].shape, task.node.inputs[-1].shape[0]
    if not task.profile.software:
        yield Route("delta_step", lambda: [_step(task)], at_most(tokens - segments, _MOST_EXTRA_STEPS))
        yield Route("delta_chunked", lambda: _chunked(task))
    elif expr.upper(tokens * (key_dim // 2 + 3)) <= _MOST_ITERATIONS:
        yield Route("delta_serial", lambda: _serial(task))
    else:
        yield Declined("delta_serial", "a step has too many tokens for a software adapter")


def _convolution(task: Task) -> Launch:
    op, (x, taps, bias, gate, numbers, *_) = task.node.op, task.node.inputs
    assert isinstance(op, ShortConvolution)
    kernel = Kernel("short_convolution", task)
    for name, value in {"x": x, "taps": transpose(taps), "bias": bias, "gate": gate}.items():
        kernel.reader(f"load_{name}", value, run=4)
    kernel.reader("load_segment_number", numbers)
    kernel.writer("store", run=4)
    threads = kernel.threads(128)
    return kernel.launch(
        "recurrent/convolution",
        threads=threads,
        groups=expr.ceildiv(x.numel // 4, threads),
        flops=2 * x.numel * taps.shape[1],
        tokens=x.shape[0],
        quads=x.shape[1] // 4,
        width=taps.shape[1],
        silu=op.silu,
        snapshots=_snapshots(kernel),
        **_read_segments(kernel),
    )


def _step(task: Task) -> Launch:
    """For decoding: a workgroup holds a head's state in registers, and reads and writes it once."""
    op, kernel = task.node.op, Kernel("delta_step", task)
    assert isinstance(op, GatedDeltaRule)
    sizes = _read_delta(kernel, *_DELTA_OPERANDS)
    kernel.writer("store", run=4)
    room = max(1, kernel.threads(_STEP_THREADS) // sizes["value_quads"])
    bands = max(count for count in range(1, room + 1) if sizes["key_quads"] % count == 0)
    return kernel.launch(
        "recurrent/delta_step",
        threads=bands * sizes["value_quads"],
        groups=sizes["segments"] * sizes["heads"],
        flops=_delta_flops(task),
        bands=bands,
        norm_eps=scalars.literal(op.norm_eps, DType.F32),
        snapshots=_snapshots(kernel),
        **sizes,
    )


def _chunked(task: Task) -> Iterator[Launch]:
    """For prompts: all that does not depend on the state is worked out first, for every chunk at once."""
    tokens, heads, _ = task.node.inputs[2].shape
    mixing = scratch("mixing", (tokens, heads, 2 * _CHUNK + 4))
    kernel = Kernel("delta_mixing", task)
    sizes = _read_delta(kernel, "q", "k", "log_decay", "rate")
    kernel.writer("store", mixing, run=4)
    yield kernel.launch(
        "recurrent/delta_mixing",
        threads=_CHUNK * _CHUNK // 4,
        groups=((tokens - 1) // _CHUNK + sizes["segments"]) * heads,
        flops=16 * _CHUNK * tokens * heads * sizes["key_quads"],
        chunk=_CHUNK,
        **sizes,
    )

    kernel = Kernel("delta_scan", task)
    sizes = _read_delta(kernel, "q", "k", "v")
    kernel.reader("load_mixing", mixing(), run=4)
    answers = _write_answers(kernel)
    # The state's columns are independent, so a workgroup takes as many quads of them as its memory holds.
    room = min(8, task.profile.workgroup_bytes // (16 * (4 * sizes["key_quads"] + 2 * _CHUNK)))
    columns = max(count for count in range(1, room + 1) if sizes["value_quads"] % count == 0)
    yield kernel.launch(
        "recurrent/delta_scan",
        threads=_CHUNK * columns,
        groups=sizes["segments"] * heads * (sizes["value_quads"] // columns),
        flops=_delta_flops(task),
        chunk=_CHUNK,
        columns=columns,
        snapshots=_snapshots(kernel),
        **sizes,
    )
    yield _gated_norm(task, answers)


def _serial(task: Task) -> Iterator[Launch]:
    kernel = Kernel("delta_serial", task)
    sizes = _read_delta(kernel, "q", "k", "v", "log_decay", "rate")
    answers, threads = _write_answers(kernel), kernel.threads(32)
    yield kernel.launch(
        "recurrent/delta_serial",
        threads=threads,
        groups=expr.ceildiv(sizes["segments"] * sizes["heads"] * sizes["value_quads"], threads),
        flops=_delta_flops(task),
        snapshots=_snapshots(kernel),
        **sizes,
    )
    yield _gated_norm(task, answers)


def _gated_norm(task: Task, answers: Value) -> Launch:
    op, (gain, gate) = task.node.op, task.node.inputs[5:7]
    assert isinstance(op, GatedDeltaRule)
    normed = Norm(op.norm_eps, center=False)(as_rows(answers), gain)
    return rescale(replace(task, node=normed.node, results=(normed * as_rows(gate),)))


def _read_delta(kernel: Kernel, *names: str) -> dict[str, Any]:
    """Add readers of these operands, and give the constants that all of the rule's templates share."""
    operands = dict(zip(_DELTA_OPERANDS, kernel.task.node.inputs, strict=False))
    for name in names:
        kernel.reader(f"load_{name}", operands[name], run=4 if name in _BY_QUADS else 1)
    key_heads, key_dim, heads, value_dim = (expr.upper(n) for name in "kv" for n in operands[name].shape[1:])
    return _read_segments(kernel) | {
        "heads": heads,
        "sharing": heads // key_heads,
        "key_quads": key_dim // 4,
        "value_quads": value_dim // 4,
        "unit_eps": scalars.literal(UNIT_EPS, DType.F32),
        "scale": scalars.literal(key_dim**-0.5, DType.F32),
    }


def _read_segments(kernel: Kernel) -> dict[str, Any]:
    segments = kernel.task.node.inputs[-1]
    kernel.reader("load_segment", segments)
    return {"segments": segments.shape[0], "fields": Segment._fields}


def _write_answers(kernel: Kernel) -> Value:
    answers = scratch("answers", kernel.task.node.inputs[2].shape)
    kernel.writer("store", answers, run=4)
    return answers()


def _snapshots(kernel: Kernel) -> str:
    return kernel.raw_array(kernel.task.targets[1], "vec4f")


def _delta_flops(task: Task) -> expr.Size:
    _, k, v, *_ = task.node.inputs
    return 7 * v.numel * k.shape[2]
