"""Building a graph: its inputs, and what it comes to assume about their sizes.

A comparison that cannot be decided never guesses. Where an op needs two sizes equal and one is a symbol,
the trace is run again with the symbol replaced; any other need becomes a guard that each call checks.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field

from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import Error, ShapeError, UnsupportedError
from rushlight.core.expr import Size, Symbol
from rushlight.ir.graph import Graph, Guard, Source, Value
from rushlight.ir.leaves import Complex, Constant, Fill, Input, State, as_pairs

LARGEST_HOST_INTEGER = 1 << 30
FIRST_CAPACITY = 256
CAPACITY = -1, None
"""Among the places of a method's growing sizes, where an input and an axis would be: its capacity."""

# An early restart is cheap, but hundreds are not. After this many, a trace finds all that it can first.
_PROMPT_RESTARTS = 8
# Sizes that change what later ops need of their operands, so a trace cannot go on without knowing them.
_BROADCASTING = (0, 1)


class _Unified(BaseException):
    """Restarts a trace. It is no `Exception`, so that a front end's error handling lets it pass."""


@dataclass
class Frame:
    """What holds for a method as a whole, or only while the body of one of its branches or loops runs."""

    key: Value
    """The one from which random ops draw."""
    guards: dict[Guard, None] = field(default_factory=dict)
    assertions: Value | None = None
    """A 0-d bool whose computation makes the model's assertions about data, if it has any."""
    measures: dict[Symbol, Value] = field(default_factory=dict)
    numbers: dict[Value, tuple[int, int | None]] = field(default_factory=dict)
    """The bounds of integers that the model reads from tensors."""
    sizes: dict[Value, Size] = field(default_factory=dict)
    """The integers that are known as sizes by now."""
    counts: dict[Value, Size] = field(default_factory=dict)
    """Of masks' true elements."""


class Trace:
    """A graph under construction."""

    def __init__(self, solved: Mapping[str, Size], seed: Callable[[], Array] | None = None) -> None:
        self.found: dict[str, Size] = {}
        """What the next trace will replace. A size here may name only the symbols that follow it."""
        self._solved = solved
        self._inputs: list[Value] = []
        self._sources: dict[Symbol, Source] = {}
        self._inner: set[Symbol] = set()
        self._capacities: set[Symbol] = set()
        self.capacity = FIRST_CAPACITY
        """The room to plan for a size that depends on data and has no bound."""
        self.own_updates: dict[Value, Value] = {}
        """Changes to state that is ours and not the model's."""
        self.stored_key = random_key(seed)()
        self.frame = Frame(self.stored_key)
        self.draws = 0

    def input(self, shape: Sequence[Size], dtype: DType, name: str | None = None) -> Value:
        """The next input. An axis that is a new symbol defines it."""
        position = len(self._inputs)
        sizes = tuple(expr.substitute(size, self._solved) for size in shape)
        for axis, size in enumerate(sizes):
            if symbol := expr.as_symbol(size):
                self._sources.setdefault(symbol, Source(position, axis=axis))
        if dtype.is_complex:
            self._inputs.append(Input(position, (*sizes, 2), dtype.part, name, pairs_of=dtype)())
            return Complex(dtype)(self._inputs[-1])
        self._inputs.append(Input(position, sizes, dtype, name)())
        return self._inputs[-1]

    def element(self, value: Value, position: int) -> Size:
        """An integer that the host reads from an input, such as a position in a cache."""
        if not isinstance(value.op, Input) or value.dtype.is_float:
            raise UnsupportedError(f"{value} is no integer input, so it cannot give a position")
        self.guard(position + 1, value.numel, f"input {value.op.position} is too short")
        symbol, source = element_symbol(value.op.position, position)
        self._sources[symbol] = source
        return expr.symbol(symbol.name, *symbol.bounds)

    def new_symbol(self, kind: str, low: int, high: int) -> Symbol:
        """One that gets its value during a call."""
        symbol = Symbol(f"{kind}{len(self._inner)}", low, high)
        self._inner.add(symbol)
        return symbol

    def measure(self, value: Value, low: int, high: int | None) -> Size:
        """An integer that the host reads from the device. One beyond the bounds fails the call."""
        symbol = self.new_symbol("read", low, max(self.capacity, low + 1) if high is None else high)
        if symbol.low != symbol.high:
            self.frame.measures[symbol] = value
        if high is None:
            self._capacities.add(symbol)
        return expr.symbol(symbol.name, *symbol.bounds)

    def depends_on_data(self, size: Size) -> bool:
        """Or on a loop's round. Either way it is not known when a call begins."""
        return not self._inner.isdisjoint(expr.symbols(size))

    def guard(self, left: Size, right: Size, message: str) -> None:
        if expr.provably_le(right + 1, left):
            raise ShapeError(message.replace("{left}", str(left)).replace("{right}", str(right)))
        if not expr.provably_le(left, right):
            self.frame.guards[Guard(left, right, message)] = None

    def unify(self, a: Size, b: Size) -> None:
        """Have the next trace replace an axis by the size that it must equal, if `a == b` implies one."""
        while any(symbol.name in self.found for symbol in expr.symbols(a) | expr.symbols(b)):
            a, b = expr.substitute(a, self.found), expr.substitute(b, self.found)
            if a in _BROADCASTING or b in _BROADCASTING:
                raise _Unified
        difference = a - b
        if self.depends_on_data(difference):
            return
        factors = dict(expr.terms(difference))
        sources = {s: self._sources[s] for s in expr.symbols(difference) if s in self._sources}
        axes = {(at.input, at.axis): symbol for symbol, at in sources.items() if at.axis is not None}
        for _, symbol in sorted(axes.items(), reverse=True):
            if (factor := factors.get((symbol,))) is None:
                continue
            rest = factor * expr.symbol(symbol.name, *symbol.bounds) - difference
            if symbol in expr.symbols(rest) or (size := expr.exact_quotient(rest, factor)) is None:
                continue
            low, high = expr.bounds(size)
            if symbol.low <= low and high <= symbol.high:
                self.found[symbol.name] = size
                if len(self._solved) < _PROMPT_RESTARTS or size in _BROADCASTING:
                    raise _Unified
                return

    def finish(
        self,
        outputs: Sequence[Value],
        updates: Mapping[Value, Value] | None = None,
        literals: Mapping[int, object] | None = None,
    ) -> Graph:
        if self.found:
            raise _Unified
        for value in self._inputs:
            if not all(self._sources.keys() >= expr.symbols(size) for size in value.shape):
                raise UnsupportedError(
                    f"the input {value} has a derived size whose base is no input's axis; "
                    "give that axis a Dim of its own"
                )
        # Guards with a message of their own come first, since a full cache also makes sizes disagree.
        guards = sorted(self.frame.guards, key=lambda guard: _MISMATCH in guard.message)
        updates = {**(updates or {}), **self.own_updates}
        if self.frame.assertions is not None:  # As state, it is computed whichever outputs a call asks for.
            updates[State("the model's assertions", (), DType.BOOL)()] = self.frame.assertions
        graph = Graph(
            tuple(self._inputs),
            tuple(map(as_pairs, outputs)),
            updates,
            self._sources,
            tuple(guards),
            literals or {},
            self.frame.measures,
            frozenset(self._capacities),
            {position: x.dtype for position, x in enumerate(outputs) if x.dtype.is_complex},
        )
        if any(
            node.outputs[0].dtype is DType.F64 and not isinstance(node.op, Constant | Fill)
            for node in graph.nodes()
        ):
            logging.getLogger("rushlight").warning(
                "rushlight: WebGPU has no float64, so the model's float64 tensors get the precision and "
                "range of float32; convert it with .float() to accept that"
            )
        return graph


