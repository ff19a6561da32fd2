"""What a generation gives, whole or in pieces."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True)
class ToolCall:
    id: str = field(compare=False)
    """Nine letters and digits, since Mistral's templates take no other."""
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Logprob:
    """How likely the model found a token, before any penalty, bias, grammar or temperature."""

    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at that place, in order."""


@dataclass(frozen=True)
class Delta:
    """What one piece of a stream adds to each field of its `Completion`."""

    text: str = ""
    reasoning: str = ""
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    """A call comes whole, once it is known to parse."""
    logprobs: tuple[Logprob, ...] = ()


@dataclass(frozen=True)
class Completion:
    """What a model generated."""

    text: str
    """All of it, with any thinking and tool calls as the model wrote them. It ends before any stop string."""
    tokens: list[int]
    """The generated ids, without the stop token."""
    finish_reason: FinishReason | None
    """"stop" at a stop token or string, or "tool_calls" if it made any; "length" at `max_tokens` or a full
    context; and None before then."""
    prompt_tokens: int
    """The prompt's length."""
    cached_tokens: int = field(default=0, compare=False)
    """How many of the prompt's tokens were found in the cache, and not computed again."""
    reasoning: str = field(default="", compare=False)
    """The thinking that came before the answer."""
    content: str = field(default="", compare=False)
    """The answer alone."""
    tool_calls: list[ToolCall] = field(default_factory=list, compare=False)
    logprobs: list[Logprob] | None = field(default=None, compare=False)
    """One for each of `tokens`, if they were asked for."""
    reasoning_tokens: int = field(default=0, compare=False)
    """How many of `tokens` came before the thinking ended."""
