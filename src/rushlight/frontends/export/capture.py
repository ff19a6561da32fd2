"""From what a user passes to an `ExportedProgram`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from rushlight.core.errors import InputError, UnsupportedError
from rushlight.frontends.export.attributes import watching
from rushlight.frontends.export.ceilings import require_bounds
from rushlight.frontends.export.tensors import to_tensor


def capture(
    module: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> ExportedProgram:
    """A program in which every input's size has an upper bound."""
    program = capture_with_changes(module, args, kwargs, dynamic_shapes)[0]
    require_bounds(program)
    return program


def capture_with_changes(
    module: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
) -> tuple[ExportedProgram, list[str]]:
    """A program, and the paths of the attributes that the module assigned as it was traced."""
    if isinstance(module, ExportedProgram):
        if dynamic_shapes is not None:
            raise InputError("an ExportedProgram's shapes are settled; pass dynamic_shapes to torch.export")
        return module, []
    if not isinstance(module, torch.nn.Module):
        raise InputError(f"expected a torch.nn.Module or an ExportedProgram, not {type(module).__name__}")
    args, kwargs = example_inputs(args, kwargs)
    try:
        with torch.no_grad(), watching(module) as changed:
            program = torch.export.export(module, args, kwargs, dynamic_shapes=dynamic_shapes, strict=False)
    except Exception as error:
        raise UnsupportedError(f"torch.export cannot trace {type(module).__name__}: {error}") from error
    return program, changed


def example_inputs(
    args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The examples as tensors of their own: `torch.export` takes one tensor passed twice for one input."""
    if not isinstance(args, tuple | list) and not (args is None and kwargs):
        raise InputError(f"example inputs must be a tuple, as in (x,), not {type(args).__name__}")
    if not isinstance(kwargs, Mapping | None):
        raise InputError(f"kwargs must be a dict of example inputs by name, not {type(kwargs).__name__}")
    examples = (tuple(args or ()), dict(kwargs or {}))
    examples = pytree.tree_map_only(_is_array, to_tensor, examples)
    return pytree.tree_map_only(torch.Tensor, lambda x: x.detach().clone(), examples)  # type: ignore[no-any-return]


def _is_array(x: object) -> bool:
    """NumPy's, or one on a device."""
    return hasattr(x, "__array__") and not isinstance(x, torch.Tensor | np.generic)
