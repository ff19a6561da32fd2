"""Branches and loops. Each holds a graph of its own, which the host runs not at all, once or many times."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, TypeAlias

from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import ShapeError, UnsupportedError
from rushlight.core.expr import Size, Symbol
from rushlight.ir.elementwise import cast, is_widening
from rushlight.ir.graph import Graph, Live, Node, Operand, Primitive, Type, Value, substitute
from rushlight.ir.leaves import Argument, Complex, Constant, Fill, as_pairs, full, is_empty
from rushlight.ir.matmul import Dequantize
from rushlight.ir.movement import overwrite, pad
from rushlight.ir.randomness import derived_key
from rushlight.ir.reference import evaluate_graph, knowing
from rushlight.ir.tracing import LARGEST_HOST_INTEGER, Frame, current_trace, require_equal
from rushlight.ir.views import View, broadcast_to, dense_strides, reshape, strided, unsqueeze


@dataclass(frozen=True, eq=False, repr=False)
class Body:
    """A graph whose inputs are `Argument`s. It is equal only to itself."""

    graph: Graph

    def __repr__(self) -> str:
        return "Body"


@dataclass(frozen=True)
class Repeat(Primitive):
    """Runs a body if `entered` is positive, and then for as long as `again` is after each round.

    The operands are the body's inputs. The first of them are carried: the body's `updates` change them
    in place, and they are the results.
    """

    body: Body
    entered: Size
    again: Size
    counter: Symbol | None
    """Counts the rounds from 0. A branch has none."""

    @cached_property
    def overwrites(self) -> Mapping[int, int]:  # type: ignore[override]
        return {position: position for position in range(len(self.body.graph.updates))}

    def infer(self, *inputs: Value) -> list[Type]:
        return [inputs[position].type for position in self.overwrites]

    def evaluate(self, live: Live, *arrays: Array) -> list[Array]:
        graph, operands, rounds = self.body.graph, list(arrays), 0
        goes_on = live(self.entered) > 0
        while goes_on:
            counting = knowing(live, {self.counter.name: rounds} if self.counter else {})
            results, after = evaluate_graph(graph, dict(zip(graph.inputs, operands, strict=True)), counting)
            operands[: len(graph.updates)] = results[len(graph.outputs) :]
            goes_on, rounds = after(self.again) > 0, rounds + 1
        return operands[: len(graph.updates)]


def with_bodies_rewritten(graph: Graph, rewrite: Callable[[Graph], Graph]) -> Graph:
    replacements: dict[Value, Value] = {}
    for node in graph.nodes():
        if isinstance(node.op, Repeat):
            op = replace(node.op, body=Body(rewrite(node.op.body.graph)))
            replacements.update(zip(node.outputs, op.rebuild(*node.inputs), strict=True))
    return substitute(graph, replacements)


def inner_symbols(graph: Graph) -> Iterator[Symbol]:
    """The symbols that get their values during a call: those that are measured, and loops' counters."""
    yield from graph.measures
    for op in (node.op for node in graph.nodes()):
        if isinstance(op, Repeat):
            yield from [op.counter] if op.counter else []
            yield from inner_symbols(op.body.graph)


