"""Traces the branches and loops of a `.pte`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

from rushlight import ir
from rushlight.core.errors import FormatError, UnsupportedError
from rushlight.core.expr import Expr
from rushlight.formats import jumps
from rushlight.frontends.pte.scope import Scope
from rushlight.ir import control
from rushlight.ir.measuring import as_size, truth

TraceCalls: TypeAlias = Callable[[Scope, Sequence[Any]], dict[ir.Value, ir.Value]]
"""Traces calls in a scope, and gives the changes that delegates among them make to their own state."""


def trace_branch(scope: Scope, branch: jumps.Branch[Any], trace_calls: TraceCalls) -> None:
    sides = [partial(_results, scope, trace_calls, calls, {}) for calls in branch.blocks]
    results = control.cond(truth(_operand(scope, branch.condition)), *sides)
    for position, result in zip(branch.results, results, strict=True):
        scope.set(position, result)


def trace_loop(scope: Scope, loop: jumps.Loop[Any], trace_calls: TraceCalls) -> None:
    def body(block: control.Block, carried: list[ir.Value]) -> list[ir.Value]:
        given = {loop.counter: block.round, **dict(zip(loop.results, carried, strict=False))}
        return _results(scope, trace_calls, loop.blocks[0], given, block)

    initial = [control.as_tensor(_operand(scope, position)) for position in loop.initial]
    results = control.counted_loop(initial, as_size(control.as_tensor(_operand(scope, loop.count))), body)
    for position, result in zip(loop.results, results, strict=True):
        scope.set(position, result)


def _results(
    scope: Scope,
    trace_calls: TraceCalls,
    calls: jumps.Block[Any],
    given: dict[int, Any],
    block: control.Block,
) -> list[ir.Value]:
    inner = scope.within(block.capture)
    for position, value in given.items():
        inner.set(position, value)
    if trace_calls(inner, calls.calls) or inner.updates:
        raise UnsupportedError("it changes a buffer within a branch or a loop; return the new value instead")
    return [control.as_tensor(_operand(inner, position)) for position in calls.results]


def _operand(scope: Scope, position: int) -> Any:
    if not isinstance(value := scope.get(position), ir.Value | Expr | int):
        raise FormatError("it is damaged: a branch or a loop is given what is no tensor or integer")
    return value
