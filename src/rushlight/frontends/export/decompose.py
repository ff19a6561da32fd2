"""Rewrites a program, with PyTorch's decompositions, until every op has a lowering."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.export import ExportedProgram

from rushlight.core.errors import UnsupportedError
from rushlight.frontends.export.names import every_node, is_control_flow, lowering_name, tensor_op
from rushlight.frontends.export.optimizer_steps import with_functional_steps
from rushlight.frontends.export.rules import LINALG_RULES
from rushlight.ops import LOWERINGS, require_lowerings

Rules = dict[Any, Callable[..., Any]]

_ROUNDS = 3


def decompose(program: ExportedProgram) -> ExportedProgram:
    """A functional program. An op that has a lowering stays whole, so that it reaches its own kernel."""
    program = with_functional_steps(program)
    if not _missing(program) and not any(op._schema.is_mutable for op in _ops(program)):
        return program  # Tracing it again would double the time to compile.
    table = torch.export.default_decompositions().materialize() | LINALG_RULES
    program = apply_rules(program, table)
    with suppress(UnsupportedError):  # The error below says more: which ops it was trying to remove.
        program = _beyond_core(program, table)
    require_lowerings(lowering_name(op) if isinstance(op, OpOverload) else str(op) for op in _ops(program))
    return program


def _beyond_core(program: ExportedProgram, table: Rules) -> ExportedProgram:
    """PyTorch's further rules end in its `prims`, each of which has a meaning in ATen.

    The two steps are kept apart, since some ops would otherwise turn into each other for ever.
    """
    tried: set[Any] = set()
    for _ in range(_ROUNDS):
        ops = {op for op in _missing(program) - tried if op in decomposition_table}
        if not ops:
            break
        tried |= ops
        program = apply_rules(program, table | {op: decomposition_table[op] for op in ops})
        if meanings := {op: op.impl_aten for op in _missing(program) if hasattr(op, "impl_aten")}:
            program = apply_rules(program, table | meanings)
    return program


def _ops(program: ExportedProgram) -> set[Any]:
    return {tensor_op(node) for node in every_node(program)} - {None}


def _is_lowered(op: Any) -> bool:
    return isinstance(op, OpOverload) and lowering_name(op) in LOWERINGS


def _missing(program: ExportedProgram) -> set[Any]:
    return {op for op in _ops(program) if not _is_lowered(op)}


def apply_rules(program: ExportedProgram, rules: Rules) -> ExportedProgram:
    """Apply the rules of the ops that have no lowering."""
    return apply_every_rule(program, {op: rule for op, rule in rules.items() if not _is_lowered(op)})


def apply_every_rule(program: ExportedProgram, rules: Rules) -> ExportedProgram:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)  # Torch warns of its own use of pytrees.
            return program.run_decompositions(rules)
    except Exception as error:
        if "is not functional" in str(error) and any(map(is_control_flow, every_node(program))):
            raise UnsupportedError(
                "a branch or a loop changes a tensor from outside it; return the new value instead"
            ) from error
        raise UnsupportedError(f"PyTorch cannot decompose the program: {error}") from error
