"""What the commands for language models share. They pass their parsed options by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import rushlight

if TYPE_CHECKING:
    from rushlight.llm.defaults import Options

_LOADING = (
    "data",
    "tokenizer",
    "weights",
    "context",
    "kv_cache",
    "precision",
    "revision",
    "lora",
    "parallel",
)


@contextmanager
def open_llm(given: Mapping[str, Any]) -> Iterator[rushlight.LLM]:
    with rushlight.Device(given["adapter"], profile=given["profile"], library=given["library"]) as device:
        yield rushlight.LLM(given["model"], device=device, **loading_options(given))


def loading_options(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in _LOADING if name in given}


def generation_options(given: Mapping[str, Any]) -> Options:
    """They are checked here, so that a slip does not cost a model's load."""
    from rushlight.llm.defaults import Defaults, Options

    options = cast("Options", {name: given[name] for name in Options.__annotations__})
    options["stop"] = options["stop"] or None
    Defaults().request(options)
    return options


def opening(system: str | None) -> list[dict[str, str]]:
    """A conversation before the user's first message."""
    return [] if system is None else [{"role": "system", "content": system}]


def print_pieces(pieces: Iterable[str]) -> None:
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print(flush=True)
