"""Writes the Lark rules for tool calls: each notation's arguments, as far as their schema allows them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from rushlight.llm import limits
from rushlight.llm.chat.calls import BARE_KEY, GEMMA_QUOTE
from rushlight.llm.chat.tools import Schema, Tool, keywords
from rushlight.llm.limits import OptionError

ANY_TEXT = "/(?s:.*)/"
_MARKER = re.compile(r"(<[^<>\s]+>|\[/?[A-Z_]+\])")
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_OBJECT = {"type", "properties", "required", "additionalProperties"}
# Some notations repeat a schema's definitions for each argument.
_LONGEST = 10 * limits.LONGEST_TOOLS


class Lark:
    """A grammar under construction. Its methods give expressions."""

    def __init__(self, special_id: Callable[[str], int | None]) -> None:
        self._special_id = special_id
        self._rules: list[str] = []
        self._length = 0
        self._shared: dict[object, str] = {}

    def source(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, attribute: str = "") -> str:
        if (body, attribute) not in self._shared:
            self._shared[body, attribute] = name = f"rule{len(self._shared)}"
            self._define(name + attribute, body)
        return self._shared[body, attribute]

    def recursive_rule(self, key: object, body: Callable[[], str]) -> str:
        """It has its name before its body is written, so that the body may ask for it again."""
        if key not in self._shared:
            self._shared[key] = name = f"rule{len(self._shared)}"
            self._define(name, body())
        return self._shared[key]

    def text(self, text: str) -> str:
        """Markers in it that are special tokens must be written as those."""
        return " ".join(self._parts(text)) or '""'

    def until(self, closing: str) -> str:
        """Any text, up to the first `closing` and with it."""
        first, *rest = self._parts(closing)
        head = f"{ANY_TEXT} {first}"
        return " ".join([head if first.startswith("<") else self.rule(head, "[lazy]"), *rest])

    def _parts(self, text: str) -> list[str]:
        parts, plain = list[str](), ""
        for piece in _MARKER.split(text):
            if (token := self._special_id(piece) if _MARKER.fullmatch(piece) else None) is None:
                plain += piece
            else:
                parts, plain = [*parts, *([_literal(plain)] if plain else []), f"<[{token}]>"], ""
        return [*parts, _literal(plain)] if plain else parts

    def _define(self, head: str, body: str) -> None:
        self._rules.append(f"{head}: {body}")
        self._length += len(body)
        if self._length > _LONGEST:
            raise OptionError("tools", f"needs a grammar beyond the limit of {_LONGEST:,} characters")


def either(expressions: Iterable[str]) -> str:
    return f"({' | '.join(expressions)})"


def json_arguments(lark: Lark, tool: Tool) -> str:
    """A function takes only the arguments that it lists, unless its schema says otherwise."""
    closed = {"additionalProperties": False} if "properties" in tool.parameters else {}
    return _json(lark, tool, {"type": "object", **closed, **tool.parameters})


def python_arguments(lark: Lark, tool: Tool) -> str:
    def member(key: str, schema: Schema) -> str:
        return f"{_literal(_key(key) + '=')} {_json_part(lark, tool, schema)}"

    return _members(lark, _listed_arguments(tool), member, '", "')


def xml_arguments(lark: Lark, tool: Tool) -> str:
    """A string stands there bare, where nothing but a list of choices can restrict it."""
    closing = "\n</parameter>\n"

    def member(key: str, schema: Schema) -> str:
        opening, branches = _literal(f"<parameter={key}>\n"), _branches(tool, schema)
        if any(map(_is_plain_string, branches)):
            return f"{opening} {lark.until(closing)}"
        values: list[str] = []
        for branch in branches:
            if choices := _choices(branch):
                values += map(_literal, choices)
            elif "string" not in tool.types(branch):
                values.append(_json_part(lark, tool, branch))
            elif tool.is_strict:
                raise _unenforceable(tool, keywords(branch) - {"type"} or {"type"})
            else:
                return f"{opening} {lark.until(closing)}"
        return f"{opening} {either(values)} {_literal(closing)}"

    return _members(lark, _listed_arguments(tool), member, "")


def gemma_arguments(lark: Lark, tool: Tool) -> str:
    """Keys are bare and sorted. A value that is restricted in other ways than these is written as JSON."""
    quote = lark.text(GEMMA_QUOTE)

    def members(schema: dict[str, Any]) -> str:
        ordered = schema | {"properties": dict(sorted(schema.get("properties", {}).items()))}
        inside = _members(
            lark, ordered, lambda key, part: f"{_literal(_key(key) + ':')} {value(part)}", '","'
        )
        return f'"{{" {inside} "}}"'

    def value(schema: Schema) -> str:
        return lark.recursive_rule(id(schema), lambda: either(map(branch, _branches(tool, schema))))

    def branch(schema: Schema) -> str:
        if _is_plain_string(schema):
            return f"{quote} {lark.until(GEMMA_QUOTE)}"
        if choices := _choices(schema):
            return f"{quote} {either(map(_literal, choices))} {quote}"
        kind = schema.get("type") if isinstance(schema, dict) else None
        if kind == "array" and keywords(schema) == {"type", "items"}:
            return f'"[" ({(item := value(schema["items"]))} ("," {item})*)? "]"'
        if kind == "object" and "properties" in schema and not _beyond_listing(schema):
            return members(schema)
        return _json_part(lark, tool, schema)

    return members(_listed_arguments(tool))


def _members(lark: Lark, schema: dict[str, Any], member: Callable[[str, Schema], str], comma: str) -> str:
    """An object's properties in their order, with commas between those that are there."""
    first = rest = '""'
    for key, part in reversed(schema.get("properties", {}).items()):
        own = lark.rule(member(key, part))
        if key in schema.get("required", ()):
            first, rest = lark.rule(f"{own} {rest}"), lark.rule(f"{comma} {own} {rest}")
        else:
            first, rest = lark.rule(f"{own} {rest} | {first}"), lark.rule(f"({comma} {own})? {rest}")
    return first


