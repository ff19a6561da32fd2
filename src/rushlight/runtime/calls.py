"""What one call means under a plan: its inputs checked, its sizes worked out and its dispatches chosen."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from rushlight.core.dtypes import Array
from rushlight.core.errors import FormatError, InputError
from rushlight.plan import integers
from rushlight.plan.schema import Guard, Method, Port
from rushlight.runtime.owned import Allocation


@dataclass(frozen=True)
class Fed:
    """Stands for an input that an earlier call left on the device."""

    shape: tuple[int, ...]
    source: Allocation | None = None
    """Where to copy it from, unless it is in the input's own buffer already."""


class InputChecker:
    """`check_inputs` for one method. Most decode steps have the last one's sizes, and so its registers."""

    def __init__(self, method: Method) -> None:
        self._method = method
        self._indices = [position for position, port in enumerate(method.inputs) if port.below is not None]
        self._elements = [n for n, symbol in enumerate(method.symbols) if symbol.axis is None]
        self._latest: tuple[object, list[int]] = None, []

    def __call__(self, inputs: Sequence[Array | Fed]) -> list[int]:
        method, shapes = self._method, [given.shape for given in inputs]
        known, registers = self._latest
        if shapes == known and all(_symbol(method, n, inputs) == registers[n] for n in self._elements):
            for position in self._indices:
                _check_port(position, method.inputs[position], inputs[position])
        else:
            registers = check_inputs(method, inputs)
            self._latest = shapes, registers
        return registers


def check_inputs(method: Method, inputs: Sequence[Array | Fed]) -> list[int]:
    """The call's registers. Anything that the host can tell is wrong is raised here, before any write."""
    for position, (port, given) in enumerate(zip(method.inputs, inputs, strict=True)):
        _check_port(position, port, given)
    registers = integers.run(method.program, [_symbol(method, i, inputs) for i in range(len(method.symbols))])
    for position, (port, given) in enumerate(zip(method.inputs, inputs, strict=True)):
        for axis, (register, size) in enumerate(zip(port.shape, given.shape, strict=True)):
            if size != registers[register]:
                raise InputError(
                    f"input {position} has shape {given.shape}, "
                    f"but its dimension {axis} must be {registers[register]}"
                )
    for guard in method.guards:
        check_guard(guard, registers)
    if not method.flow:
        check_outputs(method, registers)
    return registers


def check_guard(guard: Guard, registers: Sequence[int]) -> None:
    left, right = registers[guard.left], registers[guard.right]
    if left > right:
        raise InputError(guard.message.replace("{left}", str(left)).replace("{right}", str(right)))


def check_outputs(method: Method, registers: Sequence[int]) -> None:
    """A stored plan can say anything, and validation cannot run its integers."""
    for output in method.outputs:
        if isinstance(output, Port):
            for register, most in zip(output.shape, output.largest, strict=True):
                if not 0 <= registers[register] <= most:
                    raise FormatError(
                        f"the plan is invalid: an output's size comes to {registers[register]}, "
                        f"outside its bound of {most}"
                    )


def choose_dispatches(
    method: Method, registers: Sequence[int], wanted: frozenset[int]
) -> list[tuple[int, str]]:
    """The dispatches to record, each with the name of its route."""
    chosen = []
    dispatches = method.dispatches
    for step in method.steps:
        if step.serves is not None and wanted.isdisjoint(step.serves):
            continue
        for route in step.routes:
            if route.when is None or registers[route.when] >= 0:
                break
        for position in range(route.start, route.stop):
            x, y = dispatches[position].grid
            if registers[x] > 0 and registers[y] > 0:
                chosen.append((position, route.name))
    return chosen


def _check_port(position: int, port: Port, given: Array | Fed) -> None:
    if len(given.shape) != len(port.shape):
        raise InputError(
            f"input {position} has shape {given.shape}, but must have rank {len(port.shape)}, "
            f"as in {port.largest}"
        )
    if port.below is not None and not isinstance(given, Fed) and given.size:
        for extreme in (int(given.min()), int(given.max())):
            if not 0 <= extreme < port.below:
                raise InputError(
                    f"input {position} holds the index {extreme}, which is out of range: "
                    f"its table has {port.below} rows"
                )


def _symbol(method: Method, number: int, inputs: Sequence[Array | Fed]) -> int:
    symbol = method.symbols[number]
    if symbol.input is None:
        return symbol.low
    given = inputs[symbol.input]
    if symbol.axis is not None:
        value, what = given.shape[symbol.axis], f"has shape {given.shape}, but its dimension {symbol.axis}"
    elif isinstance(given, Fed) or (symbol.element or 0) >= given.size:
        raise InputError(f"input {symbol.input} has shape {given.shape}, which is too short")
    else:
        value = int(given.flat[symbol.element or 0])
        what = f"gives a position or size of {value}, which"
    if not symbol.low <= value <= symbol.high:
        raise InputError(f"input {symbol.input} {what} must be from {symbol.low} to {symbol.high}")
    return value