_MISMATCH = "must be equal, but are {left} and {right}"
_current: ContextVar[Trace] = ContextVar("trace")


def trace(build: Callable[[Trace], Graph], seed: Callable[[], Array] | None = None) -> Graph:
    """Run `build`, again until it unifies nothing. `seed` gives the random key's first two int32s."""
    solved: dict[str, Size] = {}
    while True:
        token = _current.set(current := Trace(solved, seed))
        try:
            return build(current)
        except (_Unified, Error):  # An op may refuse sizes that the next trace will know to be equal.
            if not current.found:
                raise
            solution: dict[str, Size] = {}
            for name, size in reversed(current.found.items()):
                solution[name] = expr.substitute(size, solution)
            solved = {name: expr.substitute(size, solution) for name, size in solved.items()} | solution
        finally:
            _current.reset(token)


def random_key(seed: Callable[[], Array] | None = None) -> State:
    return State("the random key", (2,), DType.I32, seed)


def current_trace() -> Trace:
    return _current.get()


def _active() -> Trace:
    # Passes run outside any trace, and only restate what the graph's guards have made sure of.
    return _current.get(None) or Trace({})


def element_symbol(number: int, position: int) -> tuple[Symbol, Source]:
    return Symbol(f"in{number}_at{position}", 0, LARGEST_HOST_INTEGER), Source(number, element=position)


def host_element(value: Value, position: int) -> Size:
    return _current.get().element(value, position)


def require_true(condition: Value) -> None:
    """Have the device fail a call in which a 0-d bool is false."""
    current, asserted = _current.get().frame, Value.apply("asserted", condition)
    current.assertions = asserted if current.assertions is None else current.assertions & asserted


def require_le(left: Size, right: Size, message: str) -> None:
    """Make sure of `left <= right`: now if that can be decided, and otherwise on each call."""
    if not expr.provably_le(left, right):
        _active().guard(left, right, message)


def require_equal(a: Size, b: Size, what: str) -> None:
    """Make sure of `a == b`. `what` names the two in the error, as in "a product's inner sizes"."""
    if a == b:
        return
    message = f"{what} {_MISMATCH}"
    if isinstance(a, int) and isinstance(b, int):
        raise ShapeError(message.format(left=a, right=b))
    _active().unify(a, b)
    require_le(a, b, message)
    require_le(b, a, message)