def _listed_arguments(tool: Tool) -> dict[str, Any]:
    schema = tool.resolve(tool.parameters)
    beyond = _beyond_listing(schema)
    if beyond and (tool.is_strict or beyond & {"properties", "required"}):
        raise _unenforceable(tool, beyond)
    return schema


def _beyond_listing(schema: dict[str, Any]) -> set[str]:
    """The keywords of an object's schema that writing its listed properties would not satisfy."""
    properties, required = schema.get("properties", {}), schema.get("required", [])
    if not isinstance(properties, dict):
        return {"properties"}
    if not isinstance(required, list) or not all(isinstance(x, str) and x in properties for x in required):
        return {"required"}
    return keywords(schema) - _OBJECT


def _branches(tool: Tool, schema: Schema) -> list[Schema]:
    """The alternatives of a plain union, or else the schema itself."""
    if not isinstance(schema, dict):
        return [schema]
    schema = tool.resolve(schema)
    if keywords(schema) == {"anyOf"} and isinstance(schema["anyOf"], list) and schema["anyOf"]:
        return [tool.resolve(part) if isinstance(part, dict) else part for part in schema["anyOf"]]
    if keywords(schema) == {"type"} and isinstance(schema["type"], list) and schema["type"]:
        return [{"type": name} for name in schema["type"]]
    return [schema]


def _is_plain_string(schema: Schema) -> bool:
    return isinstance(schema, dict) and keywords(schema) == {"type"} and schema["type"] == "string"


def _choices(schema: Schema) -> list[str]:
    """The strings that it allows, if it is only a list of some."""
    if not isinstance(schema, dict) or keywords(schema) - {"type"} not in ({"enum"}, {"const"}):
        return []
    values = schema.get("enum", [schema.get("const")])
    are_strings = isinstance(values, list) and all(isinstance(value, str) for value in values)
    return values if are_strings and schema.get("type", "string") == "string" else []


def _json_part(lark: Lark, tool: Tool, schema: Schema) -> str:
    """A part of a tool's schema, as one of its own."""
    if not isinstance(schema, dict):
        return _json(lark, tool, {"allOf": [schema]})
    if '"$ref"' not in json.dumps(schema):
        return _json(lark, tool, schema)
    whole = schema | {key: tool.parameters[key] for key in ("$defs", "definitions") if key in tool.parameters}
    if re.search(r'"\$ref": "(?!#/(\$defs|definitions)/)', json.dumps(whole)):
        raise _unenforceable(tool, {"a $ref outside $defs"})
    return _json(lark, tool, whole)


def _json(lark: Lark, tool: Tool, schema: dict[str, Any]) -> str:
    """Only a strict tool is promised every keyword."""
    options = _JSON_STYLE | dict.fromkeys(("lenient", "coerce_one_of"), not tool.is_strict)
    return lark.rule(f"%json {json.dumps(schema | {'x-guidance': options}, ensure_ascii=False)}")


def _unenforceable(tool: Tool, names: set[str]) -> OptionError:
    return OptionError(
        "tools",
        f"cannot be enforced: {tool.name} uses {', '.join(sorted(names)):.200}, which this model's notation "
        "for calls cannot follow; change or remove that part",
    )


def _key(key: str) -> str:
    return key if re.fullmatch(BARE_KEY, key) else json.dumps(key, ensure_ascii=False)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
