"""What PyTorch makes of a case: the module to export, and the results to expect."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from rushlight.core.dtypes import Array
from rushlight.frontends.export import capture
from rushlight.frontends.export.tensors import to_numpy, to_tensor
from rushlight.testing.cases import Call, Case
from rushlight.testing.compare import is_inexact, mismatch
from rushlight.testing.inputs import Dim, Formula, array_of
from rushlight.testing.manifest import Expectation, Script


class Function(torch.nn.Module):  # type: ignore[misc]
    """A module that calls a function, or another module, with positional inputs."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *inputs: Any) -> Any:
        return self.function(*inputs)


@dataclass(frozen=True)
class Traced:
    program: torch.export.ExportedProgram
    script: Script


def trace_case(case: Case) -> Traced:
    module = Function(copy.deepcopy(case.module)).eval()
    examples = tuple(to_tensor(array_of(given)) for given in case.inputs_of(Call(), 0))
    dims = {dim: torch.export.Dim(dim.name, min=dim.min, max=dim.max) for dim in case.dims}
    axes = tuple(
        {axis: dims[size] for axis, size in enumerate(given.shape) if isinstance(size, Dim)}
        for given in case.inputs
    )
    shapes = (axes,) if dims else None
    if case.prepare:
        module = case.prepare(module, examples, shapes)
    program = capture(module, examples, None, shapes)
    return Traced(program, _script(case, module))


def _script(case: Case, module: torch.nn.Module) -> Script:
    assert case.atol is not None and case.rtol is not None
    eager = copy.deepcopy(module)
    is_checked = case.golden_dtype == "float64" and not case.golden_fn
    precise = copy.deepcopy(module)._apply(_widened) if is_checked else None
    calls = []
    for number, call in enumerate(case.all_calls()):
        inputs = case.inputs_of(call, number)
        outputs = {} if call.error else _run(case.golden_fn or eager, inputs, lambda tensor: tensor)
        if precise and not call.error:
            try:
                goldens = _run(precise, inputs, _widened)
            except RuntimeError as error:
                raise AssertionError('it does not run in float64; set golden_dtype="float32"') from error
            for label, native in outputs.items():
                if is_inexact(native):
                    with np.errstate(over="ignore"):
                        outputs[label] = goldens[label].astype(native.dtype)
                    if problem := mismatch(native, outputs[label], case.atol, case.rtol):
                        raise AssertionError(f"eager PyTorch disagrees with float64: {label} {problem}")
        calls.append(
            Expectation(inputs, outputs, call.routes, call.software_routes, call.dispatches, call.error)
        )
    return Script(calls, case.atol, case.rtol, case.load_options, case.limits)


def _widened(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.to(
        {torch.float32: torch.float64, torch.complex64: torch.complex128}.get(tensor.dtype, tensor.dtype)
    )


def _run(
    function: Callable[..., Any], inputs: Sequence[Formula | Array], convert: Callable[[Any], Any]
) -> dict[str, Array]:
    with torch.no_grad():
        return labelled(function(*(convert(to_tensor(array_of(given))) for given in inputs)))


def labelled(results: Any) -> dict[str, Array]:
    return {
        f"output{pytree.keystr(path)}": np.array(to_numpy(leaf) if isinstance(leaf, torch.Tensor) else leaf)
        for path, leaf in pytree.tree_leaves_with_path(results)
    }
