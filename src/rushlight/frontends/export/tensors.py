"""A program's tensors, and torch's types as ours."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, InputSpec, OutputKind
from torch.fx import Node

from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import UnsupportedError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def dtype_of(tensor: torch.Tensor) -> DType:
    try:
        return DType(str(tensor.dtype).removeprefix("torch."))
    except ValueError:
        raise UnsupportedError(f"tensors of {tensor.dtype} are not supported") from None


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy()).view(DType.BF16.numpy)
    return np.asarray(tensor.numpy())


def to_tensor(array: Array) -> torch.Tensor:
    array = np.array(array, order="C")
    if array.dtype == DType.BF16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def as_arrays(items: Iterable[Any]) -> list[Any]:
    return [to_numpy(item) if isinstance(item, torch.Tensor) else item for item in items]


def identity_of(tensor: torch.Tensor) -> Hashable:
    """What two tensors share if they are one. A conjugate lies in its original's memory."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.is_conj(), tensor.is_neg()


def placeholders(program: ExportedProgram) -> dict[Node, InputSpec]:
    """The graph's inputs in order, each with what it stands for."""
    nodes = program.graph.find_nodes(op="placeholder")
    return dict(zip(nodes, program.graph_signature.input_specs, strict=True))


def user_inputs(program: ExportedProgram) -> list[Node]:
    """The placeholders for the caller's arguments, those that the export baked in too."""
    return [node for node, spec in placeholders(program).items() if spec.kind is InputKind.USER_INPUT]


def held_tensor(program: ExportedProgram, target: str) -> Any:
    """A parameter, a buffer or a constant."""
    return program.state_dict.get(target, program.constants.get(target))


def mutated_targets(program: ExportedProgram) -> set[str]:
    """The buffers and parameters that a functional program changes."""
    kinds = (OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
    return {spec.target for spec in program.graph_signature.output_specs if spec.kind in kinds}