class Block:
    """A body under construction. Whatever it uses from outside must come in through `capture`."""

    def __init__(self, most_rounds: int | None = None) -> None:
        """Without `most_rounds` it is a branch."""
        self._trace = trace = current_trace()
        self._captured: dict[Value, Value] = {}
        self._carried: dict[Value, Value] = {}
        self._counter = None if most_rounds is None else trace.new_symbol("round", 0, max(most_rounds - 1, 1))
        self.round = expr.symbol(self._counter.name, *self._counter.bounds) if self._counter else 0
        key = self.capture(trace.frame.key)
        self._frame = Frame(derived_key(key, 1, self.round) if self._counter else key)

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Guards, assertions and measurements made meanwhile hold only when the body runs."""
        outer, self._trace.frame = self._trace.frame, self._frame
        try:
            yield
        finally:
            self._trace.frame = outer

    def capture(self, x: Any) -> Any:
        """`x` as the body sees it. Weights stay constants, so that the passes know them."""
        if not isinstance(x, Value) or isinstance(x.op, Constant | Fill):
            return x
        if isinstance(x.op, View | Complex | Dequantize) or is_widening(x):
            return x.op.rebuild(*map(self.capture, x.inputs))[0]
        if x not in self._captured:
            self._captured[x] = Argument(x.shape, x.dtype)()
        return self._captured[x]

    def carry(self, initial: Value) -> Value:
        """What a tensor that starts as `initial` holds when a round begins."""
        pairs = as_pairs(initial)
        argument = Argument(pairs.shape, pairs.dtype)()
        self._carried[argument] = pairs
        return _typed_as(initial, argument)

    def is_local(self, size: Size) -> bool:
        return not expr.symbols(size).isdisjoint({self._counter, *self._frame.measures})

    def close(self, finals: Sequence[Value], entered: Size, again: Size = 0) -> list[Value]:
        """The carried tensors afterwards, given what each holds at the end of a round."""
        if not self._carried:
            return []
        with self.tracing():
            updates = {
                x: _same_type(as_pairs(final), x) for x, final in zip(self._carried, finals, strict=True)
            }
        frame = self._frame
        checks = () if frame.assertions is None else (frame.assertions,)
        graph = Graph((), checks, updates, guards=tuple(frame.guards), measures=frame.measures)
        used = {node.outputs[0] for node in graph.nodes()}
        operands = self._carried | {inner: outer for outer, inner in self._captured.items() if inner in used}
        op = Repeat(Body(replace(graph, inputs=tuple(operands))), entered, again, self._counter)
        return list(map(_typed_as, finals, Node(op, list(operands.values())).outputs))


Branch: TypeAlias = Callable[[Block], Sequence[Operand]]


def cond(holds: Size, then: Branch, otherwise: Branch) -> list[Value]:
    """The results of `then` if `holds` is 1, and of `otherwise` if it is 0. Their sizes may differ."""
    blocks, results = (Block(), Block()), []
    for block, branch in zip(blocks, (then, otherwise), strict=True):
        with block.tracing():
            results.append([as_tensor(x) for x in branch(block)])
    if len(results[0]) != len(results[1]):
        raise ShapeError("the branches of a cond give different numbers of results")
    pairs = list(zip(*results, strict=True))
    if any(a.rank != b.rank or a.dtype is not b.dtype for a, b in pairs):
        raise ShapeError(f"the branches of a cond give different types: {results[0]} and {results[1]}")
    packed = [[x for pair in pairs for x in _packed(pair, side)] for side in (0, 1)]
    carried = [_blank(x, x.shape) for x in packed[0]]
    for block, finals, entered in zip(blocks, packed, (holds, 1 - holds), strict=True):
        for x in carried:
            block.carry(x)
        carried = block.close(finals, entered)
    remaining = iter(carried)
    return [_unpacked(pair, remaining) for pair in pairs]


def while_loop(
    initial: Sequence[Operand],
    entered: Size,
    body: Callable[[Block, list[Value]], tuple[Sequence[Operand], Size]],
) -> list[Value]:
    """`body` gives the next carried values, and 1 if it is to run again on those."""
    block = Block(LARGEST_HOST_INTEGER)
    with block.tracing():
        finals, again = body(block, [block.carry(as_tensor(x)) for x in initial])
    return block.close([as_tensor(x) for x in finals], entered, again)


def counted_loop(
    initial: Sequence[Value], count: Size, body: Callable[[Block, list[Value]], Sequence[Value]]
) -> list[Value]:
    """`body` gives the next carried values and then further results, which are stacked over the rounds."""
    block = Block(expr.upper(count))
    with block.tracing():
        results = body(block, [block.carry(x) for x in initial])
        finals = list(results[: len(initial)])
        for x in results[len(initial) :]:
            if any(map(block.is_local, x.shape)):
                raise UnsupportedError(f"a loop's result {x} may change its shape from round to round")
            stack = as_pairs(block.carry(_blank(x, (count, *x.shape))))
            if not is_empty(stack):
                stack = overwrite(stack, unsqueeze(as_pairs(x), 0), 0, block.round)
            finals.append(_typed_as(x, stack))
    return block.close(finals, count, count - 1 - block.round)


def as_tensor(x: Operand) -> Value:
    """A number that passes through a branch or a loop lives on the device."""
    return x if isinstance(x, Value) else cast(x, DType.F32 if isinstance(x, float) else DType.I64)


def _typed_as(model: Value, pairs: Value) -> Value:
    return Complex(model.dtype)(pairs) if model.dtype.is_complex else pairs


def _blank(model: Value, shape: Sequence[Size]) -> Value:
    pairs = as_pairs(model)
    return _typed_as(model, full((*shape, *pairs.shape[model.rank :]), 0, pairs.dtype))


def _same_type(x: Value, model: Value) -> Value:
    if x.rank != model.rank:
        raise ShapeError(f"a loop carries {model}, but its body gives {x}")
    for a, b in zip(x.shape, model.shape, strict=True):
        require_equal(a, b, "the sizes of what a loop carries, before and after a round,")
    return broadcast_to(cast(x, model.dtype), model.shape)


def _packed(pair: tuple[Value, Value], side: int) -> list[Value]:
    """One branch's result. If the shapes differ: its elements with room for either's, and its sizes."""
    x = pair[side]
    if pair[0].shape == pair[1].shape:
        return [x]
    flat, room = reshape(as_pairs(x), [-1]), max(expr.upper(as_pairs(each).numel) for each in pair)
    sizes = [
        as_tensor(size) for size, other in zip(x.shape, pair[1 - side].shape, strict=True) if size != other
    ]
    return [broadcast_to(pad(flat, [0], [room - flat.numel]), [room]), *sizes]


def _unpacked(pair: tuple[Value, Value], carried: Iterator[Value]) -> Value:
    x = next(carried)
    if pair[0].shape == pair[1].shape:
        return x
    shape = []
    for a, b in zip(*(as_pairs(each).shape for each in pair), strict=True):
        ends = expr.bounds(a) + expr.bounds(b)
        shape.append(a if a == b else current_trace().measure(next(carried), max(min(ends), 0), max(ends)))
    return _typed_as(pair[0], strided(x, shape, dense_strides(shape)))
