"""Follows a method's flow: its branches and loops, and the sizes that it reads from the device."""

from __future__ import annotations

import os
from collections.abc import Callable

from rushlight.core.errors import CapacityError, InputError
from rushlight.plan import integers, schema
from rushlight.runtime.calls import check_guard, check_outputs

LOOP_LIMIT = 100_000
_SETTING = "RUSHLIGHT_LOOP_LIMIT"


def follow(
    method: schema.Method,
    registers: list[int],
    run: Callable[[schema.Run, list[int]], None],
    read: Callable[[int], int],
) -> list[int]:
    """The registers at the end. `run` starts some steps, and `read` waits for a buffer's first word."""
    symbols, limit = registers[: len(method.symbols)], _loop_limit()
    position = rounds = 0
    while position < len(method.flow):
        command = method.flow[position]
        position += 1
        match command:
            case schema.Run():
                run(command, registers)
            case schema.Guard():
                check_guard(command, registers)
            case schema.Skip():
                position = position if registers[command.unless] > 0 else command.to
            case schema.Read():
                symbols[command.symbol] = _checked(read(command.buffer), method.symbols[command.symbol])
            case schema.Loop() if registers[command.when] <= 0:
                symbols[command.counter] = 0
            case schema.Loop():
                if (rounds := rounds + 1) >= limit:
                    raise InputError(
                        f"the model's loops did not end within {limit} rounds; "
                        f"if they would, set {_SETTING} higher"
                    )
                position = command.back
                symbols[command.counter] = min(
                    symbols[command.counter] + 1, method.symbols[command.counter].high
                )
        if isinstance(command, schema.Read | schema.Loop):
            registers = integers.run(method.program, symbols)
    check_outputs(method, registers)
    return registers


def _checked(value: int, symbol: schema.Symbol) -> int:
    if value > symbol.high and symbol.is_capacity:
        raise CapacityError(value, symbol.high)
    if not symbol.low <= value <= symbol.high:
        raise InputError(
            f"a size that depends on data is {value}, but must be from {symbol.low} to {symbol.high}"
        )
    return value


def _loop_limit() -> int:
    setting = os.environ.get(_SETTING) or str(LOOP_LIMIT)
    if not setting.isdecimal() or len(setting) > 18 or not int(setting):
        raise InputError(f"{_SETTING} must be a count of rounds, not {setting[:40]!r}")
    return int(setting)
