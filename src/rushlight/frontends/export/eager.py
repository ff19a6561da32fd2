"""What PyTorch itself computes for a program, to check ours against."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx import Interpreter, Node
from torch.utils import _pytree as pytree

from rushlight.core.dtypes import Array
from rushlight.frontends.export.tensors import as_arrays, held_tensor, mutated_targets, to_numpy


def run_eager(
    module: Any, program: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    """The module's flattened results. Neither it nor the arguments change."""
    module = module.module() if isinstance(module, ExportedProgram) else module
    module = copy.deepcopy(module) if mutated_targets(program) else module
    args, kwargs = copy.deepcopy((args, kwargs))
    with torch.no_grad():
        return as_arrays(pytree.tree_leaves(module(*args, **kwargs)))


def intermediates(
    program: ExportedProgram, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> dict[Node, Array]:
    """Each tensor that a functional program computes and uses, in order."""
    given = iter(program.call_spec.in_spec.flatten_up_to((tuple(args), dict(kwargs))))
    inputs = [
        next(given) if spec.kind is InputKind.USER_INPUT else held_tensor(program, spec.target)
        for spec in program.graph_signature.input_specs
    ]
    interpreter = Interpreter(program.graph_module, garbage_collect_values=False)
    with torch.no_grad():
        interpreter.run(*inputs, enable_io_processing=False)
    return {
        node: to_numpy(value)
        for node, value in interpreter.env.items()
        if node.op == "call_function" and node.users and isinstance(value, torch.Tensor)
    }


def describe(node: Node) -> tuple[str, str]:
    """The op that makes a node's tensor, and where it is in the model."""
    while not hasattr(node.target, "_schema") and node.all_input_nodes:  # One result among several.
        node = node.all_input_nodes[0]
    modules = [path for path, _ in node.meta.get("nn_module_stack", {}).values() if path]
    frames = [
        line.strip() for line in (node.stack_trace or "").splitlines() if line.strip().startswith("File ")
    ]
    place = ", ".join([f"node {node.name}", *(f"module {path}" for path in modules[-1:]), *frames[-1:]])
    return str(node.target).removesuffix(".default"), place
