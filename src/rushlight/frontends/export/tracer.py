"""Traces a functional `ExportedProgram` into a graph."""

from __future__ import annotations

import copy
import operator
from collections.abc import Collection, Sequence
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch._guards import detect_fake_mode
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg
from torch.utils import _pytree as pytree

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import UnsupportedError
from rushlight.frontends.export.control import CONTROL_FLOW
from rushlight.frontends.export.names import (
    every_node,
    is_control_flow,
    is_functionalized,
    lowering_name,
    tensor_op,
)
from rushlight.frontends.export.sharing import Sharing
from rushlight.frontends.export.storage import check_strided
from rushlight.frontends.export.symbols import Symbols
from rushlight.frontends.export.tensors import (
    SYMBOLIC,
    dtype_of,
    held_tensor,
    identity_of,
    mutated_targets,
    placeholders,
    to_numpy,
)
from rushlight.ir.control import Block
from rushlight.ir.measuring import ANY_INTEGER, read_number
from rushlight.ir.tracing import FIRST_CAPACITY
from rushlight.ops.registry import lower

_ONE_IS_SPECIAL = (
    "the module takes another path when a dynamic size of {} is 1, and torch.export traced only the path "
    "for 2 and up; compile it separately for that size"
)


def trace_program(
    program: ExportedProgram,
    cache_dtype: DType,
    probes: Sequence[Node] = (),
    names: Sequence[str] = (),
    never_one: Collection[Any] = (),
    sharing: Sharing | None = None,
    capacity: int = FIRST_CAPACITY,
) -> ir.Graph:
    """The outputs are the module's, then the inputs that it changes; or else the values of `probes`.

    `names` are the inputs'. `never_one` are the symbols for which the program holds only from 2 up.
    `capacity` is the room for a size that depends on data and has no bound.
    """

    def build(trace: ir.Trace) -> ir.Graph:
        trace.capacity = capacity
        return _Tracer(program, cache_dtype, trace, names, never_one, sharing).run(probes)

    return ir.trace(build, cache(_seed))


def _seed() -> Array:
    """Drawn from torch's generator, and only for a model with random ops, so `torch.manual_seed` fixes it."""
    return to_numpy(torch.randint(-(2**31), 2**31, (2,), dtype=torch.int32, device="cpu"))


