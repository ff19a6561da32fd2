"""Readers of tool calls, one for each notation. Each raises ValueError unless it understands all its text."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from rushlight.llm.chat.tools import NAME, Tool, json_type

Call = tuple[str, dict[str, Any]]
Tools = Mapping[str, Tool]
ReadCalls = Callable[[str, Mapping[str, str], Tools], list[Call]]
"""From a region's text and the groups that its markers captured."""

GEMMA_QUOTE = '<|"|>'
BARE_KEY = r"[\w$@.-]+"
_CONSTANTS = {"true": True, "false": False, "null": None, "True": True, "False": False, "None": None}
_STRING = r""" "(?:[^"\\]|\\.)*+" | '(?:[^'\\]|\\.)*+' """
_PARAMETER = r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>(?=\s*(?:<parameter=|</function>))"


class Scanner:
    """Reads JSON and its relatives: keys may be bare, and strings and constants may be Python's."""

    def __init__(self, text: str, quotes: Sequence[Sequence[str]] = ()) -> None:
        """`quotes` are further pairs of marks around a string, in which nothing is escaped."""
        self._text = text
        self._at = 0
        self._quotes = [f"{re.escape(opening)}(.*?){re.escape(closing)}" for opening, closing in quotes]

    def accept(self, pattern: str, flags: int = 0) -> re.Match[str] | None:
        found = re.compile(rf"\s*+(?:{pattern})", re.DOTALL | flags).match(self._text, self._at)
        self._at = found.end() if found else self._at
        return found

    def expect(self, pattern: str) -> re.Match[str]:
        if found := self.accept(pattern):
            return found
        raise ValueError(f"expected {pattern}")

    def whole_value(self) -> Any:
        value = self.value()
        self.expect(r"\Z")
        return value

    def value(self) -> Any:
        if self.accept(r"\{"):
            return self.members(":", r"\}")
        if self.accept(r"\["):
            return [self.value() for _ in self.items(r"\]")]
        if (text := self._string()) is not None:
            return text
        word = self.expect(r"([\w.+-]+)")[1]
        return _CONSTANTS[word] if word in _CONSTANTS else json.loads(word)

    def members(self, separator: str, closing: str) -> dict[str, Any]:
        members = {}
        for _ in self.items(closing):
            key = self._string()
            key = self.expect(f"({BARE_KEY})")[1] if key is None else key
            self.expect(separator)
            members[key] = self.value()
        return members

    def items(self, closing: str) -> Iterator[None]:
        """Stops at the start of each item of a list, for the caller to read it."""
        while not self.accept(closing):
            yield
            self.expect(f",|(?={closing})")

    def _string(self) -> str | None:
        for pattern in self._quotes:
            if found := self.accept(pattern):
                return found[1]
        if not (found := self.accept(f"({_STRING})", re.VERBOSE)):
            return None
        escaped = re.sub(
            r'\\.|"', lambda part: {"\\'": "'", '"': '\\"'}.get(part[0], part[0]), found[1][1:-1]
        )
        return str(json.loads(f'"{escaped}"', strict=False))


def json_calls(text: str, _: Mapping[str, str], tools: Tools) -> list[Call]:
    """`{"name": ..., "arguments": {...}}`: one, a list, or several in a row."""
    scanner, calls = Scanner(text), list[Call]()
    while not scanner.accept(r"\Z"):
        value = scanner.value()
        calls += map(as_call, value if isinstance(value, list) else [value])
        scanner.accept("[;,]")
    return calls


def as_call(given: object) -> Call:
    if isinstance(given, dict) and isinstance(given.get("function"), dict):
        given = given["function"]
    if not isinstance(given, dict) or given.keys() - {"name", "arguments", "parameters", "type", "id"}:
        raise ValueError("not a call")
    name, arguments = given.get("name"), given.get("arguments", given.get("parameters", {}))
    arguments = Scanner(arguments).whole_value() if isinstance(arguments, str) else arguments
    if not isinstance(name, str) or not isinstance(arguments, dict):
        raise ValueError("not a call")
    return name, arguments


def named_call(text: str, groups: Mapping[str, str], tools: Tools) -> list[Call]:
    """The arguments alone, after a marker that holds the name."""
    return [as_call({"name": groups["name"], "arguments": text})]


def mistral_calls(text: str, groups: Mapping[str, str], tools: Tools) -> list[Call]:
    """`name[ARGS]{...}`, again after each `[TOOL_CALLS]`. The older models write a JSON list."""
    if text.lstrip().startswith("["):
        return json_calls(text, groups, tools)
    scanner, calls = Scanner(text), list[Call]()
    while not scanner.accept(r"\Z"):
        name = scanner.expect(rf"(?:\[TOOL_CALLS\])?({NAME})(?:\[CALL_ID\]\w*)?\[ARGS\]")[1]
        calls.append(as_call({"name": name, "arguments": scanner.value()}))
    return calls


def gemma_call(text: str, _: Mapping[str, str], tools: Tools) -> list[Call]:
    """`call:name{key:<|"|>text<|"|>}`"""
    scanner = Scanner(text, [(GEMMA_QUOTE, GEMMA_QUOTE)])
    return [as_call({"name": scanner.expect(f"call:({NAME})")[1], "arguments": scanner.whole_value()})]


def python_calls(text: str, groups: Mapping[str, str], tools: Tools) -> list[Call]:
    """`[name(key="text"), ...]`. Such a model writes JSON instead if its prompt says to."""
    if re.match(r"[\s\[]*\{", text):
        return json_calls(text, groups, tools)
    scanner = Scanner(text)
    scanner.expect(r"\[")
    calls = [(scanner.expect(rf"({NAME})\(")[1], scanner.members("=", r"\)")) for _ in scanner.items(r"\]")]
    scanner.expect(r"\Z")
    return calls


def xml_call(text: str, _: Mapping[str, str], tools: Tools) -> list[Call]:
    """`<function=name><parameter=key>text</parameter></function>`"""
    scanner, arguments = Scanner(text), {}
    name = scanner.expect(f"<function=({NAME})>")[1]
    while found := scanner.accept(_PARAMETER):
        arguments[found[1]] = found[2]
    scanner.expect(r"</function>\s*\Z")
    return [typed((name, arguments), tools)]


def typed(call: Call, tools: Tools) -> Call:
    """Where a notation has no quotes, only the schema tells the number 1 from the text 1."""
    name, arguments = call

    def convert(key: str, text: str) -> Any:
        types = tools[name].types_of(key) if name in tools else set()
        try:
            value = Scanner(text).whole_value()
        except ValueError:
            return text
        return text if "string" in types and json_type(value) not in types - {"string"} else value

    return name, {key: convert(key, x) if isinstance(x, str) else x for key, x in arguments.items()}
