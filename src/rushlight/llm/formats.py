"""The form that an answer must have, as a JSON Schema, a regex or a Lark grammar, in llguidance's terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rushlight.llm import limits
from rushlight.llm.limits import OptionError

FORMATS = ("json_schema", "regex", "grammar")
# One space, or a line break and an indent. With no bound, a small model can write spaces for ever.
_WHITESPACE = r" |\n[ \t]{0,32}"


@dataclass(frozen=True)
class Format:
    option: str
    """The one that asked for it."""
    definition: Mapping[str, Any]
    """An entry in llguidance's list of grammars."""


def read_format(options: Mapping[str, object]) -> Format | None:
    given = [name for name in FORMATS if options[name] is not None]
    if not given:
        return None
    option, value = given[0], options[given[0]]
    if len(given) > 1:
        raise OptionError(given[1], f"cannot be given together with {option}; choose one")
    if option == "json_schema":
        if not isinstance(value, Mapping):
            raise OptionError(option, "must be a dict, such as a Pydantic class's model_json_schema()")
        schema = limits.bounded_json(option, value, limits.LONGEST_GRAMMAR)
        check_subschemas(option, schema)
        return Format(option, {"json_schema": schema | {"x-guidance": {"whitespace_pattern": _WHITESPACE}}})
    longest = limits.LONGEST_REGEX if option == "regex" else limits.LONGEST_GRAMMAR
    if not isinstance(value, str) or len(value) > longest:
        raise OptionError(option, f"must be a string within the limit of {longest:,} characters")
    if option == "regex":
        from llguidance import regex_to_lark

        value = f"start: /{regex_to_lark(limits.bounded_json(option, value, 6 * longest + 2), 'd')}/"
    return Format(option, {"lark_grammar": value})


def check_subschemas(option: str, schema: object) -> None:
    count = sum(isinstance(item, dict | bool) for level in limits.levels(schema) for item in level)
    if count > limits.MOST_SUBSCHEMAS:
        raise OptionError(
            option, f"has more than the limit of {limits.MOST_SUBSCHEMAS:,} subschemas; split it"
        )
