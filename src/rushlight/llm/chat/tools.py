"""The tools that a request offers, in OpenAI's spelling, and what their schemas say of each argument."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rushlight.llm import limits
from rushlight.llm.formats import check_subschemas
from rushlight.llm.limits import OptionError

Schema = Any
"""A JSON Schema, or whatever a client sent in place of one."""

NAME = r"[A-Za-z0-9_.:/-]+"
_EXAMPLE = '{"type": "function", "function": {"name": ..., "parameters": {...}}}'
_NO_PARAMETERS = {"type": "object", "properties": {}}
_JSON_TYPES: dict[type, str] = {
    **{str: "string", bool: "boolean", int: "integer", float: "number"},
    **{list: "array", dict: "object", type(None): "null"},
}


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    is_strict: bool
    declaration: dict[str, Any]
    """As the template takes it."""

    def types_of(self, argument: str) -> set[str]:
        properties = self.resolve(self.parameters).get("properties")
        return self.types(properties.get(argument) if isinstance(properties, dict) else None)

    def types(self, schema: Schema) -> set[str]:
        """The JSON types that a part of its schema names. There are none if it allows anything."""
        found, seen, unread = set[str](), set[int](), [schema]
        while unread:
            if not isinstance(part := unread.pop(), dict) or id(part) in seen:
                continue
            seen.add(id(part))
            found.update(name for name in _listed(part.get("type", [])) if isinstance(name, str))
            values = [part["const"]] if "const" in part else _listed(part.get("enum", []))
            found.update(map(json_type, values))
            unread += [branch for key in ("anyOf", "oneOf", "allOf") for branch in _listed(part.get(key, []))]
            unread.append(self._target(part))
        return found | {"integer"} if "number" in found else found

    def resolve(self, schema: dict[str, Any]) -> dict[str, Any]:
        """What it refers to, if it says nothing else."""
        target = self._target(schema)
        return target if isinstance(target, dict) and keywords(schema) == {"$ref"} else schema

    def _target(self, schema: dict[str, Any]) -> Schema:
        found = re.fullmatch(r"#/(\$defs|definitions)/([^/]+)", str(schema.get("$ref")))
        definitions = found and self.parameters.get(found[1])
        return definitions.get(found[2]) if found and isinstance(definitions, dict) else None


@dataclass(frozen=True)
class Toolbox:
    offered: Mapping[str, Tool]
    """Those that the prompt lists, by name."""
    allowed: tuple[Tool, ...] = ()
    must_call: bool = False
    is_parallel: bool = True

    @property
    def needs_grammar(self) -> bool:
        """Otherwise the model is left free, and its steps can run ahead."""
        is_limited = self.must_call or not self.is_parallel
        return any(is_limited or tool.is_strict for tool in self.allowed)


def read_tools(tools: object, choice: Any, is_parallel: object) -> Toolbox:
    if not isinstance(is_parallel, bool | None):
        raise OptionError("parallel_tool_calls", "must be True or False")
    if not isinstance(tools, list | tuple | None):
        raise OptionError("tools", f"must be a list, with each like {_EXAMPLE}")
    if len(tools or ()) > limits.MOST_TOOLS:
        raise OptionError("tools", f"has more than the limit of {limits.MOST_TOOLS}; offer fewer")
    offered: dict[str, Tool] = {}
    for tool in map(_tool, limits.bounded_json("tools", tools, limits.LONGEST_TOOLS) if tools else ()):
        if offered.setdefault(tool.name, tool) is not tool:
            raise OptionError("tools", f"has two named {tool.name}; rename one")
    if choice == "none":
        return Toolbox({})
    if choice is None or choice == "auto" or (choice == "required" and offered):
        return Toolbox(offered, tuple(offered.values()), choice == "required", is_parallel is not False)
    function = choice.get("function") if isinstance(choice, Mapping) else None
    name = function.get("name") if isinstance(function, Mapping) else None
    if isinstance(name, str) and name in offered:
        return Toolbox(offered, (offered[name],), must_call=True, is_parallel=False)
    if name is not None or choice == "required":
        raise OptionError(
            "tool_choice", f"asks for {name or 'a call'!s:.80}, which no tool in `tools` offers"
        )
    raise OptionError(
        "tool_choice", 'must be "auto", "none", "required" or {"type": "function", "function": {"name": ...}}'
    )


def _tool(given: object) -> Tool:
    is_function = isinstance(given, dict) and given.get("type", "function") == "function"
    function = given.get("function") if isinstance(given, dict) and is_function else None
    if not isinstance(function, dict):
        raise OptionError("tools", f"must each be like {_EXAMPLE}")
    name, parameters = function.get("name"), function.get("parameters") or _NO_PARAMETERS
    if not isinstance(name, str) or len(name) > 128 or not re.fullmatch(NAME, name):
        raise OptionError(
            "tools", f"must have names of up to 128 letters, digits and _-.:/, not {name!r:.80}"
        )
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise OptionError("tools", f"must give the parameters of {name} as the JSON Schema of an object")
    check_subschemas("tools", parameters)
    described = {key: value for key, value in function.items() if key != "strict" and value is not None}
    return Tool(name, parameters, function.get("strict") is True, {"type": "function", "function": described})


def keywords(schema: dict[str, Any]) -> set[str]:
    """Those that restrict a value."""
    notes = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly", "nullable"}
    return schema.keys() - notes - {"$schema", "$comment", "$defs", "definitions"}


def json_type(value: object) -> str:
    return _JSON_TYPES[type(value)]


def _listed(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]
