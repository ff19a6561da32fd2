"""Dataclasses to JSON and back. Their annotations are the schema, and reading checks every value."""

from __future__ import annotations

import json
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import cache, partial
from types import NoneType, UnionType
from typing import Any, TypeVar, cast, get_args, get_origin, get_type_hints

from rushlight.core.errors import FormatError, UnsupportedError

T = TypeVar("T")
_Reader = Callable[[Any], Any]

# JavaScript would round a larger integer as it parsed it.
_LARGEST_INTEGER = 2**53 - 1


def to_json(record: object) -> bytes:
    return json.dumps(_plain(record), separators=(",", ":")).encode()


def from_json(kind: type[T], data: bytes) -> T:
    """Fields that `kind` lacks are ignored, so a later release may add what an earlier can do without."""
    try:
        record: T = _reader(cast("Any", kind), kind.__name__.lower())(json.loads(data))
    except (ValueError, OverflowError, RecursionError) as error:
        raise FormatError("it is not well-formed JSON") from error
    return record


@cache
def _annotations(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)


def _plain(value: Any) -> Any:
    if is_dataclass(value):
        record: type = type(value)
        return {
            name: (_plain_literal if kind is Any else _plain)(getattr(value, name))
            for name, kind in _annotations(record).items()
        }
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    if isinstance(value, int) and abs(value) > _LARGEST_INTEGER:
        raise UnsupportedError(f"the size {value} is too large for a bundle; lower the inputs' bounds")
    return value


def _plain_literal(value: Any) -> Any:
    """A number that JSON cannot carry is spelled as a string that Python and JavaScript both parse."""
    if isinstance(value, list | tuple):
        return [_plain_literal(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return {"float": json.dumps(value)}
    if isinstance(value, int) and abs(value) > _LARGEST_INTEGER:
        return {"int": str(value)}
    return value


def _literal(where: str, value: Any) -> Any:
    match value:
        case list():
            return [_literal(where, item) for item in value]
        case {"float": str(spelling)}:
            return float(spelling)
        case {"int": str(spelling)}:
            return int(spelling)
    _expect(not isinstance(value, dict), where)
    return value


@cache
def _reader(kind: Any, where: str) -> _Reader:
    """A function that checks and converts one value. It is made once, for thousands of them."""
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (int, bool, str, NoneType):
        return partial(_scalar, kind, where)
    if kind is Any:
        return partial(_literal, where)
    if origin is UnionType:
        return partial(_first_that_fits, [_reader(option, where) for option in arguments], where)
    if origin is Mapping:
        return partial(_mapping, _reader(arguments[1], where), where)
    if origin is tuple and arguments[-1] is Ellipsis:
        return partial(_sequence, _reader(arguments[0], where), where)
    if origin is tuple:
        return partial(_row, tuple, [_reader(item, where) for item in arguments], where)
    if issubclass(kind, Enum):
        return partial(_member, kind, where)
    if issubclass(kind, tuple):
        return partial(_row, kind._make, [_reader(a, where) for a in _annotations(kind).values()], where)
    readers = {name: _reader(inner, f"{where}.{name}") for name, inner in _annotations(kind).items()}
    return partial(_record, kind, readers, {f.name for f in fields(kind) if f.default is MISSING}, where)


def _scalar(kind: Any, where: str, value: Any) -> Any:
    _expect(type(value) is kind and (kind is not int or abs(value) <= _LARGEST_INTEGER), where)
    if kind is str:
        value.encode()  # JSON can spell half of a surrogate pair, which nothing after it can handle.
    return value


def _first_that_fits(readers: Sequence[_Reader], where: str, value: Any) -> Any:
    for read in readers:
        try:
            return read(value)
        except FormatError:
            continue
    return _expect(False, where)


def _mapping(read: _Reader, where: str, value: Any) -> dict[str, Any]:
    _expect(isinstance(value, dict), where)
    return {_scalar(str, where, key): read(item) for key, item in value.items()}


def _sequence(read: _Reader, where: str, value: Any) -> tuple[Any, ...]:
    _expect(isinstance(value, list), where)
    return tuple(map(read, value))


def _row(make: _Reader, readers: Sequence[_Reader], where: str, value: Any) -> Any:
    _expect(isinstance(value, list) and len(value) == len(readers), where)
    return make(map(operator.call, readers, value))


def _member(kind: type[Enum], where: str, value: Any) -> Enum:
    _expect(value in list(kind), where)
    return kind(value)


def _record(kind: type, readers: Mapping[str, _Reader], required: set[str], where: str, value: Any) -> Any:
    _expect(isinstance(value, dict), where)
    if missing := required.difference(value):
        _expect(False, f"{where}.{min(missing)}")
    return kind(**{name: read(value[name]) for name, read in readers.items() if name in value})


def _expect(holds: bool, where: str) -> None:
    if not holds:
        raise FormatError(f"its {where} is missing or of the wrong type")
