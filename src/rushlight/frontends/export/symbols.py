"""Torch's symbolic numbers as ours."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import UnsupportedError
from rushlight.core.expr import Size

_LARGEST = 1 << 31


def _at_most(a: Size, b: Size) -> Size:
    return expr.minimum(expr.maximum(b - a + 1, 0), 1)


def _folded(function: Callable[[Size, Size], Size]) -> Callable[..., Size]:
    return lambda *sizes: functools.reduce(function, sizes)


# By the name of the sympy class. A truth is 0 or 1.
_INTEGER: dict[str, Callable[..., Size]] = {
    "Add": _folded(operator.add),
    "Mul": _folded(operator.mul),
    "Max": _folded(expr.maximum),
    "Min": _folded(expr.minimum),
    "And": _folded(expr.minimum),
    "Or": _folded(expr.maximum),
    "Not": lambda a: 1 - a,
    "Abs": lambda a: expr.maximum(a, -a),
    "Identity": lambda a: a,
    "FloorDiv": operator.floordiv,
    "CleanDiv": operator.floordiv,
    "Mod": operator.mod,
    "PythonMod": operator.mod,
    "LessThan": _at_most,
    "GreaterThan": lambda a, b: _at_most(b, a),
    "StrictLessThan": lambda a, b: _at_most(a + 1, b),
    "StrictGreaterThan": lambda a, b: _at_most(b + 1, a),
    "Equality": lambda a, b: expr.minimum(_at_most(a, b), _at_most(b, a)),
    "Unequality": lambda a, b: 1 - expr.minimum(_at_most(a, b), _at_most(b, a)),
}
_FLOAT = {
    "Add": "add",
    "Mul": "mul",
    "IntTrueDiv": "div",
    "FloatTrueDiv": "div",
    "Pow": "pow",
    "FloatPow": "pow",
    "Max": "maximum",
    "Min": "minimum",
}


class Symbols:
    """What each of a program's symbols stands for."""

    def __init__(self, ranges: Mapping[Any, Any]) -> None:
        self._ranges = ranges
        self._known: dict[Any, Size] = {}

    def input_size(self, size: Any, name: str, what: str) -> Size:
        """The size of an input's axis. Pass the input's own size to `bind` afterwards."""
        if isinstance(size, int) or self.knows(size):
            return self.size(size)
        low, high = self.bounds(size)
        if high is None:
            raise UnsupportedError(
                f'{what} is dynamic but has no upper bound; give it one, as in Dim("length", max=512)'
            )
        return expr.symbol(name, max(low or 0, 0), high)

    def bounds(self, size: Any) -> tuple[int | None, int | None]:
        formula = size.node.expr
        span = self._ranges.get(formula) or size.node.shape_env.bound_sympy(formula)
        low, high = (int(end) if -_LARGEST < end < _LARGEST else None for end in (span.lower, span.upper))
        return low, high

    def knows(self, number: Any) -> bool:
        return bool(number.node.expr.free_symbols <= self._known.keys())

    def bind(self, number: Any, size: Size) -> None:
        """Learn a symbol from a number that is `size`, and is the symbol itself or `a * symbol + b`."""
        if isinstance(number, int) or self.knows(number):
            return
        formula = number.node.expr
        symbol, *others = formula.free_symbols
        factor, offset = formula.coeff(symbol), formula.subs(symbol, 0)
        if others or not (factor.is_Integer and formula == factor * symbol + offset):
            raise UnsupportedError(f"the size {formula} is too intricate; give its axis a Dim of its own")
        self._known[symbol] = (size - int(offset)) // int(factor)
        ir.require_le(
            size, self.size(number), f"a size of {{left}} is not of the form {factor} * n + {offset}"
        )

    def size(self, number: Any) -> Size:
        return number if isinstance(number, int) else self.integer(number.node.expr)

    def operand(self, number: Any) -> ir.Operand:
        """An integer or a truth as a size. A float, which no shape can need, is worked out on the device."""
        return self._float(number.node.expr) if isinstance(number, torch.SymFloat) else self.size(number)

    def integer(self, formula: Any) -> Size:
        kind, operands = type(formula).__name__, formula.args
        if formula in self._known:
            return self._known[formula]
        if kind in ("BooleanTrue", "BooleanFalse"):
            return int(bool(formula))
        if formula.is_Integer:
            return int(formula)
        if kind in _INTEGER:
            return _INTEGER[kind](*map(self.integer, operands))
        if kind in ("Pow", "PowByNatural") and operands[1].is_Integer and operands[1] >= 0:
            return expr.product([self.integer(operands[0])] * int(operands[1]))
        if kind in ("FloorToInt", "CeilToInt", "TruncToInt", "floor", "ceiling"):
            above, below = self._fraction(operands[0])
            floor, ceiling = above // below, -(-above // below)
            if kind == "TruncToInt":
                return expr.maximum(floor, 0) + expr.minimum(ceiling, 0)
            return floor if kind.lower().startswith("floor") else ceiling
        raise UnsupportedError(f"the size {formula} is not an integer expression of the inputs' shapes")

    def _fraction(self, formula: Any) -> tuple[Size, Size]:
        """A float as a ratio of sizes, where that is exactly what Python would compute."""
        kind = type(formula).__name__
        if formula.is_Float and (ratio := float(formula).as_integer_ratio())[1] <= 1 << 10:
            return ratio
        if formula.is_Rational:
            return int(formula.p), int(formula.q)
        if kind == "ToFloat":
            return self._fraction(formula.args[0])
        if kind in ("Mul", "IntTrueDiv", "FloatTrueDiv"):
            first, *rest = map(self._fraction, formula.args)
            above, below = zip(first, *(part if kind == "Mul" else part[::-1] for part in rest), strict=True)
            return expr.product(above), expr.product(below)
        return self.integer(formula), 1

    def _float(self, formula: Any) -> ir.Value:
        kind = type(formula).__name__
        if formula.is_number:
            return ir.full((), float(formula), DType.F32)
        if formula.is_integer:
            return ir.full((), self.integer(formula), DType.F32)
        operands = [self._float(operand) for operand in formula.args]
        if kind in _FLOAT:
            return functools.reduce(functools.partial(ir.apply, _FLOAT[kind]), operands)
        if kind == "ToFloat":
            return operands[0]
        if kind.startswith("OpaqueUnaryFn_"):
            return ir.apply(kind.removeprefix("OpaqueUnaryFn_"), *operands)
        raise UnsupportedError(f"the number {formula} cannot be computed from the inputs' shapes")
