"""The graph: immutable values, the nodes that make them, and a way to rewrite both."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, NamedTuple, TypeAlias

from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import UnsupportedError
from rushlight.core.expr import Shape, Size, Symbol, product, symbols
from rushlight.core.time_limit import check_time

Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Value | Number | Size"
Live: TypeAlias = Callable[[Size], int]


class Type(NamedTuple):
    shape: Shape
    dtype: DType


@dataclass(frozen=True)
class Primitive:
    """An operation. Its shape rule and its NumPy meaning stand together in the subclass."""

    inlines: ClassVar[bool] = False
    """Whether a kernel can compute any one element on demand, so that the result needs no buffer."""

    overwrites: ClassVar[Mapping[int, int]] = {}
    """For each result that is an operand with some elements changed: that operand's position."""

    def infer(self, *inputs: Value) -> Type | list[Type]:
        raise NotImplementedError

    def evaluate(self, live: Live, *arrays: Array) -> Array | list[Array]:
        """The result in NumPy. `live` gives a size's value in this call."""
        raise NotImplementedError

    def rebuild(self, *inputs: Value) -> tuple[Value, ...]:
        """The results on new operands of the same types, simplified where those allow it."""
        return Node(self, inputs).outputs

    def __call__(self, *inputs: Value) -> Value:
        return Node(self, inputs).outputs[0]


class Node:
    """One use of a primitive."""

    __slots__ = ("inputs", "op", "outputs")

    def __init__(self, op: Primitive, inputs: Sequence[Value]) -> None:
        check_time()
        refuse_complex(*(x.dtype for x in inputs))
        self.op = op
        self.inputs: tuple[Value, ...] = tuple(inputs)
        inferred = op.infer(*inputs)
        types = inferred if isinstance(inferred, list) else [inferred]
        self.outputs = tuple(Value(self, *type_) for type_ in types)


def refuse_complex(*dtypes: DType) -> None:
    if DType.C64 in dtypes or DType.C128 in dtypes:
        raise UnsupportedError("this is not supported for complex tensors; use their .real and .imag")


