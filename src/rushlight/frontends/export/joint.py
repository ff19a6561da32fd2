"""A module's loss and gradients as one graph, from PyTorch's autograd.

Autograd runs on the module itself. An export of it would have lost its `no_grad` blocks and the backward
passes of its custom functions.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch._guards import detect_fake_mode
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from rushlight import ir
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import Error, InputError, UnsupportedError
from rushlight.frontends.export.assumptions import sizes_that_cannot_be_one
from rushlight.frontends.export.attributes import Snapshot
from rushlight.frontends.export.losses import FusingLosses
from rushlight.frontends.export.prepare import Prepared
from rushlight.frontends.export.signature import Signature
from rushlight.frontends.export.symbols import Symbols
from rushlight.frontends.export.tensors import to_numpy, to_tensor, user_inputs
from rushlight.frontends.objective import Objective, name_of
from rushlight.ir.graph import Guard, substitute

_ONE_IS_SPECIAL = (
    "the module takes another path when a dynamic size is 1, and only the path for 2 and up was traced; "
    "leave such a batch out"
)


class Joint:
    """A module, traced for training. The module itself is left as it was."""

    def __init__(
        self, module: Any, args: Sequence[Any] | None, kwargs: Mapping[str, Any] | None, dynamic_shapes: Any
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise InputError(f"expected a torch.nn.Module or a training .pte, not {type(module).__name__}")
        self._module = module
        self._trained = {name: x for name, x in module.named_parameters() if x.requires_grad}
        frozen = {name: x for name, x in module.named_parameters() if not x.requires_grad}
        self._held = frozen | dict(module.named_buffers())
        if not self._trained:
            raise InputError("no parameter of the module has requires_grad, so there is nothing to train")
        snapshot, saved = Snapshot(module), [(x, x.clone()) for x in module.buffers()]
        try:
            forward = Prepared(module, args, kwargs, dynamic_shapes)
            self.signature = Signature(forward.captured, module)
            self.objective = self._trace(forward)
        finally:  # The checks run the module, and a batch norm changes its statistics without saying so.
            snapshot.restore()
            for buffer, values in saved:
                buffer.data.copy_(values)

    def state_dict(self, trained: Mapping[str, Array]) -> dict[str, Any]:
        """The module's, with these values. A tied parameter appears under each of its names."""
        names = {id(x): name for name, x in (self._trained | self._held).items() if name in trained}
        return {
            key: to_tensor(trained[names[id(x)]]).to(x.dtype) if id(x) in names else _copied(x)
            for key, x in self._module.state_dict(keep_vars=True).items()
        }

    def _trace(self, forward: Prepared) -> Objective:
        program = forward.captured
        fakes = [node.meta["val"] for node in user_inputs(program)]
        leaves = program.call_spec.in_spec.flatten_up_to(program.example_inputs)
        if any(isinstance(x, torch.SymInt) for x in fakes):
            raise UnsupportedError("an int that changes between steps must be passed as a tensor")
        fakes = [x for x in fakes if isinstance(x, torch.Tensor)]
        examples = [x for x in leaves if isinstance(x, torch.Tensor)]
        step, used = self._differentiate(leaves, program.call_spec.in_spec, fakes)

        parameters = [x.detach() for x in self._trained.values()]
        symbols = Symbols(program.range_constraints)
        axes = [{axis: _dim(size, symbols) for axis, size in enumerate(x.shape)} for x in fakes]
        is_dynamic = any(isinstance(size, torch.SymInt) for x in fakes for size in x.shape)
        shapes = (axes, [None] * len(parameters)) if is_dynamic else None
        graph = Prepared(step, (examples, parameters), None, shapes).trace(DType.F32)
        if len(graph.outputs) != 1 + len(used):
            raise UnsupportedError(
                "the module changes a trainable parameter in place, which is not supported"
            )
        if is_dynamic and sizes_that_cannot_be_one(forward.eager, forward.functional, program.example_inputs):
            sizes = (size for x in graph.inputs for size in x.shape if not isinstance(size, int))
            graph = replace(graph, guards=(*graph.guards, *(Guard(2, n, _ONE_IS_SPECIAL) for n in sizes)))
        return self._with_state(graph, len(examples), used)

    def _differentiate(self, leaves: list[Any], layout: Any, fakes: list[Any]) -> tuple[_Step, list[str]]:
        """The step, and the names of the parameters that get a gradient."""
        used: list[str] = []

        def run(inputs: list[Any], parameters: list[Any], held: list[Any]) -> list[Any]:
            given = (x.clone() for x in inputs)
            args, kwargs = layout.unflatten(next(given) if isinstance(x, torch.Tensor) else x for x in leaves)
            tensors = dict(zip([*self._trained, *self._held], [*parameters, *held], strict=True))
            with FusingLosses():
                loss = _loss_of(torch.func.functional_call(self._module, tensors, args, kwargs))
            in_order = torch.autograd.grad(loss, parameters, allow_unused=True)
            gradients = dict(zip(self._trained, in_order, strict=True))
            used.extend(name for name, gradient in gradients.items() if gradient is not None)
            for name, old in zip(self._held, held, strict=True):
                if tensors[name] is not old:  # The module has assigned a new tensor to a buffer.
                    old.copy_(tensors[name].detach())
            return [loss.detach(), *(gradients[name] for name in used)]

        mode = detect_fake_mode(fakes)
        if mode is None:
            raise InputError("a training step needs a tensor among its inputs")

        def faked(x: torch.Tensor) -> Any:
            return mode.from_tensor(x.detach(), static_shapes=True).requires_grad_(x.requires_grad)

        parameters, held = (list(map(faked, group.values())) for group in (self._trained, self._held))
        try:
            with (
                torch.enable_grad(),
                torch.backends.mkldnn.flags(enabled=False, allow_tf32=None, fp32_precision=None),
            ):
                traced = make_fx(run, _backward_rules(), tracing_mode="symbolic")(fakes, parameters, held)
        except Error:
            raise
        except Exception as error:
            raise UnsupportedError(f"PyTorch cannot trace the module's backward pass: {error}") from error
        return _Step(traced, list(self._held.values()), fakes), used

    def _with_state(self, graph: ir.Graph, inputs: int, used: Sequence[str]) -> Objective:
        """Parameters become f32 state whatever their type, since half precision would lose small steps."""
        states, replacements = {}, {}
        for (name, tensor), given in zip(self._trained.items(), graph.inputs[inputs:], strict=True):
            states[name] = ir.State(name, tuple(tensor.shape), DType.F32, partial(to_numpy, tensor))()
            replacements[given] = ir.cast(states[name], given.dtype)
        names = {_Step.buffer_name(number): name for number, name in enumerate(self._held)}
        for buffer in graph.updates:
            if name_of(buffer) in names and isinstance(buffer.op, ir.State):
                replacements[buffer] = replace(buffer.op, name=names[name_of(buffer)])()
        graph = substitute(replace(graph, inputs=graph.inputs[:inputs]), replacements)
        return Objective(graph, tuple(states[name] for name in used))


