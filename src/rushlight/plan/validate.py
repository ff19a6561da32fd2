"""Checks that a plan is safe to hand to an executor, whether it was just compiled or read from disk."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sized

from rushlight.core.errors import FormatError
from rushlight.plan.integers import OPERATIONS
from rushlight.plan.schema import Dispatch, Guard, Loop, Method, Plan, Port, Read, Role, Run, Skip
from rushlight.plan.storage import ALIGNMENT, Storage

_LARGEST_RANK = 32
# Far above any size, but it stops a chain of squarings from exhausting memory.
_LARGEST_REGISTER = 2**512


def validate(plan: Plan) -> None:
    for buffer in plan.buffers:
        _check(0 < buffer.size <= plan.profile.binding_bytes, "a buffer is empty or over the binding limit")
        _check(buffer.size % ALIGNMENT == 0, "a buffer's size is not aligned")
    _check_within([plan.random_key], plan.buffers, "a buffer")
    for shader in plan.shaders:
        _check(0 < shader.threads <= plan.profile.invocations, f"{shader.kernel} has too many threads")
        _check(len(shader.writes) <= plan.profile.storage_buffers, f"{shader.kernel} binds too many buffers")
    for method in plan.methods.values():
        _check_program(method)
        _check_ports(plan, method)
        _check_routes(method)
        _check_flow(plan, method)
        for dispatch in method.dispatches:
            _check_dispatch(plan, dispatch)


def _check(holds: bool, problem: str) -> None:
    if not holds:
        raise FormatError(f"the plan is invalid: {problem}")


def _check_within(positions: Iterable[int | None], items: Sized, what: str) -> None:
    _check(all(p is None or 0 <= p < len(items) for p in positions), f"it refers to {what} that it lacks")


def _check_program(method: Method) -> None:
    _check(all(-(2**31) <= s.low <= s.high < 2**31 for s in method.symbols), "a symbol's bounds are not i32")
    magnitudes = [max(abs(symbol.low), abs(symbol.high)) for symbol in method.symbols]
    for op, a, b in method.program:
        if op == "const":
            magnitudes.append(abs(a))
            continue
        _check(op in OPERATIONS, "an instruction is unknown")
        _check_within((a, b), magnitudes, "a register")
        bound = OPERATIONS[op] if op in ("add", "mul") else max
        magnitudes.append(bound(magnitudes[a], magnitudes[b]))
        _check(magnitudes[-1] <= _LARGEST_REGISTER, "a size can grow without limit")
    used = [
        *(r for guard in method.guards for r in (guard.left, guard.right)),
        *(r for port in (*method.inputs, *method.outputs) if isinstance(port, Port) for r in port.shape),
        *(r for d in method.dispatches for r in (*d.grid, d.flops, d.traffic)),
        *(route.when for step in method.steps for route in step.routes),
    ]
    _check_within(used, magnitudes, "a register")


def _check_ports(plan: Plan, method: Method) -> None:
    ports = [port for port in (*method.inputs, *method.outputs) if isinstance(port, Port)]
    _check_within([*(port.buffer for port in ports), method.fault], plan.buffers, "a buffer")
    for port in ports:
        _check(len(port.shape) == len(port.largest) <= _LARGEST_RANK, "a port's rank is wrong")
        _check(port.storage is not Storage.I4, "a port holds int4")
        _check(all(size >= 0 for size in port.largest), "a port has a negative size")
    for port in method.inputs:
        buffer = plan.buffers[port.buffer]
        _check(buffer.role is Role.INPUT, "an input is written to another's buffer")
        _check(port.storage.nbytes(math.prod(port.largest)) <= buffer.size, "an input exceeds its buffer")
    if method.fault is not None:
        buffer = plan.buffers[method.fault]
        _check(buffer.role is Role.FAULT and buffer.size >= 4 * len(plan.faults), "the fault buffer is wrong")
    for symbol in method.symbols:
        if symbol.input is None:
            continue
        _check_within([symbol.input], method.inputs, "an input")
        _check_within([symbol.axis], method.inputs[symbol.input].shape, "an axis")
        _check((symbol.axis is None) != (symbol.element is None), "a symbol has no single source")
        _check((symbol.element or 0) >= 0, "a symbol comes from before its input")


def _check_routes(method: Method) -> None:
    """Routes tile the dispatches in order, so none is empty, out of range or shared."""
    position = 0
    for step in method.steps:
        _check(bool(step.routes) and step.routes[-1].when is None, "a step has no unconditional route")
        _check_within(step.serves or (), method.outputs, "an output")
        for route in step.routes:
            _check(route.start < route.stop, f"the route {route.name} is empty")
            _check(route.stop <= len(method.dispatches), f"the route {route.name} is out of range")
            _check(route.start == position, f"the route {route.name} overlaps another or leaves a gap")
            position = route.stop
    _check(position == len(method.dispatches), "a dispatch belongs to no route")


def _check_flow(plan: Plan, method: Method) -> None:
    """Only a `Loop` goes back, and executors count those, so every call ends."""
    registers = range(len(method.symbols) + len(method.program))
    for position, command in enumerate(method.flow):
        match command:
            case Run(start, stop):
                _check(0 <= start < stop <= len(method.steps), "it runs steps that it lacks")
            case Read(symbol, buffer):
                _check_within([symbol], method.symbols, "a symbol")
                _check_within([buffer], plan.buffers, "a buffer")
            case Guard(left, right):
                _check_within([left, right], registers, "a register")
            case Skip(unless, to):
                _check_within([unless], registers, "a register")
                _check(position < to <= len(method.flow), "a branch does not lead forward")
            case Loop(when, back, counter):
                _check_within([when], registers, "a register")
                _check_within([counter], method.symbols, "a symbol")
                _check(0 <= back <= position, "a loop does not lead back")


def _check_dispatch(plan: Plan, dispatch: Dispatch) -> None:
    _check_within([dispatch.shader], plan.shaders, "a shader")
    _check_within(dispatch.buffers, plan.buffers, "a buffer")
    shader = plan.shaders[dispatch.shader]
    _check(len(dispatch.buffers) == len(shader.writes), f"{shader.kernel} is given the wrong buffers")
    uses = Counter(dispatch.buffers)
    for buffer, writes in zip(dispatch.buffers, shader.writes, strict=True):
        if writes:
            _check(uses[buffer] == 1, f"{shader.kernel} binds a written buffer twice")
            _check(plan.buffers[buffer].role is not Role.CONSTANT, f"{shader.kernel} writes a constant")
