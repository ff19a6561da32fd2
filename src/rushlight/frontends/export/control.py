"""PyTorch's control flow, as ours."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torch.fx import GraphModule

from rushlight import ir
from rushlight.ir import control
from rushlight.ir.control import Block
from rushlight.ir.measuring import truth

Inline: TypeAlias = Callable[[GraphModule, Sequence[Any], Block | None], list[Any]]
"""Traces a subgraph on some operands, within a block or else in place, and gives its results."""


def _cond(
    inline: Inline, holds: Any, then: GraphModule, otherwise: GraphModule, operands: Sequence[Any]
) -> list[Any]:
    if isinstance(holds := truth(holds), int):
        return inline(then if holds else otherwise, operands, None)

    def branch(module: GraphModule) -> control.Branch:
        return lambda block: inline(module, list(map(block.capture, operands)), block)

    return control.cond(holds, branch(then), branch(otherwise))


def _while_loop(
    inline: Inline, test: GraphModule, step: GraphModule, initial: Sequence[Any], fixed: Sequence[Any]
) -> list[Any]:
    """The test is traced twice: before the loop, and at the end of its body."""

    def body(block: Block, carried: list[ir.Value]) -> tuple[list[Any], Any]:
        captured = list(map(block.capture, fixed))
        finals = inline(step, [*carried, *captured], block)
        return finals, truth(inline(test, [*finals, *captured], block)[0])

    return control.while_loop(initial, truth(inline(test, [*initial, *fixed], None)[0]), body)


def _scan(
    inline: Inline, step: GraphModule, initial: Sequence[Any], xs: Sequence[ir.Value], fixed: Sequence[Any]
) -> list[Any]:
    count = xs[0].shape[0]
    for x in xs:
        ir.require_equal(x.shape[0], count, "the lengths of what a loop runs over")

    def body(block: Block, carried: list[ir.Value]) -> list[Any]:
        slices = [ir.reshape(ir.narrow(block.capture(x), 0, block.round, 1), x.shape[1:]) for x in xs]
        return inline(step, [*carried, *slices, *map(block.capture, fixed)], block)

    return control.counted_loop(initial, count, body)


def _map(inline: Inline, step: GraphModule, xs: Sequence[ir.Value], fixed: Sequence[Any]) -> list[Any]:
    return _scan(inline, step, (), xs, fixed)


# By the name of the higher-order op. Each takes that op's arguments after an `Inline`.
CONTROL_FLOW: dict[str, Callable[..., list[Any]]] = {
    "cond": _cond,
    "while_loop": _while_loop,
    "scan": _scan,
    "map_impl": _map,
}