class _Tracer:
    def __init__(
        self,
        program: ExportedProgram,
        cache_dtype: DType,
        trace: ir.Trace,
        names: Sequence[str],
        never_one: Collection[Any],
        sharing: Sharing | None,
    ) -> None:
        self._names = dict(enumerate(names))
        self._never_one = never_one
        self._program = program
        self._cache_dtype = cache_dtype
        self._trace = trace
        self._symbols = Symbols(program.range_constraints)
        self._values: dict[Node, Any] = {}
        self._states: dict[str, ir.Value] = {}
        self._keys: dict[object, str] = {}
        self._input_count = 0
        self._sharing = sharing or Sharing()
        self._mutated = mutated_targets(program) | self._sharing.states

    def run(self, probes: Sequence[Node]) -> ir.Graph:
        graph, signature = self._program.graph, self._program.graph_signature
        for node, spec in placeholders(self._program).items():
            is_given = spec.kind is InputKind.USER_INPUT
            self._values[node] = self._input(node) if is_given else self._held(node, spec)
        mode = detect_fake_mode([node.meta.get("val") for node in self._values])
        if mode and self._program._guards_code:
            self._symbols.require_guards(mode.shape_env)
        self._trace_nodes(self._program.graph_module)
        if probes:
            return self._trace.finish([self._values[node] for node in probes])

        results, changed, updates = [], [], {}
        for result, spec in zip(graph.output_node().args[0], signature.output_specs, strict=True):
            if spec.kind is OutputKind.USER_OUTPUT:
                results.append(self._result(result))
            elif spec.kind is OutputKind.USER_INPUT_MUTATION:
                changed.append(self._result(result))
            elif spec.target in self._states:
                state = self._states[spec.target]
                updates[state] = ir.broadcast_to(ir.cast(self._values[result], state.dtype), state.shape)
            elif spec.kind is not OutputKind.TOKEN:
                raise UnsupportedError("it computes gradients; pass the plain module to rushlight.Trainer")
        results += changed
        literals = {i: result for i, result in enumerate(results) if not isinstance(result, ir.Value)}
        return self._trace.finish([x for x in results if isinstance(x, ir.Value)], updates, literals)

    def _trace_nodes(self, module: GraphModule) -> None:
        for node in module.graph.nodes:
            if node.op == "get_attr":
                self._values[node] = getattr(module, node.target)
            elif node.op == "call_function":
                self._values[node] = value = self._call(node)
                self._learn(node.meta.get("val"), value)

    def _inline(self, module: GraphModule, operands: Sequence[Any], block: Block | None) -> list[Any]:
        """The results of a branch's or a loop's graph. It has values and symbols of its own."""
        inner = copy.copy(self)
        inner._values = dict(zip(module.graph.find_nodes(op="placeholder"), operands, strict=True))
        inner._symbols = self._symbols.within(block.capture if block else lambda x: x)
        for node, value in inner._values.items():
            if isinstance(example := node.meta.get("val"), SYMBOLIC):
                inner._symbols.define(example, value)
            inner._learn(example, value)
        inner._trace_nodes(module)
        results = pytree.tree_leaves(module.graph.output_node().args[0])
        return [inner._values[x] if isinstance(x, Node) else x for x in results]

    def _learn(self, example: Any, value: Any) -> None:
        """What torch calls the sizes that depend on data, and which bounds it knows for them."""
        if isinstance(example, list | tuple):
            for pair in zip(example, value, strict=False):
                self._learn(*pair)
        elif isinstance(example, torch.Tensor) and isinstance(value, ir.Value):
            for size, traced in zip(example.shape, value.shape, strict=False):
                if not isinstance(size, int) and not self._symbols.knows(size):
                    self._symbols.define(size, traced)
        elif isinstance(example, torch.SymInt) and example.node.expr.is_Symbol:
            if not self._symbols.knows(example):
                self._symbols.define(example, value)
            if isinstance(value, ir.Value):
                low, high = self._symbols.bounds(example)
                needs_room = example.node.expr in self._shaping
                low = (0 if needs_room else ANY_INTEGER[0]) if low is None else low
                read_number(value, low, ANY_INTEGER[1] if high is None and not needs_room else high)

    @cached_property
    def _shaping(self) -> set[Any]:
        """The symbols on which some tensor's shape depends."""
        examples = pytree.tree_leaves([node.meta.get("val") for node in every_node(self._program)])
        sizes = (size for x in examples if isinstance(x, torch.Tensor) for size in x.shape)
        return {
            symbol for size in sizes if not isinstance(size, int) for symbol in size.node.expr.free_symbols
        }

    def _input(self, node: Node) -> Any:
        example, number = node.meta.get("val"), self._input_count
        if not isinstance(example, (torch.Tensor, torch.SymInt)):
            return example  # The export has baked it in.
        self._input_count += 1
        if isinstance(example, torch.SymInt):
            value = self._trace.input((), DType.I64, self._names.get(number))
            return self._integer(example, ir.host_element(value, 0), node.name)
        # Axes of one input that share a symbol also share its name here.
        names = [f"in{number}_dim{list(map(str, example.shape)).index(str(size))}" for size in example.shape]
        shape = [
            self._symbols.input_size(size, name) for size, name in zip(example.shape, names, strict=True)
        ]
        value = self._trace.input(shape, dtype_of(example), self._names.get(number))
        for size, traced in zip(example.shape, value.shape, strict=True):
            self._symbols.bind(size, traced)
            ir.require_equal(traced, self._symbols.value(size), f"the sizes that {node.name} shares")
            for symbol in self._never_one:
                if not isinstance(size, int) and size.node.expr.free_symbols == {symbol}:
                    least = int(size.node.expr.subs(symbol, 2))
                    ir.require_le(least, traced, _ONE_IS_SPECIAL.format(node.name))
        return value

    def _integer(self, number: Any, size: expr.Size, name: str) -> expr.Size:
        """An integer from the host, kept within the bounds that the export assumed."""
        low, high = self._symbols.bounds(number)
        if low is not None and low > 2:  # Torch says 2 of every size whose minimum was left out.
            ir.require_le(low, size, f"{name} is {{right}}, but must be at least {{left}}")
        if high is not None:
            ir.require_le(size, high, f"{name} is {{left}}, but must be at most {{right}}")
            size = expr.minimum(size, high)
        self._symbols.bind(number, size)
        return size

    def _held(self, node: Node, spec: Any) -> ir.Value | None:
        """A parameter, a buffer or a constant."""
        if spec.kind is InputKind.TOKEN or not (node.users or spec.target in self._mutated):
            return None
        tensor = held_tensor(self._program, spec.target)
        if not isinstance(tensor, torch.Tensor) or tensor.is_meta or tensor.layout != torch.strided:
            raise UnsupportedError(f"{spec.target} is not a dense tensor with data; load the model's weights")
        shape, dtype = tuple(tensor.shape), dtype_of(tensor)
        name = self._sharing.names.get(spec.target, spec.target)
        if spec.target in self._mutated:
            is_cache = any(is_functionalized(user) and "cache" in str(user.args[0]) for user in node.users)
            # The copy is made now, since the module may change its buffer before a `reset` reads it again.
            initial = to_numpy(tensor).copy().view if tensor.any() else None
            stored = self._cache_dtype if is_cache and dtype.is_float else dtype
            self._states[spec.target] = ir.State(name, shape, stored, initial)()
            return self._states[spec.target]
        if tensor.numel() <= 1:
            return ir.constant(to_numpy(tensor))
        key = self._keys.setdefault(identity_of(tensor), name)
        return ir.Constant(key, shape, dtype, partial(to_numpy, tensor))()

    def _call(self, node: Node) -> Any:
        example = node.meta.get("val")
        if isinstance(example, SYMBOLIC) and self._symbols.knows(example):
            return self._symbols.value(example)
        if node.target is operator.getitem:
            return self._values[node.args[0]][node.args[1]]
        if is_control_flow(node):
            operands = map_arg(node.args, self._values.__getitem__)
            return CONTROL_FLOW[node.target.name()](self._inline, *operands)
        if (op := tensor_op(node)) is None:
            if isinstance(example, SYMBOLIC):
                raise UnsupportedError(f"{node.name} is a number that cannot be computed from sizes")
            return example
        if is_functionalized(node):
            return self._call_in_place(node, op)
        check_strided(node)
        results = self._lower(op, node.args, node.kwargs, example)
        if isinstance(example, torch.SymInt) and not isinstance(results[0], ir.Value):
            return self._integer(example, results[0], node.name)
        if isinstance(example, SYMBOLIC):
            self._symbols.bind(example, results[0])
        return results if isinstance(example, list | tuple) or not results else results[0]

    def _call_in_place(self, node: Node, op: Any) -> list[Any]:
        """The op's result, then what it leaves in the arguments that it writes."""
        kwargs = dict(node.kwargs)
        for argument in op._schema.arguments:
            if f"_{argument.name}_size" in kwargs:
                raise UnsupportedError(f"{op} writes into a view, which is not supported")
            if (base := kwargs.get(f"_{argument.name}_base_index")) is not None:
                kwargs[argument.name] = kwargs["_all_bases"][base]
        return self._lower(op, (), kwargs, node.meta["val"][: len(op._schema.returns)])

    def _lower(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any], example: Any) -> list[Any]:
        given = [*args, *(kwargs.get(a.name, a.default_value) for a in op._schema.arguments[len(args) :])]
        arguments = list(map(_argument, map_arg(given, self._values.__getitem__), op._schema.arguments))
        examples = example if isinstance(example, list | tuple) else [example]
        dtypes = [dtype_of(x) if isinstance(x, torch.Tensor) else None for x in examples]
        return lower(lowering_name(op), arguments, dtypes)

    def _result(self, result: Any) -> Any:
        value = self._values[result] if isinstance(result, Node) else result
        if isinstance(result, Node) and isinstance(result.meta.get("val"), torch.SymBool):
            return ir.cast(value, DType.BOOL)
        return ir.cast(value, DType.I64) if isinstance(value, expr.Expr) else value


def _argument(item: Any, formal: Any) -> Any:
    """As in a `.pte`, a lowering gets None for a type or a place, and is told its result's type instead."""
    if formal.name == "target_dtype":  # torchao's gives a range of codes, and is no result's type.
        return dtype_of(torch.empty(0, dtype=item))
    if any(kind in str(formal.real_type) for kind in ("ScalarType", "Layout", "MemoryFormat", "Device")):
        return None
    return list(item) if isinstance(item, list | tuple) else item
