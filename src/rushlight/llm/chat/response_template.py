"""A model's own account of its replies: `response_template` in `tokenizer_config.json`, version 1."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

from rushlight.core.errors import FormatError
from rushlight.llm.chat import calls
from rushlight.llm.chat.calls import Call, Scanner, Tools
from rushlight.llm.chat.parser import Kind, Layout, Region, compiled

Field = Mapping[str, Any]

_KINDS: dict[str, Kind] = {
    **{"thinking": "reasoning", "reasoning": "reasoning", "reasoning_content": "reasoning"},
    **{"content": "content", "tool_calls": "calls"},
}
_NOTATIONS = ("text", "int", "float", "bool", "json", "xml-inline", "kv-lines", "python-call-list")


class ResponseTemplate:
    def __init__(self, given: Any) -> None:
        self._regions: list[Region] = []
        self._rest: Kind = "ignored"
        try:
            if given.get("version", 1) != 1:
                raise ValueError(f"it has version {given['version']}")
            self._anchor = _marker(given, "start_anchor")
            for name, field in given["fields"].items():
                self._add(_KINDS.get(name, "ignored"), field)
        except Exception as error:  # It is a stranger's JSON, and holds patterns.
            raise FormatError(
                f"response_template in tokenizer_config.json is not understood: {error!s:.200}; "
                "remove it from a copy of the model's folder"
            ) from error

    def layout(self, prompt: str, tools: Tools) -> Layout:
        ends = [match.end() for match in compiled(self._anchor).finditer(prompt)] if self._anchor else []
        return Layout(self._regions, self._rest, prompt[ends[-1] :] if ends else "", tools)

    def _add(self, kind: Kind, field: Field) -> None:
        opening, closing = _marker(field, "open"), _marker(field, "close")
        if field.get("content", "text") not in _NOTATIONS:
            raise ValueError(f"it has the unknown content {field['content']!r}")
        if opening is not None:
            self._regions.append(Region(kind, opening, closing or r"\Z", partial(_read_calls, field)))
        elif kind == "calls":
            raise ValueError("its tool_calls have no opening")
        else:
            self._rest = kind
            self._regions += [Region("ignored", closing, "")] if closing else []


def _marker(field: Field, key: str) -> str | None:
    if key in field:
        texts = [field[key]] if isinstance(field[key], str) else field[key]
        return "|".join(map(re.escape, sorted(texts, key=len, reverse=True)))
    pattern: str | None = field.get(f"{key}_pattern")
    return pattern and compiled(pattern).pattern


def _read_calls(field: Field, text: str, groups: Mapping[str, str], tools: Tools) -> list[Call]:
    notation, options = field.get("content", "text"), field.get("content_args", {})
    try:
        value = _value(text, notation, options)
        if field.get("transform_each"):
            value = [_filled(field["transform"], {**groups, **item}) for item in value]
        elif "transform" in field:
            value = _filled(field["transform"], {**groups, "content": value})
    except (TypeError, AttributeError) as error:
        raise ValueError("it does not have the template's shape") from error
    made = list(map(calls.as_call, value if isinstance(value, list) else [value]))
    has_types = notation in ("json", "python-call-list") or "value_parser_by" in options
    return made if has_types else [calls.typed(call, tools) for call in made]


def _value(text: str, notation: str, options: Field) -> Any:
    def inner(raw: str, parser: Field | None) -> Any:
        return raw if parser is None else _value(raw, parser.get("name", "text"), parser.get("args", {}))

    def stripped(raw: str) -> str:
        return raw.strip() if options.get("strip", True) else raw

    usual = options.get("value_parser")
    if notation == "json":
        try:
            return Scanner(text, options.get("string_delims", ())).whole_value()
        except ValueError:
            if not options.get("allow_non_json"):
                raise
    elif notation == "python-call-list":
        return [{"name": name, "arguments": given} for name, given in calls.python_calls(text, {}, {})]
    elif notation == "kv-lines":
        lines = (x.partition(options.get("kv_sep", ":")) for x in text.split(options.get("line_sep", "\n")))
        return {stripped(key): inner(stripped(raw), usual) for key, found, raw in lines if found}
    elif notation == "xml-inline":
        by, values = options.get("value_parser_by"), dict[str, list[Any]]()
        for tag in compiled(options["tag_pattern"]).finditer(text):
            parser = by["parsers"].get(tag[by["group"]], usual) if by else usual
            values.setdefault(tag["key"], []).append(inner(tag.groupdict().get("value") or "", parser))
        merges = options.get("merge_duplicates")
        return {key: each if merges and len(each) > 1 else each[-1] for key, each in values.items()}
    elif notation == "bool":
        return text.strip().lower() in ("true", "1")
    elif notation in ("int", "float"):
        return int(text) if notation == "int" else float(text)
    return stripped(text)


def _filled(shape: Any, names: Mapping[str, Any]) -> Any:
    """A string such as `{content.arguments}` stands for that value."""
    if isinstance(shape, dict):
        return {key: _filled(part, names) for key, part in shape.items()}
    if isinstance(shape, list):
        return [_filled(part, names) for part in shape]
    if not isinstance(shape, str) or not re.fullmatch(r"\{[\w.]+\}", shape):
        return shape
    value: Any = names
    for key in shape[1:-1].split("."):
        value = value[key]
    return value
