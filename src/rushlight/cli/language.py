"""What the commands for language models share. They pass their parsed options by name."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, cast

import rushlight

if TYPE_CHECKING:
    from rushlight.llm.defaults import ChatOptions
    from rushlight.llm.stream import Stream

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
def open_llm(given: Mapping[str, Any], *, long_context: bool = False) -> Iterator[rushlight.LLM]:
    with rushlight.Device(given["adapter"], profile=given["profile"], library=given["library"]) as device:
        yield load_llm(given["model"], device, given, long_context=long_context)


def load_llm(
    model: str, device: rushlight.Device, given: Mapping[str, Any], *, long_context: bool = False
) -> rushlight.LLM:
    """With `long_context`, the default context is as long as memory allows, and is printed."""
    from rushlight.llm.model import LLM, LongContextLLM

    chooses = long_context and given.get("context") is None
    llm = (LongContextLLM if chooses else LLM)(model, device=device, **loading_options(given))
    if chooses:
        print(
            f"Context: {llm.context:,} tokens for {llm._source.name}; --context changes it", file=sys.stderr
        )
    return llm


def loading_options(given: Mapping[str, Any]) -> dict[str, Any]:
    return {name: given[name] for name in _LOADING if name in given}


def generation_options(given: Mapping[str, Any]) -> ChatOptions:
    """They are checked here, so that a slip does not cost a model's load."""
    from rushlight.llm.defaults import Defaults, Options

    options = cast("ChatOptions", {name: given[name] for name in Options.__annotations__ if name in given})
    options["stop"] = options["stop"] or None
    Defaults().request(options)
    if given.get("think") is not None:
        options["reasoning_effort"] = effort_of(given["think"])
    return options


def effort_of(think: bool) -> str:
    return "medium" if think else "none"


def opening(system: str | None) -> list[dict[str, str]]:
    """A conversation before the user's first message."""
    return [] if system is None else [{"role": "system", "content": system}]


def print_reply(llm: rushlight.LLM, stream: Stream) -> None:
    """All of its text, unless nothing in that would show where the thinking ends."""
    print_pieces((delta.content for delta in stream.deltas()) if llm._chat.dialect.hides_markers else stream)


def print_pieces(pieces: Iterable[str]) -> None:
    try:
        for piece in pieces:
            print(piece, end="", flush=True)
    finally:
        print(flush=True)
