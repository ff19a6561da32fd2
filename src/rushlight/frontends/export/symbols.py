"""Torch's symbolic numbers as ours."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

from rushlight import ir
from rushlight.core import expr
from rushlight.core.errors import UnsupportedError
from rushlight.core.expr import Size
from rushlight.ops import sizes

_LARGEST = 1 << 31


def _folded(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda *operands: functools.reduce(function, operands)


def _power(base: ir.Operand, exponent: ir.Operand) -> ir.Operand:
    if isinstance(exponent, int) and exponent >= 0:
        return sizes.mul(base, _power(base, exponent - 1)) if exponent else 1
    return ir.apply("pow", ir.widen(base), ir.widen(exponent))


# By the name of the sympy class. A truth is 0 or 1.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": lambda a: sizes.sym_max(a, sizes.neg(a)),
    "Add": _folded(sizes.add),
    "And": _folded(sizes.sym_min),
    "BooleanFalse": lambda: 0,
    "BooleanTrue": lambda: 1,
    "CeilToInt": sizes.ceil,
    "CleanDiv": sizes.floordiv,
    "Equality": sizes.eq,
    "ExprCondPair": lambda value, condition: (value, condition),
    "FloatPow": _power,
    "FloatTrueDiv": sizes.truediv,
    "FloorDiv": sizes.floordiv,
    "FloorToInt": sizes.floor,
    "GreaterThan": sizes.ge,
    "Identity": lambda a: a,
    "IntTrueDiv": sizes.truediv,
    "LessThan": sizes.le,
    "Max": _folded(sizes.sym_max),
    "Min": _folded(sizes.sym_min),
    "Mod": sizes.mod,
    "Mul": _folded(sizes.mul),
    "Not": sizes.sym_not,
    "OpaqueUnaryFn_sqrt": lambda a: ir.apply("sqrt", ir.widen(a)),
    "Or": _folded(sizes.sym_max),
    "Piecewise": lambda first, rest: sizes.sym_ite(first[1], first[0], rest[0]),
    "Pow": _power,
    "PowByNatural": _power,
    "PythonMod": sizes.mod,
    "RoundToInt": sizes.round_to_even,
    "StrictGreaterThan": sizes.gt,
    "StrictLessThan": sizes.lt,
    "ToFloat": sizes.sym_float,
    "TruncToInt": sizes.trunc,
    "Unequality": lambda a, b: sizes.sym_not(sizes.eq(a, b)),
}


class Symbols:
    """What each of a program's symbols stands for."""

    def __init__(self, ranges: Mapping[Any, Any]) -> None:
        self._ranges = ranges
        self._known: dict[Any, Any] = {}

    def within(self, capture: Callable[[Any], Any]) -> Symbols:
        """The same symbols as the body of a branch or a loop sees them."""
        inner = Symbols(self._ranges)
        inner._known = {symbol: capture(value) for symbol, value in self._known.items()}
        return inner

    def define(self, number: Any, value: Any) -> None:
        """Give a number that is a plain symbol its value, whatever it was."""
        if (formula := number.node.expr).is_Symbol:
            self._known[formula] = value

    def input_size(self, size: Any, name: str) -> Size:
        """The size of an input's axis. Pass the input's own size to `bind` afterwards."""
        if isinstance(size, int) or self.knows(size):
            known: Size = self.value(size)
            return known
        high = self.bounds(size)[1]
        assert high is not None, "capture refuses such a program"
        return expr.symbol(name, self.least(size), high)

    def least(self, size: Any) -> int:
        """An axis's lower bound. Torch says 2 of a `Dim.AUTO` or `Dim.DYNAMIC` that has none, and takes 1."""
        low, formula, shape_env = self.bounds(size)[0], size.node.expr, size.node.shape_env
        sources = shape_env.var_to_sources.get(formula, ())
        is_named = any(source.name in shape_env.source_name_to_debug_name for source in sources)
        return 1 if low == 2 and formula.is_Symbol and not is_named else max(low or 0, 0)

    def bounds(self, size: Any) -> tuple[int | None, int | None]:
        formula = size.node.expr
        span = self._ranges.get(formula) or size.node.shape_env.bound_sympy(formula)
        low, high = (int(end) if -_LARGEST < end < _LARGEST else None for end in (span.lower, span.upper))
        return low, high

    def knows(self, number: Any) -> bool:
        return bool(number.node.expr.free_symbols <= self._known.keys())

    def bind(self, number: Any, size: Any) -> None:
        """Learn a symbol from a number that is `size`, and is the symbol itself or `a * symbol + b`."""
        if isinstance(number, int) or self.knows(number):
            return
        formula = number.node.expr
        if formula.is_Symbol or formula.is_Equality:  # A truth that is read from a tensor is `symbol == 1`.
            self._known[next(iter(formula.free_symbols))] = size
            return
        symbol, *others = formula.free_symbols
        factor, offset = formula.coeff(symbol), formula.subs(symbol, 0)
        if others or not (factor.is_Integer and formula == factor * symbol + offset):
            raise UnsupportedError(f"the size {formula} is too intricate; give its axis a Dim of its own")
        self._known[symbol] = (size - int(offset)) // int(factor)
        message = f"a size of {{left}} is not of the form {factor} * n + {offset}"
        ir.require_le(size, self.value(number), message)

    def value(self, number: Any) -> Any:
        """An integer or a truth is a size. A float, which no shape can need, is a 0-d tensor."""
        return number if isinstance(number, int) else self._evaluate(number.node.expr)

    def require_guards(self, shape_env: Any) -> None:
        """With `Dim.AUTO` and `Dim.DYNAMIC`, the graph holds only for the branches that tracing took."""
        for guard in shape_env.guards:
            formula = shape_env.replace(guard.expr)
            if formula.free_symbols <= self._known.keys():
                message = f"the inputs' shapes break what the export assumed of them: {formula}"
                ir.require_le(1, self._evaluate(formula), message)

    def _evaluate(self, formula: Any) -> Any:
        if formula in self._known:
            return self._known[formula]
        if formula.is_Number:
            return int(formula) if formula.is_Integer else float(formula)
        try:
            return _FUNCTIONS[type(formula).__name__](*map(self._evaluate, formula.args))
        except (KeyError, TypeError, AttributeError) as error:
            raise UnsupportedError(
                f"the number {formula} cannot be computed from the inputs' shapes"
            ) from error
