"""Rewrites a program, with PyTorch's decompositions, until every op has a lowering."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.export import ExportedProgram

from rushlight.core.errors import UnsupportedError
from rushlight.frontends.export.names import lowering_name, tensor_op
from rushlight.frontends.export.speed import quick_decompositions
from rushlight.ops import LOWERINGS, require_lowerings

_CONTROL_FLOW = {"cond", "while_loop", "map_impl", "scan", "associative_scan"}
_ROUNDS = 4


@quick_decompositions()
def decompose(program: ExportedProgram) -> ExportedProgram:
    """A functional program. An op that has a lowering stays whole, so that it reaches its own kernel."""
    if flow := sorted(_CONTROL_FLOW & {getattr(op, "__name__", "") for op in _ops(program)}):
        raise UnsupportedError(f"it uses control flow ({', '.join(flow)}), which is not supported")
    if not _missing(program) and not any(op._schema.is_mutable for op in _ops(program)):
        return program  # Tracing it again would double the time to compile.
    table = torch.export.default_decompositions().materialize()
    program = _run(program, {op: rule for op, rule in table.items() if not _is_lowered(op)})

    # Beyond the default table, rules may end in ops of their own that the user never wrote. So they are
    # tried only where needed, and the error names the ops as they stood before.
    attempt = program
    for _ in range(_ROUNDS):
        rules = {op: decomposition_table[op] for op in _missing(attempt) if op in decomposition_table}
        if not rules:
            break
        table |= rules
        attempt = _run(attempt, {op: rule for op, rule in table.items() if not _is_lowered(op)})
    if _missing(attempt):
        require_lowerings(
            lowering_name(op) if isinstance(op, OpOverload) else str(op) for op in _ops(program)
        )
    return attempt


def _ops(program: ExportedProgram) -> set[Any]:
    return {tensor_op(node) for node in program.graph.nodes} - {None}


def _is_lowered(op: Any) -> bool:
    return isinstance(op, OpOverload) and lowering_name(op) in LOWERINGS


def _missing(program: ExportedProgram) -> set[Any]:
    return {op for op in _ops(program) if not _is_lowered(op)}


def _run(program: ExportedProgram, table: dict[Any, Callable[..., Any]]) -> ExportedProgram:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # Torch warns of its own use of pytrees.
            return program.run_decompositions(table)
    except Exception as error:
        raise UnsupportedError(f"PyTorch cannot decompose the program: {error}") from error
