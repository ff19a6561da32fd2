"""How much one request may ask for. `docs/llm.md` states each limit."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import Any

from rushlight.core.errors import InputError

MOST_BIASES = 1024
MOST_TOOLS = 128
LONGEST_TOOLS = 400_000
LONGEST_GRAMMAR = 100_000
"""In characters, as for the tools. It holds for a schema too."""
LONGEST_REGEX = 10_000
DEEPEST_JSON = 64
MOST_SUBSCHEMAS = 2000
"""Compiling takes a time that grows with the square of an object's optional properties."""
GRAMMAR_SECONDS = 10
"""To compile, or to work out one mask. llguidance's own bounds on its work stop most long before."""


class OptionError(InputError):
    """One of a request's options is wrong."""

    def __init__(self, option: str, fault: str = "") -> None:
        super().__init__(f"{option} {fault}".strip())
        self.option = option


def bounded_json(option: str, value: object, longest: int) -> Any:
    """A copy in JSON's types, if it is within the limits."""
    too_long = OptionError(option, f"is longer than the limit of {longest:,} characters; shorten it")
    count = 0
    for depth, level in enumerate(levels(value)):
        if depth > DEEPEST_JSON:
            raise OptionError(option, f"is nested deeper than the limit of {DEEPEST_JSON} levels; flatten it")
        if (count := count + len(level)) > longest:
            raise too_long
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"), default=_as_dict)
        text.encode()
    except (TypeError, ValueError) as error:
        raise OptionError(option, f"must be made of dicts, lists, text and numbers: {error}") from error
    if len(text) > longest:
        raise too_long
    return json.loads(text)


def levels(value: object) -> Iterator[list[object]]:
    """The values at each depth of nested dicts and lists."""
    level = [value]
    while level:
        yield level
        parts = (item.values() if isinstance(item, Mapping) else item for item in level if _nests(item))
        level = list(islice(chain.from_iterable(parts), LONGEST_TOOLS + 1))  # type: ignore[arg-type]


def _nests(item: object) -> bool:
    return isinstance(item, Mapping | list | tuple)


def _as_dict(item: object) -> dict[Any, Any]:
    if not isinstance(item, Mapping):
        raise TypeError(f"it holds a {type(item).__name__}")
    return dict(item)
