"""Puts the plan together."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

from rushlight.compiler.fusion import fuse
from rushlight.compiler.in_place import is_given, owner, protect_buffers
from rushlight.compiler.memory import Memory
from rushlight.compiler.tasks import Generator, Lowered, storage_for
from rushlight.core import expr
from rushlight.core.errors import UnsupportedError
from rushlight.core.expr import Size
from rushlight.core.time_limit import check_time
from rushlight.ir.elementwise import is_map
from rushlight.ir.graph import Graph, Number, Value
from rushlight.ir.leaves import Input, State, as_number
from rushlight.ir.movement import Take
from rushlight.ir.views import unreshaped
from rushlight.kernels.task import FAULT, Launch, Stored
from rushlight.plan import schema
from rushlight.plan.integers import Assembler
from rushlight.plan.profile import Profile
from rushlight.plan.validate import validate

# What a step serves is a mask with a bit for each output. A step that the state needs has them all.
_STATE = -1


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
        self._integers = Assembler(list(graph.symbols))
        self._dispatches: list[schema.Dispatch] = []
        self._buffers: dict[Value, int] = {}
        self._fault: int | None = None
        count = len(graph.outputs) + len(graph.literals)
        positions = [position for position in range(count) if position not in graph.literals]
        self._outputs = dict(zip(positions, graph.outputs, strict=True))

    def assemble(self) -> schema.Method:
        graph, register = self._graph, self._integers.register
        lowered = self._lower()
        # A buffer is reused once its last reader has run. Outputs count one more, so theirs never are.
        readers = Counter(owner(x) for step in lowered for x in step.reads)
        readers.update(owner(unreshaped(x)) for x in graph.outputs)
        steps = [self._step(*pair, readers) for pair in zip(lowered, self._serves(lowered), strict=True)]
        limits = _index_limits(graph)
        inputs = tuple(self._port(x, limits.get(x)) for x in graph.inputs)
        outputs: dict[int, schema.Port | schema.Literal] = {
            i: self._port(x) for i, x in self._outputs.items()
        }
        outputs.update({i: schema.Literal(value) for i, value in graph.literals.items()})
        guards = tuple(schema.Guard(register(g.left), register(g.right), g.message) for g in graph.guards)
        return schema.Method(
            symbols=tuple(
                schema.Symbol(at.input, at.axis, at.element, *s.bounds) for s, at in graph.symbols.items()
            ),
            program=self._integers.program,
            guards=guards,
            inputs=inputs,
            outputs=tuple(outputs[position] for position in sorted(outputs)),
            dispatches=tuple(self._dispatches),
            steps=tuple(steps),
            fault=self._fault,
        )

    def _lower(self) -> list[Lowered]:
        graph = self._graph
        groups = fuse(graph, self._profile.storage_buffers)
        stored = {x for node in graph.nodes() for x in node.outputs if is_given(x)}
        stored.update(x for group in groups for x in group.results)
        generator = Generator(self._profile, {symbol.name: slot for slot, symbol in enumerate(graph.symbols)})
        lowered = [generator.lower(group, stored) for group in groups]
        for state, value in graph.updates.items():
            if owner(unreshaped(value)) is not state:
                lowered.append(generator.lower_copy(unreshaped(value), state))
        return lowered

    def _serves(self, lowered: Sequence[Lowered]) -> list[tuple[int, ...] | None]:
        """Backward liveness from each output and from the state: what lets a call skip steps."""
        needs: defaultdict[Value, int] = defaultdict(int)
        for position, value in self._outputs.items():
            needs[unreshaped(value)] |= 1 << position
        positions: dict[int, tuple[int, ...] | None] = {_STATE: None}
        serves = []
        for step in reversed(lowered):
            served = 0
            for value in step.writes:
                served |= _STATE if isinstance(owner(value).op, State) else needs[value]
            for value in step.reads:
                needs[value] |= served
            if served not in positions:
                positions[served] = tuple(position for position in self._outputs if served >> position & 1)
            serves.append(positions[served])
        return serves[::-1]

    def _step(self, step: Lowered, serves: tuple[int, ...] | None, readers: Counter[Value]) -> schema.Step:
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
        readers.subtract(map(owner, step.reads))
        for value, buffer in zip(step.values, buffers, strict=True):
            if readers[owner(value)] == 0:
                self._memory.release(buffer)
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

    def _port(self, value: Value, below: int | None = None) -> schema.Port:
        shape = tuple(map(self._integers.register, value.shape))
        largest = tuple(map(expr.upper, value.shape))
        buffer, name = self._buffer(unreshaped(value)), value.op.name if isinstance(value.op, Input) else None
        return schema.Port(value.dtype, storage_for(value), shape, largest, buffer, below, name)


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
