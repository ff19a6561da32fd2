"""The straight-line integer program that gives a call its shapes, grids and conditions.

Registers start with the call's symbols, and each instruction appends one.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rushlight.core import expr
from rushlight.core.expr import Atom, Size, Symbol


class Instruction(NamedTuple):
    """`const` gives `a` itself. Any other op works on the registers `a` and `b`."""

    op: str
    a: int
    b: int


OPERATIONS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b if b else 0,
    "min": min,
    "max": max,
}


def run(program: Sequence[Instruction], symbols: Sequence[int]) -> list[int]:
    registers = list(symbols)
    for op, a, b in program:
        registers.append(a if op == "const" else OPERATIONS[op](registers[a], registers[b]))
    return registers


class Assembler:
    """Turns sizes into instructions, computing each only once."""

    def __init__(self, symbols: Sequence[Symbol]) -> None:
        self._symbols = {symbol: register for register, symbol in enumerate(symbols)}
        self._registers: dict[Instruction, int] = {}
        self._sizes: dict[Size, int] = {}

    @property
    def program(self) -> tuple[Instruction, ...]:
        return tuple(self._registers)

    def register(self, size: Size) -> int:
        if size not in self._sizes:
            terms = [self._term(monomial, factor) for monomial, factor in expr.terms(size)]
            self._sizes[size] = self._fold("add", terms or [self._emit("const", 0)])
        return self._sizes[size]

    def _term(self, monomial: Sequence[Atom], factor: int) -> int:
        factors = [self._atom(atom) for atom in monomial]
        if factor != 1 or not factors:
            factors.insert(0, self._emit("const", factor))
        return self._fold("mul", factors)

    def _atom(self, atom: Atom) -> int:
        if isinstance(atom, Symbol):
            return self._symbols[atom]
        op = "floordiv" if atom.op == "quotient" else atom.op
        return self._emit(op, self.register(atom.a), self.register(atom.b))

    def _fold(self, op: str, registers: Sequence[int]) -> int:
        result = registers[0]
        for register in registers[1:]:
            result = self._emit(op, result, register)
        return result

    def _emit(self, op: str, a: int, b: int = 0) -> int:
        return self._registers.setdefault(Instruction(op, a, b), len(self._symbols) + len(self._registers))