def _operator(op: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        return Value.apply(op, other, self) if reflected else Value.apply(op, self, other)

    return method


class Value:
    """A tensor. Arithmetic and ordering build nodes, with broadcasting; `==` is identity."""

    __slots__ = ("dtype", "node", "shape")

    apply: ClassVar[Callable[..., Value]]
    """What the operators call. `elementwise` supplies it, since that module is built on this one."""

    def __init__(self, node: Node, shape: Shape, dtype: DType) -> None:
        self.node = node
        self.shape = shape
        self.dtype = dtype

    @property
    def op(self) -> Primitive:
        return self.node.op

    @property
    def inputs(self) -> tuple[Value, ...]:
        return self.node.inputs

    @property
    def type(self) -> Type:
        return Type(self.shape, self.dtype)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"

    def __neg__(self) -> Value:
        return self * -1

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", reflected=True)
    __floordiv__, __mod__ = _operator("floor_divide"), _operator("remainder")
    __and__, __or__, __xor__ = _operator("and"), _operator("or"), _operator("xor")
    __lt__, __gt__ = _operator("lt"), _operator("lt", reflected=True)
    __le__, __ge__ = _operator("le"), _operator("le", reflected=True)


@dataclass(frozen=True)
class Source:
    """Where a call finds a symbol: in the size of an input's axis, or in one of its elements."""

    input: int
    axis: int | None = None
    element: int | None = None


@dataclass(frozen=True)
class Guard:
    """A call is refused unless `left <= right`. The message shows them as `{left}` and `{right}`."""

    left: Size
    right: Size
    message: str

    @property
    def symbols(self) -> set[Symbol]:
        return symbols(self.left) | symbols(self.right)


@dataclass(frozen=True)
class Graph:
    """One method. `literals` are the results that are not tensors, by their position among all results."""

    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    updates: Mapping[Value, Value] = field(default_factory=dict)
    """Each `State` leaf that the call changes, and what it holds afterwards."""
    symbols: Mapping[Symbol, Source] = field(default_factory=dict)
    guards: tuple[Guard, ...] = ()
    literals: Mapping[int, object] = field(default_factory=dict)
    measures: Mapping[Symbol, Value] = field(default_factory=dict)
    """The sizes that depend on data, in the order in which the host reads them, each from a 0-d int32."""
    capacities: frozenset[Symbol] = frozenset()
    """Those of them, in bodies too, whose upper bound is only the room that was planned."""
    complex_outputs: Mapping[int, DType] = field(default_factory=dict)
    """The `outputs` whose last axis is a complex number's two parts, by position."""

    @property
    def roots(self) -> list[Value]:
        """Measures come first, so that in `nodes` each precedes all that was built on its symbol."""
        return [*self.measures.values(), *self.outputs, *self.updates.values()]

    def nodes(self) -> Iterator[Node]:
        """Operands first. Every pass walks these, so the time limit reaches them all."""
        for node in self._nodes:
            check_time()
            yield node

    @cached_property
    def _nodes(self) -> Sequence[Node]:
        return ancestors(self.roots)

    def with_inputs_in(self, order: Sequence[int]) -> Graph:
        """The same method, taking first the input now at `order[0]`, and so on."""
        sources = {symbol: replace(at, input=order.index(at.input)) for symbol, at in self.symbols.items()}
        return replace(self, inputs=tuple(self.inputs[position] for position in order), symbols=sources)

    def use_counts(self) -> Counter[Value]:
        """How many times each value is an operand or a result of the graph."""
        return Counter([*self.roots, *(value for node in self.nodes() for value in node.inputs)])


def ancestors(
    roots: Iterable[Value], operands: Callable[[Node], Iterable[Value]] = lambda node: node.inputs
) -> list[Node]:
    """The nodes that `roots` need, operands first."""
    check_time()
    order: list[Node] = []
    seen: set[Node] = set()
    path: list[Node] = []
    unvisited = [iter(roots)]
    while unvisited:
        for value in unvisited[-1]:
            if (node := value.node) not in seen:
                seen.add(node)
                path.append(node)
                unvisited.append(iter(operands(node)))
                break
        else:
            unvisited.pop()
            if path:
                order.append(path.pop())
    return order


def substitute(graph: Graph, replacements: Mapping[Value, Value]) -> Graph:
    """Rebuild a graph with some values replaced, merging nodes that then come out the same.

    A replacement is built on the old graph's values, which may be replaced in their turn.
    """
    for old, new in replacements.items():
        if old.type != new.type:
            raise AssertionError(f"a rewrite of {old.op} turned {old} into {new}")
    changes = {old: new for old, new in replacements.items() if old is not new}
    return _rebuild(graph, changes) if changes else graph


def merge_equal_nodes(graph: Graph) -> Graph:
    return _rebuild(graph, {})


def _rebuild(graph: Graph, replacements: Mapping[Value, Value]) -> Graph:
    def resolve(value: Value) -> Value:
        while value in replacements:
            value = replacements[value]
        return value

    rebuilt: dict[Value, Value] = {}
    known: dict[tuple[Primitive, tuple[Value, ...]], Node] = {}
    ends = map(resolve, [*graph.inputs, *graph.updates, *graph.roots])
    for node in ancestors(ends, lambda node: map(resolve, node.inputs)):
        inputs = tuple([rebuilt[resolve(value)] for value in node.inputs])
        results = node.outputs if inputs == node.inputs else node.op.rebuild(*inputs)
        for old, new in zip(node.outputs, results, strict=True):
            twin = known.setdefault((new.op, new.inputs), new.node)
            rebuilt[old] = twin.outputs[new.node.outputs.index(new)]
    return replace(
        graph,
        inputs=tuple(rebuilt[value] for value in graph.inputs),
        outputs=tuple(rebuilt[resolve(value)] for value in graph.outputs),
        updates={rebuilt[resolve(state)]: rebuilt[resolve(value)] for state, value in graph.updates.items()},
        measures={symbol: rebuilt[resolve(value)] for symbol, value in graph.measures.items()},
    )
