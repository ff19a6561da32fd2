"""The device's part of a graph, as an `ExportedProgram`, which the export front end then traces."""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.export import ExportedProgram, ModuleCallEntry, ModuleCallSignature
from torch.export.graph_signature import (
    ExportGraphSignature,
    InputKind,
    InputSpec,
    OutputKind,
    OutputSpec,
    SymBoolArgument,
    SymFloatArgument,
    SymIntArgument,
    TensorArgument,
)
from torch.fx import Graph, GraphModule, Node
from torch.utils import _pytree as pytree

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.frontends.dynamo.weights import Weight
from rushlight.frontends.export import decompose, trace_program
from rushlight.frontends.export.ceilings import Place, capacity_in, dynamic_sizes, with_ceilings
from rushlight.ir.tracing import LARGEST_HOST_INTEGER

_ARGUMENTS = {torch.SymInt: SymIntArgument, torch.SymFloat: SymFloatArgument, torch.SymBool: SymBoolArgument}


class DeviceGraph:
    """Computes `results` from some of `sources`, the graph's inputs and constants."""

    def __init__(self, module: GraphModule, sources: Sequence[Node], results: Sequence[Node]) -> None:
        graph, inputs = _extract(module, sources, results)
        self.positions = [sources.index(node) for node in inputs]
        """Which source each of its inputs is."""
        self.fixed = {slot for slot, node in enumerate(inputs) if not _formulas(node)}
        """The inputs whose shapes never change."""
        self.is_empty = not any(node.op == "call_function" for node in graph.nodes)
        self._program = decompose(_exported(GraphModule(module, graph)))

    def holding(self, weights: Mapping[int, Weight]) -> ExportedProgram:
        """The program in which these of its inputs are constants."""
        program, signature = copy.copy(self._program), self._program.graph_signature
        specs = [
            replace(spec, kind=InputKind.CONSTANT_TENSOR, target=weights[slot].name)
            if slot in weights
            else spec
            for slot, spec in enumerate(signature.input_specs)
        ]
        program._graph_signature = ExportGraphSignature(specs, signature.output_specs)
        program._constants = {weight.name: weight.values for weight in weights.values()}
        program._guards_code = []  # Dynamo checks them, and compiles another graph if one fails.
        return program


def sizes_of(program: ExportedProgram, inputs: Sequence[Any]) -> dict[Place, int]:
    places = (place for place, _ in dynamic_sizes(program))
    return {(i, axis): inputs[i] if axis is None else inputs[i].shape[axis] for i, axis in places}


def trace(program: ExportedProgram, ceilings: Mapping[Place, int]) -> ir.Graph:
    return trace_program(with_ceilings(program, ceilings), DType.F32, capacity=capacity_in(ceilings))


def keeping_generator() -> Any:
    """Loading a program draws a seed, which must not shift those of the calls."""
    return torch.random.fork_rng(devices=[])


def new_seed() -> int:
    """For each call with random ops, so that `torch.manual_seed` makes it repeatable, as in eager."""
    return int(torch.randint(2**62, (), device="cpu"))


def _extract(
    module: GraphModule, sources: Sequence[Node], results: Sequence[Node]
) -> tuple[Graph, list[Node]]:
    """A graph of just what the results and the assertions need, and the sources that it takes, in order.

    Dynamo passes each dynamic size as an integer too. Where a tensor has that size, the tensor defines it.
    """
    needed = set(results)
    for node in reversed(module.graph.nodes):
        if node.op == "call_function" and node.is_impure(impure_random=False):
            needed.add(node)
        if node in needed:
            needed.update(node.all_input_nodes)
    tensors = [x for x in sources if x in needed and isinstance(x.meta["val"], torch.Tensor)]
    plain = [x for x in tensors if all(formula.is_Symbol for formula in _formulas(x))]
    derived = [x for x in tensors if x not in plain]
    axes = {
        size.node.expr: (x, axis)
        for x in plain
        for axis, size in enumerate(x.meta["val"].shape)
        if not isinstance(size, int)
    }
    wanted = {symbol for x in needed for formula in _formulas(x) for symbol in formula.free_symbols}
    numbers = [
        x
        for x in sources
        if isinstance(x.meta["val"], torch.SymInt) and (x in needed or x.meta["val"].node.expr in wanted)
    ]
    passed = [x for x in numbers if x.meta["val"].node.expr not in axes and _may_vary(x.meta["val"])]

    graph, copies = Graph(), {}
    for node in (inputs := [*plain, *passed, *derived]):
        copies[node] = graph.placeholder(node.name)
        copies[node].meta["val"] = node.meta["val"]
    for node in (x for x in sources if x in needed and x not in copies):
        if isinstance(number := node.meta["val"], torch.SymInt) and number.node.expr in axes:
            tensor, axis = axes[number.node.expr]
            copies[node] = graph.call_function(torch.ops.aten.sym_size.int, (copies[tensor], axis))
            copies[node].meta["val"] = number
        else:
            copies[node] = int(number) if isinstance(number, torch.SymInt) else number
    for node in module.graph.nodes:
        if node in needed and node not in copies:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in results))
    return graph, inputs


def _formulas(node: Node) -> list[Any]:
    """The dynamic sizes of a tensor, or a dynamic integer itself."""
    example = node.meta.get("val")
    sizes = example.shape if isinstance(example, torch.Tensor) else [example]
    return [x.node.expr for x in sizes if isinstance(x, torch.SymInt) and x.node.expr.free_symbols]


def _may_vary(number: torch.SymInt) -> bool:
    """Each comparison becomes a guard of Dynamo's. So does `int`, for a number that a plan cannot take."""
    return bool(number.node.expr.free_symbols and number >= 0 and number <= LARGEST_HOST_INTEGER)


def _exported(module: GraphModule) -> ExportedProgram:
    def argument(node: Node) -> Any:
        return _ARGUMENTS.get(type(node.meta["val"]), TensorArgument)(node.name)

    inputs = list(map(argument, module.graph.find_nodes(op="placeholder")))
    outputs = list(map(argument, module.graph.output_node().args[0]))
    signature = ExportGraphSignature(
        [InputSpec(InputKind.USER_INPUT, x, None) for x in inputs],
        [OutputSpec(OutputKind.USER_OUTPUT, x, None) for x in outputs],
    )
    specs = pytree.tree_structure(((0,) * len(inputs), {})), pytree.tree_structure((0,) * len(outputs))
    calls = [ModuleCallEntry("", ModuleCallSignature([], [], *specs))]
    return ExportedProgram(module, module.graph, signature, {}, {}, calls)
