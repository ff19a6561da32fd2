"""Dataclasses to JSON and back. Their annotations are the schema, and reading checks every value."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from enum import Enum
from functools import cache
from types import NoneType, UnionType
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

from rushlight.core.errors import FormatError, UnsupportedError

T = TypeVar("T")

# JavaScript would round a larger integer as it parsed it.
_LARGEST_INTEGER = 2**53 - 1


def to_json(record: object) -> bytes:
    return json.dumps(_plain(record), separators=(",", ":")).encode()


def from_json(kind: type[T], data: bytes) -> T:
    """Fields that `kind` lacks are ignored, so a later release may add what an earlier can do without."""
    try:
        record: T = _typed(kind, json.loads(data), kind.__name__.lower())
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


def _typed_literal(value: Any, where: str) -> Any:
    match value:
        case list():
            return [_typed_literal(item, where) for item in value]
        case {"float": str(spelling)}:
            return float(spelling)
        case {"int": str(spelling)}:
            return int(spelling)
    _expect(not isinstance(value, dict), where)
    return value


def _typed(kind: Any, value: Any, where: str) -> Any:
    if kind in (int, bool, str, NoneType):
        _expect(type(value) is kind and (kind is not int or abs(value) <= _LARGEST_INTEGER), where)
        if kind is str:
            value.encode()  # JSON can spell half of a surrogate pair, which nothing after it can handle.
        return value
    if kind is Any:
        return _typed_literal(value, where)
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return _typed_union(arguments, value, where)
    if origin is Mapping:
        _expect(isinstance(value, dict), where)
        return {_typed(str, key, where): _typed(arguments[1], item, where) for key, item in value.items()}
    if origin is tuple:
        return _typed_tuple(arguments, value, where)
    if issubclass(kind, tuple):
        return kind(*_typed_tuple(tuple(_annotations(kind).values()), value, where))
    if issubclass(kind, Enum):
        _expect(value in list(kind), where)
        return kind(value)
    return _typed_record(kind, value, where)


def _typed_union(kinds: tuple[Any, ...], value: Any, where: str) -> Any:
    for kind in kinds:
        try:
            return _typed(kind, value, where)
        except FormatError:
            continue
    return _expect(False, where)


def _typed_tuple(kinds: tuple[Any, ...], value: Any, where: str) -> tuple[Any, ...]:
    _expect(isinstance(value, list), where)
    if kinds[-1] is Ellipsis:
        kinds = kinds[:1] * len(value)
    _expect(len(kinds) == len(value), where)
    return tuple(_typed(kind, item, where) for kind, item in zip(kinds, value, strict=True))


def _typed_record(kind: Any, value: Any, where: str) -> Any:
    _expect(isinstance(value, dict), where)
    members = {}
    for field in fields(kind):
        inner = f"{where}.{field.name}"
        _expect(field.name in value or field.default is not MISSING, inner)
        if field.name in value:
            members[field.name] = _typed(_annotations(kind)[field.name], value[field.name], inner)
    return kind(**members)


def _expect(holds: bool, where: str) -> None:
    if not holds:
        raise FormatError(f"its {where} is missing or of the wrong type")
