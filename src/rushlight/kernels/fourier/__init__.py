"""One pass of a Fourier transform, with a thread for each butterfly."""

from __future__ import annotations

import math
from collections.abc import Iterator

from rushlight.ir.fourier import Butterflies
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Launch, Route, Task

_QUARTER_TURNS = ("{0}", "vec2f({0}.y, -{0}.x)", "(-{0})", "vec2f(-{0}.y, {0}.x)")


def butterfly_routes(task: Task) -> Iterator[Route]:
    yield Route("butterflies", lambda: [_butterflies(task)])


def _butterflies(task: Task) -> Launch:
    op, (x, roots) = task.node.op, task.node.inputs
    assert isinstance(op, Butterflies)
    rows, length, _ = x.shape
    kernel = Kernel("butterflies", task)
    kernel.reader("load", x)
    if op.span > 1:
        kernel.reader("load_root", roots)
    kernel.writer("store")
    turns = [_turn(k, op.radix) for k in range(op.radix)]
    each = length // op.radix
    constants = {"radix": op.radix, "span": op.span, "each": each, "turns": turns}
    return kernel.launch_jobs("fourier/butterflies", rows * each, 8 * op.radix**2, **constants)


def _turn(k: int, radix: int) -> str:
    """A format string that multiplies its argument by `exp(-2 pi i k / radix)`.

    Quarter turns multiply by nothing: whether infinity times a literal 0 is NaN would be up to the driver.
    """
    quarters, rest = divmod(4 * k, radix)
    if rest == 0:
        return _QUARTER_TURNS[quarters]
    angle = -math.tau * k / radix
    return f"times({{0}}, vec2f({math.cos(angle):.9f}, {math.sin(angle):.9f}))"