class _Step(torch.nn.Module):  # type: ignore[misc]
    """A traced step in a form that can be exported: buffers and frozen parameters are its own."""

    def __init__(self, traced: Any, held: Sequence[Any], fakes: Sequence[Any]) -> None:
        super().__init__()
        self.traced = traced
        self.names = [self.buffer_name(number) for number in range(len(held))]
        for name, tensor in zip(self.names, held, strict=True):
            self.register_buffer(name, tensor.detach())
        sizes, shape_env = [size for x in fakes for size in x.shape], fakes[0].fake_mode.shape_env
        self.dynamic = [number for number, size in enumerate(sizes) if isinstance(size, torch.SymInt)]
        self.guards = shape_env.produce_guards_expression([sizes[number] for number in self.dynamic])
        self.check = lambda sizes: shape_env.evaluate_guards_expression(self.guards or "True", sizes)

    @staticmethod
    def buffer_name(number: int) -> str:
        return f"held_{number}"

    def forward(self, inputs: list[Any], parameters: list[Any]) -> Any:
        # Testing the sizes as the module did makes this export assume of them what the module's did.
        sizes = [size for x in inputs for size in x.shape]
        torch._check(self.check([sizes[number] for number in self.dynamic]))
        return self.traced(inputs, parameters, [getattr(self, name) for name in self.names])


def _backward_rules() -> dict[Any, Any]:
    """For backward ops such as SiLU's, which an export would keep whole whatever rules it is given."""
    ops = (op for op in decomposition_table if isinstance(op, torch._ops.OpOverload))
    return {op: decomposition_table[op] for op in ops if "_backward" in op.name() and op._can_decompose()}


def _dim(size: Any, symbols: Symbols) -> Any:
    if isinstance(size, int):
        return Dim.STATIC
    return Dim.DYNAMIC(min=max(1, symbols.least(size)), max=symbols.bounds(size)[1])


def _loss_of(results: Any) -> Any:
    loss = next(iter(pytree.tree_leaves(results)), None)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1 or not loss.is_floating_point():
        given = f"{loss.dtype} of shape {list(loss.shape)}" if isinstance(loss, torch.Tensor) else repr(loss)
        raise InputError(f"the module must return its loss first, as a single float, but returns {given}")
    if not loss.requires_grad:
        raise InputError("the module's loss depends on no trainable parameter")
    return loss


def _copied(x: Any) -> Any:
    return x.detach().clone() if isinstance(x, torch.Tensor) else x
