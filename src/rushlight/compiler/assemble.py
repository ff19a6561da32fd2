"""Puts the plan together."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

from rushlight.compiler.fusion import fuse
from rushlight.compiler.in_place import is_given, owner, protect_buffers
from rushlight.compiler.memory import Memory
from rushlight.compiler.tasks import Generator, Lowered, storage_for
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import UnsupportedError
from rushlight.core.expr import Size, Symbol
from rushlight.core.time_limit import check_time
from rushlight.ir.control import Repeat, inner_symbols
from rushlight.ir.elementwise import is_map
from rushlight.ir.graph import Graph, Guard, Node, Number, Value
from rushlight.ir.leaves import Input, State, as_number
from rushlight.ir.movement import Take
from rushlight.ir.views import unreshaped
from rushlight.kernels.task import FAULT, Launch, Stored
from rushlight.plan import schema
from rushlight.plan.integers import Assembler
from rushlight.plan.profile import Profile
from rushlight.plan.storage import storage_of
from rushlight.plan.validate import validate

# What a step serves is a mask with a bit for each output. One that state or the flow needs has them all.
_STATE = -1


class _Repeated(NamedTuple):
    """A branch or a loop, among the steps around it."""

    node: Node
    reads: Sequence[Value]
    writes: Sequence[Value]


def compile_graphs(graphs: Mapping[str, Graph], profile: Profile) -> tuple[schema.Plan, schema.Weights]:
    """A plan for graphs that `optimize` has prepared for the same profile."""
    memory = Memory(profile.binding_bytes)
    shaders: dict[schema.Shader, int] = {}
    methods = {}
    for name, graph in graphs.items():
        methods[name] = _MethodAssembler(protect_buffers(graph), profile, memory, shaders).assemble()
        memory.release_all()
    used = profile.used_by(shader.source for shader in shaders)
    plan = schema.Plan(used, tuple(memory.buffers), tuple(shaders), methods, random_key=memory.random_key)
    validate(plan)
    return plan, memory.weights


class _MethodAssembler:
    def __init__(
        self, graph: Graph, profile: Profile, memory: Memory, shaders: dict[schema.Shader, int]
    ) -> None:
        self._graph = graph
        self._profile = profile
        self._memory = memory
        self._shaders = shaders
        self._symbols = _symbols_of(graph)
        self._integers = Assembler(self._symbols)
        self._generator = Generator(profile, {symbol.name: slot for slot, symbol in enumerate(self._symbols)})
        self._dispatches: list[schema.Dispatch] = []
        self._steps: list[schema.Step] = []
        self._flow: list[schema.Command] = []
        self._steps_in_flow = 0
        self._buffers: dict[Value, int] = {}
        self._fault: int | None = None
        count = len(graph.outputs) + len(graph.literals)
        positions = [position for position in range(count) if position not in graph.literals]
        self._outputs = dict(zip(positions, graph.outputs, strict=True))

    def assemble(self) -> schema.Method:
        graph = self._graph
        at_once = [guard for guard in graph.guards if guard.symbols <= graph.symbols.keys()]
        later = [guard for guard in graph.guards if not guard.symbols <= graph.symbols.keys()]
        self._add(graph, later, is_body=False)
        if self._flow:
            self._end_run()
        limits = _index_limits(graph)
        inputs = tuple(self._port(x, getattr(x.op, "pairs_of", None), limits.get(x)) for x in graph.inputs)
        outputs: dict[int, schema.Port | schema.Literal] = {
            position: self._port(x, graph.complex_outputs.get(i))
            for i, (position, x) in enumerate(self._outputs.items())
        }
        outputs.update({i: schema.Literal(value) for i, value in graph.literals.items()})
        guards = tuple(map(self._guard, at_once))
        return schema.Method(
            symbols=tuple(map(self._symbol, self._symbols)),
            program=self._integers.program,
            guards=guards,
            inputs=inputs,
            outputs=tuple(outputs[position] for position in sorted(outputs)),
            dispatches=tuple(self._dispatches),
            steps=tuple(self._steps),
            fault=self._fault,
            flow=tuple(self._flow),
        )

    def _add(self, graph: Graph, guards: Sequence[Guard], *, is_body: bool) -> None:
        """The steps of a method or a body. Sizes are read, and guards checked, as soon as they can be."""
        lowered = self._lower(graph)
        # A buffer is reused once its last reader has run. The graph's ends count one more, so theirs stay.
        readers = Counter(owner(x) for step in lowered for x in step.reads)
        ends = *graph.inputs, *graph.outputs, *graph.measures.values()
        readers.update(owner(unreshaped(x)) for x in ends)
        unread, computed = dict(graph.measures), set[Value]()
        guards = self._check(guards, unread.keys())
        served = [None] * len(lowered) if is_body else self._serves(lowered)
        for step, serves in zip(lowered, served, strict=True):
            if isinstance(step, _Repeated):
                self._repeat(step.node)
            else:
                self._steps.append(self._step(step, serves))
            readers.subtract(map(owner, step.reads))
            for value in (*step.reads, *step.writes):
                if readers[owner(value)] == 0:
                    self._memory.release(self._buffer(value))
            computed.update(step.writes)
            while unread and (value := unreshaped(unread[symbol := next(iter(unread))])) in computed:
                self._command(schema.Read(self._symbols.index(symbol), self._buffer(value)))
                del unread[symbol]
                guards = self._check(guards, unread.keys())
        for value in graph.outputs if is_body else ():
            self._memory.release(self._buffer(unreshaped(value)))

    def _repeat(self, node: Node) -> None:
        op, register = node.op, self._integers.register
        assert isinstance(op, Repeat)
        body = protect_buffers(op.body.graph)
        self._buffers.update(zip(body.inputs, map(self._buffer, node.inputs), strict=True))
        self._command(skip := schema.Skip(register(op.entered), 0))
        start = len(self._flow)
        self._add(body, body.guards, is_body=True)
        self._end_run()
        if op.counter:
            self._command(schema.Loop(register(op.again), start, self._symbols.index(op.counter)))
        self._flow[start - 1] = replace(skip, to=len(self._flow))

    def _check(self, guards: Sequence[Guard], unread: Set[Symbol]) -> list[Guard]:
        """Check the guards whose symbols are known by now, and give back the rest."""
        for guard in guards:
            if unread.isdisjoint(guard.symbols):
                self._command(self._guard(guard))
        return [guard for guard in guards if not unread.isdisjoint(guard.symbols)]

    def _command(self, command: schema.Command) -> None:
        self._end_run()
        self._flow.append(command)

    def _end_run(self) -> None:
        if self._steps_in_flow < len(self._steps):
            self._flow.append(schema.Run(self._steps_in_flow, len(self._steps)))
            self._steps_in_flow = len(self._steps)

    def _guard(self, guard: Guard) -> schema.Guard:
        register = self._integers.register
        return schema.Guard(register(guard.left), register(guard.right), guard.message)

    def _symbol(self, symbol: Symbol) -> schema.Symbol:
        if at := self._graph.symbols.get(symbol):
            return schema.Symbol(at.input, at.axis, at.element, *symbol.bounds)
        return schema.Symbol(None, None, None, *symbol.bounds, symbol in self._graph.capacities)

    def _lower(self, graph: Graph) -> list[Lowered | _Repeated]:
        groups = fuse(graph, self._profile.storage_buffers)
        stored = {x for node in graph.nodes() for x in node.outputs if is_given(x)}
        stored.update(x for group in groups for x in group.results)
        lowered = [
            _Repeated(node, node.inputs, node.outputs)
            if (node := group.anchor) and isinstance(node.op, Repeat)
            else self._generator.lower(group, stored)
            for group in groups
        ]
        for state, value in graph.updates.items():
            if owner(unreshaped(value)) is not state:
                lowered.append(self._generator.lower_copy(unreshaped(value), state))
        return lowered

    def _serves(self, lowered: Sequence[Lowered | _Repeated]) -> list[tuple[int, ...] | None]:
        """Backward liveness from each output and from the state: what lets a call skip steps."""
        needs: defaultdict[Value, int] = defaultdict(int)
        for position, value in self._outputs.items():
            needs[unreshaped(value)] |= 1 << position
        needs.update(dict.fromkeys(map(unreshaped, self._graph.measures.values()), _STATE))
        positions: dict[int, tuple[int, ...] | None] = {_STATE: None}
        serves = []
        for step in reversed(lowered):
            served = _STATE if isinstance(step, _Repeated) else 0
            for value in step.writes:
                served |= _STATE if isinstance(owner(value).op, State) else needs[value]
            for value in step.reads:
                needs[value] |= served
            if served not in positions:
                positions[served] = tuple(position for position in self._outputs if served >> position & 1)
            serves.append(positions[served])
        return serves[::-1]

    def _step(self, step: Lowered, serves: tuple[int, ...] | None) -> schema.Step:
        check_time()
        buffers = [self._buffer(value) for value in step.values]
        routes = []
        for route, launches in step.routes:
            start = len(self._dispatches)
            scratch: dict[Stored, int] = {}
            for launch in launches:
                self._dispatch(launch, [self._bind(stored, buffers, scratch) for stored in launch.bindings])
            for buffer in scratch.values():
                self._memory.release(buffer)
            when = None if route is step.routes[-1][0] else self._integers.register(route.when)
            routes.append(schema.Route(route.name, when, start, len(self._dispatches)))
        return schema.Step(step.op, tuple(routes), serves, tuple((d.name, d.reason) for d in step.declined))

    def _buffer(self, value: Value) -> int:
        value = owner(value)
        if value not in self._buffers:
            memory = self._memory
            self._buffers[value] = (
                memory.given(value) if is_given(value) else memory.acquire(value.shape, storage_for(value))
            )
        return self._buffers[value]

    def _bind(self, stored: Stored, buffers: Sequence[int], scratch: dict[Stored, int]) -> int:
        if stored == FAULT:
            self._fault = self._memory.fault()
            return self._fault
        if isinstance(stored.slot, int):
            return buffers[stored.slot]
        if stored not in scratch:
            scratch[stored] = self._memory.acquire(stored.shape, stored.storage)
        return scratch[stored]

    def _dispatch(self, launch: Launch, buffers: Sequence[int]) -> None:
        register = self._integers.register
        x, y = _fold_grid(launch.groups, self._profile.grid)
        shader = self._shaders.setdefault(launch.shader, len(self._shaders))
        costs = register(launch.flops), register(launch.traffic)
        self._dispatches.append(schema.Dispatch(shader, tuple(buffers), (register(x), register(y)), *costs))

    def _port(self, value: Value, pairs_of: DType | None, below: int | None = None) -> schema.Port:
        sizes = value.shape[:-1] if pairs_of else value.shape
        shape, largest = tuple(map(self._integers.register, sizes)), tuple(map(expr.upper, sizes))
        storage = storage_of(pairs_of) if pairs_of else storage_for(value)
        buffer, name = self._buffer(unreshaped(value)), value.op.name if isinstance(value.op, Input) else None
        return schema.Port(pairs_of or value.dtype, storage, shape, largest, buffer, below, name)


def _symbols_of(graph: Graph) -> list[Symbol]:
    """Kernels rely on the first never being negative."""
    symbols = [*graph.symbols, *inner_symbols(graph)]
    return [Symbol("zero", 0, 0), *symbols] if symbols and symbols[0].low < 0 else symbols


def _fold_grid(groups: Size, limit: int) -> tuple[Size, Size]:
    if expr.upper(groups) <= limit:
        return groups, 1
    if expr.upper(groups) > limit * limit:
        raise UnsupportedError(f"a kernel may need {expr.upper(groups)} workgroups; lower the inputs' bounds")
    rows = expr.ceildiv(groups, limit)
    return expr.ceildiv(groups, rows), rows


def _index_limits(graph: Graph) -> dict[Value, int]:
    """The values whose every element indexes a table, each with the shortest such table's length."""
    limits: dict[Value, int] = {}
    for node in graph.nodes():
        length: Size | Number | None
        if isinstance(node.op, Take):
            positions, length = node.inputs[1], node.inputs[0].shape[0]
        elif is_map(node.outputs[0], "checked_index"):
            positions, length = node.inputs[0], as_number(node.inputs[1])
        else:
            continue
        if isinstance(length, int):
            limits[unreshaped(positions)] = min(length, limits.get(unreshaped(positions), length))
    return limits
