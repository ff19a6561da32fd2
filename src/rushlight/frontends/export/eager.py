"""What PyTorch itself computes for a program, to check ours against."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Interpreter, Node
from torch.utils import _pytree as pytree

from rushlight.core.dtypes import Array
from rushlight.frontends.export.attributes import Snapshot
from rushlight.frontends.export.tensors import as_arrays, held_tensor, to_numpy


class Eager:
    """Runs a module or a program, and leaves it as it was. `written` are the tensors that a call changes."""

    def __init__(self, module: Any, written: Sequence[torch.Tensor]) -> None:
        self._module = module
        self._written = written

    @torch.no_grad()  # type: ignore[untyped-decorator]
    def run(self, inputs: Any, after: Any = None) -> list[Any]:
        """The flattened results for `(args, kwargs)`, which do not change.

        `after` are those of a call to make first. All that it leaves behind is kept, but in buffers.
        """
        module = self._module.module() if isinstance(self._module, ExportedProgram) else self._module
        snapshot, saved = Snapshot(module), [tensor.clone() for tensor in self._written]

        def call(given: Any, *, only_buffers: bool) -> list[Any]:
            args, kwargs = copy.deepcopy(given)
            try:
                with _same_draws():
                    results = as_arrays(pytree.tree_leaves(module(*args, **kwargs)))
                return [x.copy() if isinstance(x, np.ndarray) else x for x in results]
            finally:
                snapshot.restore(only_buffers=only_buffers)
                for tensor, values in zip(self._written, saved, strict=True):
                    tensor.copy_(values)

        if after is not None:
            with suppress(Exception):
                call(after, only_buffers=True)
        return call(inputs, only_buffers=False)


def run_graph(program: ExportedProgram, inputs: Any) -> list[Any]:
    """A functional program's flattened results for `(args, kwargs)`, whatever sizes it was exported for."""
    results = _interpret(Interpreter(program.graph_module), program, inputs)
    specs = program.graph_signature.output_specs
    return as_arrays(x for x, spec in zip(results, specs, strict=True) if spec.kind is OutputKind.USER_OUTPUT)


def intermediates(program: ExportedProgram, inputs: Any) -> dict[Node, Array]:
    """Each tensor that a functional program computes and uses, in order."""
    interpreter = Interpreter(program.graph_module, garbage_collect_values=False)
    _interpret(interpreter, program, inputs)
    return {
        node: to_numpy(value)
        for node, value in interpreter.env.items()
        if node.op == "call_function" and node.users and isinstance(value, torch.Tensor)
    }


def _interpret(interpreter: Interpreter, program: ExportedProgram, inputs: Any) -> Any:
    given = iter(program.call_spec.in_spec.flatten_up_to(inputs))
    operands = [
        next(given) if spec.kind is InputKind.USER_INPUT else held_tensor(program, spec.target)
        for spec in program.graph_signature.input_specs
    ]
    with torch.no_grad(), _same_draws():
        return interpreter.run(*operands, enable_io_processing=False)


@contextmanager
def _same_draws() -> Iterator[None]:
    """Makes runs of a model with random ops comparable, and leaves the caller's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        yield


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
