"""`rushlight.compile`."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from rushlight.api.arrays import is_torch, to_torch
from rushlight.api.device import Device, gpu_of
from rushlight.api.export_support import require_package
from rushlight.api.growing import Ceilings, Growing
from rushlight.api.model import Model, weight_type
from rushlight.api.program import Method, Program
from rushlight.core.dtypes import float_type
from rushlight.core.errors import InputError
from rushlight.runtime.executor import Executable
from rushlight.runtime.tensor import Tensor, assign

if TYPE_CHECKING:
    from rushlight.frontends.export import Signature
    from rushlight.frontends.export.methods import Methods


class CompiledMethod(Method):
    """A method that is called as its module was."""

    def __init__(self, executable: Executable | Growing, name: str, signature: Signature) -> None:
        super().__init__(executable, name)
        self._signature = signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs, changed = self._signature.flatten(args, kwargs), self._signature.changed
        for position in changed:
            if isinstance(target := inputs[position], Tensor) and sum(x is target for x in inputs) > 1:
                raise InputError(
                    f"the module changes input {position} in place, so pass that Tensor only once"
                )
        outputs = self.execute(inputs)
        for index, position in enumerate(changed, len(outputs) - len(changed)):
            if isinstance(target := inputs[position], Tensor):
                assign(target, outputs[index])
            elif isinstance(outputs[index], Tensor) and is_torch(target):
                outputs[index] = to_torch(outputs[index].numpy())
        return self._signature.unflatten(inputs, outputs)


class CompiledProgram(Program):
    def __init__(
        self, executable: Executable | Growing, to_bundle: Callable[[], Model], methods: Methods
    ) -> None:
        super().__init__(executable, None)
        self._methods = {name: CompiledMethod(executable, name, s) for name, s in methods.signatures.items()}
        self._to_bundle = to_bundle

    def bundle(self, folder: str | os.PathLike[str]) -> None:
        self._model = self._to_bundle()
        super().bundle(folder)


def compile(
    module: Any,
    args: Sequence[Any] | Mapping[str, Sequence[Any]] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    device: Device | None = None,
    kv_cache: str = "f16",
    precision: str = "f32",
    weights: str | None = None,
) -> CompiledProgram:
    """Compile a PyTorch model for a GPU.

    The program takes and returns what the module does. Its method `forward` takes the tensors among the
    examples, flattened, and returns the flattened results followed by any inputs that the module changes.
    Its bundle takes them by name, or in the order of the module's signature.

    Args:
        module: an `nn.Module`, or an `ExportedProgram`, which needs no examples. A dict of those gives a
            program with a method for each, which share the tensors that the modules share. The next three
            arguments are then dicts by the methods' names too.
        args: example positional arguments.
        kwargs: example keyword arguments.
        dynamic_shapes: as for `torch.export.export`. For a `Dim` with no `max`, a call that outgrows the
            program compiles it again.
        device: by default, one shared device on the best adapter.
        kv_cache: "f16" or "f32", for an LLM's keys and values.
        precision: "f16" rounds the operands of matrix products and convolutions to f16.
        weights: "f16", "int8" or "int4", to store float weights in. By default they stay as they are.
    """
    cache_dtype, activations = float_type("kv_cache", kv_cache), float_type("precision", precision)
    stored = weight_type(weights)
    require_package("torch", "compile")
    from rushlight.frontends.export.methods import Methods

    gpu, methods = gpu_of(device), Methods(module, args, kwargs, dynamic_shapes)

    def build(ceilings: Ceilings) -> Model:
        return Model(methods.trace(cache_dtype, ceilings), activations, weights=stored)

    def to_bundle(model: Model) -> Model:
        methods.require_bounds()
        order = {name: signature.declared_order for name, signature in methods.signatures.items()}
        graphs = {name: graph.with_inputs_in(order[name]) for name, graph in model.graphs.items()}
        return replace(model, graphs=graphs)

    if not any(methods.unbounded.values()):
        model = build(methods.unbounded)
        if not any(graph.capacities for graph in model.graphs.values()):
            return CompiledProgram(model.load(gpu), partial(to_bundle, model), methods)
    growing = Growing(gpu, build, methods.unbounded)
    return CompiledProgram(growing, lambda: to_bundle(build(growing.ceilings)), methods)
