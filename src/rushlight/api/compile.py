"""`rushlight.compile`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rushlight.api.arrays import is_torch, to_torch
from rushlight.api.device import Device, gpu_of
from rushlight.api.export_support import require_package
from rushlight.api.model import Model
from rushlight.api.program import Program
from rushlight.core.dtypes import float_type
from rushlight.runtime.executor import Executable
from rushlight.runtime.tensor import Tensor, assign

if TYPE_CHECKING:
    from rushlight.frontends.export import Signature


class CompiledProgram(Program):
    """A program that is called as its module was."""

    def __init__(self, executable: Executable, model: Model, signature: Signature) -> None:
        super().__init__(executable, model)
        self._signature = signature

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = self._signature.flatten(args, kwargs)
        outputs = self.load_method("forward").execute(inputs)
        changed = self._signature.changed
        for index, position in enumerate(changed, len(outputs) - len(changed)):
            if isinstance(target := inputs[position], Tensor):
                assign(target, outputs[index])
            elif isinstance(outputs[index], Tensor) and is_torch(target):
                outputs[index] = to_torch(outputs[index].numpy())
        return self._signature.unflatten(inputs, outputs)


def compile(
    module: Any,
    args: Sequence[Any] | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: Any = None,
    device: Device | None = None,
    kv_cache: str = "f16",
    precision: str = "f32",
) -> CompiledProgram:
    """Compile a PyTorch model for a GPU.

    The program takes and returns what the module does. Its method `forward` takes the tensors among the
    examples, flattened, and returns the flattened results followed by any inputs that the module changes.
    Its bundle takes them by name, or in the order of the module's signature.

    Args:
        module: an `nn.Module`, or an `ExportedProgram`, which needs no examples.
        args: example positional arguments.
        kwargs: example keyword arguments.
        dynamic_shapes: as for `torch.export.export`. Each `Dim` needs a `max`.
        device: by default, one shared device on the best adapter.
        kv_cache: "f16" or "f32", for an LLM's keys and values.
        precision: "f16" rounds the operands of matrix products and convolutions to f16.
    """
    cache_dtype, activations = float_type("kv_cache", kv_cache), float_type("precision", precision)
    require_package("torch", "compile")
    from rushlight.frontends import export

    gpu = gpu_of(device)
    prepared = export.Prepared(module, args, kwargs, dynamic_shapes)
    graph, signature = prepared.trace(cache_dtype), prepared.signature
    to_bundle = Model({"forward": graph.with_inputs_in(signature.declared_order)}, activations)
    return CompiledProgram(Model({"forward": graph}, activations).load(gpu), to_bundle, signature)
