"""Routing tokens to experts. The products with the experts' matrices are in `matmul/grouped.py`."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir.experts import RouteTokens
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Launch, Route, Stored, Task, at_most, scratch

_WEIGHTS, _ROWS, _TOKENS, _GROUPS = range(4)


def routing_routes(task: Task) -> Iterator[Route]:
    tokens = task.node.inputs[0].shape[0]
    yield Route("route_one_token", lambda: [_choose(task, None)], at_most(tokens, 1))
    yield Route("route_tokens", partial(_choose_then_group, task))


def _choose_then_group(task: Task) -> list[Launch]:
    tokens, experts = task.node.inputs[0].shape
    chosen = scratch("chosen", task.node.outputs[_ROWS].shape, DType.I32)
    kernel = Kernel("group_by_expert", task)
    kernel.reader("load_choice", chosen())
    _write_order(kernel)
    group = kernel.launch(
        "experts/group",
        threads=kernel.threads(16 if task.profile.software else 256),
        groups=experts,
        flops=0,
        tokens=tokens,
        experts=experts,
        top_k=chosen.shape[1],
    )
    return [_choose(task, chosen), group]


def _choose(task: Task, chosen: Stored | None) -> Launch:
    """A workgroup for each token. Without `chosen` there is one token, whose workgroup sorts the rows too."""
    op, [scores] = task.node.op, task.node.inputs
    assert isinstance(op, RouteTokens)
    tokens, experts = scores.shape
    kernel = Kernel("choose_experts", task)
    kernel.reader("load_score", scores)
    kernel.writer("store_weight", _WEIGHTS)
    if chosen:
        kernel.writer("store_choice", chosen)
    else:
        _write_order(kernel)
    return kernel.launch(
        "experts/choose",
        threads=kernel.threads(max(32, min(256, expr.upper(experts)))),
        groups=tokens,
        flops=tokens * experts,
        experts=experts,
        top_k=op.top_k,
        renormalize=op.renormalize,
        alone=chosen is None,
    )


def _write_order(kernel: Kernel) -> None:
    for name, output in (("store_row", _ROWS), ("store_token", _TOKENS), ("store_group", _GROUPS)):
        kernel.writer(name, output)
