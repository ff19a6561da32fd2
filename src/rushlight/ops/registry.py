"""The table of lowerings. One lowering serves an op in a `.pte` and in a `torch.export` program alike.

A lowering takes the op's schema arguments by position, keyword-only ones included, and returns a value or
a sequence of them. One with a keyword-only `dtype` is given the result's declared type; either way the
result is cast to that type. A `.pte` may store 1 as 1.0 or True, so numbers are coerced by annotation.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from types import UnionType
from typing import Any, TypeVar

from rushlight.core.dtypes import DType
from rushlight.core.errors import Error, UnsupportedError
from rushlight.core.expr import Expr
from rushlight.ir import Operand, Value, cast
from rushlight.ir.measuring import as_size

Function = TypeVar("Function", bound=Callable[..., Any])

_COERCIONS: dict[str, type] = {"int": int, "Size": int, "float": float, "bool": bool}
_INTEGER = int | Expr
_LIST_ITEMS: dict[str, type | UnionType] = {
    "Sequence[Value": Value | None,
    "Sequence[float": int | float,
    "Sequence": _INTEGER,
    "Axes": _INTEGER,
    "object": object,
}


@dataclass(frozen=True)
class Lowering:
    function: Callable[..., Any]
    annotations: tuple[str, ...]
    takes_dtype: bool
    mutates: tuple[int, ...]
    """The arguments that the op changes in place.

    The function returns their new values after its results, or one bare value that is both.
    """

    def __call__(self, arguments: Sequence[Any], dtypes: Sequence[DType | None]) -> list[Any]:
        """The results, in their declared types (None for what is no tensor), then the mutated arguments."""
        coerced = list(arguments)
        for position, annotation in enumerate(self.annotations[: len(coerced)]):
            coerced[position] = _coerced(coerced[position], annotation)
        returned = self.function(*coerced, **({"dtype": dtypes[0]} if self.takes_dtype else {}))
        is_bare = not isinstance(returned, list | tuple)
        results = [returned] * (1 + len(self.mutates)) if is_bare else list(returned)
        for position, dtype in enumerate(dtypes[: len(results)]):
            if dtype is not None and isinstance(results[position], Value):
                results[position] = cast(results[position], dtype)
        return results


def whole_if_possible(x: Operand) -> Operand:
    """A delegate may store 1 as 1.0, and a whole factor keeps a size exact."""
    return int(x) if isinstance(x, float) and x.is_integer() and abs(x) < 2**63 else x


def _coerced(argument: Any, annotation: str) -> Any:
    """A damaged file can pass anything, and Python would multiply a string or a list as if it were a size."""
    if isinstance(argument, str) and not annotation.startswith(("str", "object")):
        raise TypeError(f"{argument!r} is text")
    if "Size" in annotation:
        argument = (
            list(map(_measured, argument)) if isinstance(argument, list | tuple) else _measured(argument)
        )
    if isinstance(argument, list | tuple):
        kinds = next((kinds for name, kinds in _LIST_ITEMS.items() if name in annotation), None)
        argument = list(map(whole_if_possible, argument)) if kinds is _INTEGER else argument
        if kinds is None or not all(isinstance(item, kinds) for item in argument):
            raise TypeError(f"{argument!r} is no {annotation}")
    kind = _COERCIONS.get(annotation.removesuffix(" | None"))
    if kind is None or isinstance(argument, Expr) or (argument is None and annotation.endswith(" | None")):
        return argument
    if not isinstance(argument, int | float):
        raise TypeError(f"{argument!r} is not a number")
    return kind(argument)


def _measured(x: Any) -> Any:
    return as_size(x) if isinstance(x, Value) and x.dtype.is_integer and not x.rank else x


LOWERINGS: dict[str, Lowering] = {}
COMPLEX_FORMS: dict[str, Callable[..., Value]] = {}
"""What takes a lowering's place where an argument or the result is complex."""


def lowers(*names: str, mutates: tuple[int, ...] = ()) -> Callable[[Function], Function]:
    """Register a function for ops named as `aten.add.Tensor`. The overload `default` is left out."""

    def register(function: Function) -> Function:
        parameters = inspect.signature(function).parameters
        annotations = tuple(
            str(p.annotation) for p in parameters.values() if p.kind is p.POSITIONAL_OR_KEYWORD
        )
        takes_dtype = "dtype" in parameters and parameters["dtype"].kind is inspect.Parameter.KEYWORD_ONLY
        for name in names:
            if name in LOWERINGS:
                raise AssertionError(f"{name} has two lowerings")
            LOWERINGS[name] = Lowering(function, annotations, takes_dtype, mutates)
        return function

    return register


def lower(name: str, arguments: Sequence[Any], dtypes: Sequence[DType | None]) -> list[Any]:
    """Apply an op's lowering. Whatever goes wrong is reported under the op's name."""
    try:
        if name in COMPLEX_FORMS and any(map(is_complex, [*arguments, *dtypes])):
            complex_form = replace(LOWERINGS[name], function=COMPLEX_FORMS[name], takes_dtype=False)
            return complex_form(arguments, dtypes)
        return LOWERINGS[name](arguments, dtypes)
    except Error as error:
        raise type(error)(f"{name}: {error}") from None
    except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError, AssertionError) as error:
        raise UnsupportedError(f"{name} cannot take the arguments {str(arguments)[:200]}") from error


def is_complex(x: object) -> bool:
    """Of a number, a tensor or a type."""
    dtype = x.dtype if isinstance(x, Value) else x
    return isinstance(x, complex) or (isinstance(dtype, DType) and dtype.is_complex)


def require_lowerings(names: Iterable[str]) -> None:
    """Report every unsupported op at once."""
    if missing := sorted({name[:80] for name in names if name not in LOWERINGS}):
        raise UnsupportedError(
            f"it uses ops that are not supported: {', '.join(missing)}; "
            "rewrite the model without them, or decompose them before export"
        )
