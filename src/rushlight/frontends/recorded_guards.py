"""What an export assumed of its inputs, carried in a `.pte`.

A stock `.pte` holds only upper bounds, and its exporter strips every check. So `export_pte` adds a constant
method, which other runtimes ignore, that returns `{"version": 1, "guards": [[left, right, message], ...]}` as
JSON. A call to `forward` is refused unless each `left <= right`. A size there is an integer,
`["axis", input, axis]`, `["element", input, position]`, or an operation on two sizes, as `["add", a, b]`.
"""

from __future__ import annotations

import json
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

from rushlight.core import expr
from rushlight.core.errors import FormatError
from rushlight.core.expr import Atom, Size, Symbol
from rushlight.ir.graph import Graph, Guard, Source
from rushlight.ir.tracing import element_symbol

METHOD = "get_rushlight_guards"
VERSION = 1

_OPERATIONS: dict[str, Callable[[Size, Size], Size]] = {
    "add": operator.add,
    "mul": operator.mul,
    "floordiv": lambda a, b: a // b,
    "min": expr.minimum,
    "max": expr.maximum,
}


def record_guards(graph: Graph, positions: Sequence[int]) -> dict[str, str]:
    """The constant method, if `graph` needs one. `positions` are those of its inputs among the file's."""

    def spell(size: Size) -> Any:
        terms = [fold("mul", [factor, *map(atom, monomial)]) for monomial, factor in expr.terms(size)]
        return fold("add", terms or [0])

    def fold(op: str, parts: list[Any]) -> Any:
        return reduce(lambda a, b: [op, a, b], parts)

    def atom(x: Atom) -> Any:
        if not isinstance(x, Symbol):
            return ["floordiv" if x.op == "quotient" else x.op, spell(x.a), spell(x.b)]
        at = graph.symbols[x]
        kind, place = ("element", at.element) if at.axis is None else ("axis", at.axis)
        return [kind, positions[at.input], place]

    def of_shapes() -> Iterator[list[Any]]:
        """In a file, every axis of a dynamic input may shrink, the static ones too."""
        for number, value in enumerate(graph.inputs):
            for axis, size in enumerate(value.shape if expr.symbols(value.numel) else ()):
                given = ["axis", positions[number], axis]
                what = f"dimension {axis} of input {positions[number]}"
                if (symbol := expr.as_symbol(size)) and graph.symbols[symbol] == Source(number, axis=axis):
                    if symbol.low:
                        yield [symbol.low, given, f"{what} is {{right}}, but must be at least {{left}}"]
                else:
                    yield [spell(size), given, f"{what} is {{right}}, but must be {{left}}"]
                    yield [given, spell(size), f"{what} is {{left}}, but must be {{right}}"]

    of_inputs = [guard for guard in graph.guards if guard.symbols <= graph.symbols.keys()]
    guards = [*of_shapes(), *([spell(g.left), spell(g.right), g.message] for g in of_inputs)]
    return {METHOD: json.dumps({"version": VERSION, "guards": guards})} if guards else {}


def with_recorded_guards(graphs: Mapping[str, Graph]) -> dict[str, Graph]:
    """A file's methods, with the guards in `forward` and without the method that held them."""
    methods = dict(graphs)
    if (holder := methods.pop(METHOD, None)) is None:
        return methods
    try:
        record = json.loads(str(holder.literals[0]))
        if record["version"] != VERSION:
            raise FormatError("its guards were written by a later release; upgrade Rushlight")
        return methods | {"forward": _guarded(methods["forward"], record["guards"])}
    except (ValueError, TypeError, LookupError, ArithmeticError, RecursionError) as error:
        raise FormatError("it is damaged: its guards cannot be read") from error


def _guarded(graph: Graph, records: Any) -> Graph:
    symbols = dict(graph.symbols)

    def size(spelled: Any) -> Size:
        match spelled:
            case int():
                return int(spelled)
            case ["axis", int(number), int(axis)]:
                return graph.inputs[number].shape[axis]
            case ["element", int(number), int(position)] if not graph.inputs[number].dtype.is_float:
                element, source = element_symbol(number, position)
                symbols[element] = source
                return expr.symbol(element.name, *element.bounds)
            case [str(op), a, b]:
                return _OPERATIONS[op](size(a), size(b))
        raise ValueError(spelled)

    guards = [Guard(size(left), size(right), _printable(message)) for left, right, message in records]
    open_guards = [guard for guard in guards if not expr.provably_le(guard.left, guard.right)]
    return replace(graph, symbols=symbols, guards=tuple(dict.fromkeys([*open_guards, *graph.guards])))


def _printable(message: object) -> str:
    return str(message)[:300].encode("unicode_escape").decode()
