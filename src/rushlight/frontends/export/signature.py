"""How a module's nested arguments and results map to a method's flat ones."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import ConstantArgument, InputKind, OutputKind
from torch.utils import _pytree as pytree

from rushlight.core.errors import InputError
from rushlight.frontends.export.tensors import as_arrays


def with_flat_results(program: ExportedProgram) -> ExportedProgram:
    """ExecuTorch cannot write some structures, such as what `x.max(0)` returns, and flattens all anyway."""
    root, *rest = program.module_call_graph
    flat = pytree.tree_structure((0,) * root.signature.out_spec.num_leaves)
    program = copy.copy(program)
    program._module_call_graph = [replace(root, signature=replace(root.signature, out_spec=flat)), *rest]
    return program


class Signature:
    def __init__(self, program: ExportedProgram, module: Any) -> None:
        self._in_spec, self._out_spec = program.call_spec
        specs = program.graph_signature
        self._arguments = [spec.arg for spec in specs.input_specs if spec.kind is InputKind.USER_INPUT]
        inputs = [argument for argument in self._arguments if not isinstance(argument, ConstantArgument)]
        names = [argument.name for argument in inputs]
        self.changed = [
            names.index(spec.target)
            for spec in specs.output_specs
            if spec.kind is OutputKind.USER_INPUT_MUTATION
        ]
        self._skeleton = pytree.tree_unflatten(self._arguments, self._in_spec)
        positional, named = self._skeleton
        # An `ExportedProgram` knows only the arguments that it was given.
        self._parameters = list(program.module_call_graph[0].signature.forward_arg_names or ())
        declared = [*self._parameters]
        if isinstance(module, torch.nn.Module):
            formals = inspect.signature(module.forward).parameters.values()
            self._parameters = [x.name for x in formals if x.kind is x.POSITIONAL_OR_KEYWORD]
            declared = [x.name for x in formals]

        given = *zip(self._parameters, positional, strict=False), *named.items()
        keywords = {id(x): key for key, x in given}
        self.names = [keywords.get(id(argument), argument.name) for argument in inputs]
        """Of the method's inputs. One within a structure is named by its path, as `pair_a`."""
        in_order = [positional, *(named[key] for key in dict.fromkeys([*declared, *named]) if key in named)]
        self.declared_order = [inputs.index(x) for x in pytree.tree_leaves(in_order) if x in inputs]
        """The positions of the method's inputs, in the order of the module's signature."""

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """The method's inputs. What the export baked in must be passed again unchanged."""
        inputs = []
        try:
            leaves = self._in_spec.flatten_up_to(self._as_examples(list(args), dict(kwargs)))
        except (ValueError, KeyError) as error:
            positional, named = pytree.tree_map(lambda argument: argument.name, self._skeleton)
            spelled = ", ".join([*map(str, positional), *(f"{key}=..." for key in named)])
            raise InputError(f"the arguments must be laid out as the examples were: ({spelled})") from error
        for leaf, argument in zip(leaves, self._arguments, strict=True):
            if not isinstance(argument, ConstantArgument):
                inputs.append(leaf)
            elif not isinstance(leaf, int | float | str | None) or leaf != argument.value:
                raise InputError(
                    f"{argument.name} was {argument.value!r} when the model was compiled, and cannot change; "
                    "compile it again, or pass a tensor"
                )
        for position in self.changed:
            _check_changeable(position, inputs)
        return inputs

    def unflatten(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> Any:
        """The module's result. Inputs that it changes in place are changed here too."""
        count = len(outputs) - len(self.changed)
        for position, value in zip(self.changed, outputs[count:], strict=True):
            if isinstance(target := inputs[position], torch.Tensor):
                target.detach().copy_(value)
            elif isinstance(target, np.ndarray):
                target[...] = value
        return pytree.tree_unflatten(outputs[:count], self._out_spec)

    def _as_examples(self, args: list[Any], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The arguments, each by position or by keyword as its example was given."""
        count = len(self._skeleton[0])
        while count < len(args) <= len(self._parameters) and self._parameters[len(args) - 1] not in kwargs:
            kwargs[self._parameters[len(args) - 1]] = args[-1]
            del args[-1]
        while len(args) < min(count, len(self._parameters)) and self._parameters[len(args)] in kwargs:
            args.append(kwargs.pop(self._parameters[len(args)]))
        return tuple(args), kwargs


def _check_changeable(position: int, inputs: Sequence[Any]) -> None:
    """Each input gets a buffer of its own, so a change to one would not be seen through another."""
    arrays = as_arrays(inputs)
    target = arrays.pop(position)
    overlaps = (np.shares_memory(target, other) for other in arrays if isinstance(other, np.ndarray))
    if isinstance(target, np.ndarray) and (not target.flags.writeable or any(overlaps)):
        raise InputError(
            f"the module changes input {position} in place, so it must be writable and share no memory "
            "with another input; pass a copy"
        )
