"""How each family of models marks its thinking and writes its tool calls.

A model's dialect is told from its chat template, so that fine-tunes and GGUF files need no list of names.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from re import escape
from typing import Any

from rushlight.llm.chat import calls, lark
from rushlight.llm.chat.lark import Lark
from rushlight.llm.chat.parser import Region
from rushlight.llm.chat.tools import NAME, Tool


@dataclass(frozen=True)
class Notation:
    """A run of calls is `opening`, `first`, each call with `between` them, and `last`."""

    opening: str
    before_arguments: str
    """With `%s` for the name."""
    after_arguments: str = ""
    between: str | None = None
    """None if a reply makes only one call."""
    first: str = ""
    last: str = ""
    arguments: Callable[[Lark, Tool], str] = lark.json_arguments
    write_arguments: Callable[[dict[str, Any]], str] = lambda given: json.dumps(given, ensure_ascii=False)

    def write(self, made: Sequence[calls.Call]) -> str:
        """For a template that would leave earlier calls out."""
        each = (self.before_arguments % n + self.write_arguments(a) + self.after_arguments for n, a in made)
        return self.opening + self.first + (self.between or "").join(each) + self.last


@dataclass(frozen=True)
class Dialect:
    notation: Notation | None = None
    regions: tuple[Region, ...] = ()
    thinking: tuple[str, str] = ("<think>", "</think>")
    before_answer: str = ""
    """What stands between the thinking and an answer in words."""
    hides_markers: bool = False
    """Whether a reply's whole text is no use to a reader, since special tokens alone divide it."""

    @property
    def all_regions(self) -> tuple[Region, ...]:
        if any(region.kind == "reasoning" for region in self.regions):
            return self.regions
        opening, closing = self.thinking
        return (Region("reasoning", escape(opening.strip()), escape(closing), leads=True), *self.regions)


def _calls(opening: str, closing: str, read: calls.ReadCalls) -> tuple[Region, ...]:
    """With no closing, they run to the reply's end."""
    return (Region("calls", escape(opening), escape(closing) or r"\Z", read),)


def _keywords(arguments: dict[str, Any]) -> str:
    return ", ".join(f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())


_JSON_CALL = '{"name": "%s", "arguments": '


def _json_list(opening: str, closing: str = "") -> Notation:
    return Notation(opening, _JSON_CALL, "}", between=", ", first="[", last=f"]{closing}")


PLAIN = Dialect()
HERMES = Dialect(
    Notation("<tool_call>", f"\n{_JSON_CALL}", "}\n</tool_call>", between="\n<tool_call>"),
    _calls("<tool_call>", "</tool_call>", calls.json_calls),
)
"""Qwen2, Qwen3, Granite 4 and SmolLM3."""
QWEN_XML = Dialect(
    Notation(
        "<tool_call>",
        "\n<function=%s>\n",
        "</function>\n</tool_call>",
        between="\n<tool_call>",
        arguments=lark.xml_arguments,
    ),
    _calls("<tool_call>", "</tool_call>", calls.xml_call),
)
LLAMA = Dialect(
    Notation("", '{"name": "%s", "parameters": ', "}"),
    (
        Region("calls", escape("<|python_tag|>"), read=calls.json_calls),
        Region("calls", r"(?=\{)", read=calls.json_calls, leads=True),
    ),
)
MISTRAL = Dialect(
    _json_list("[TOOL_CALLS]"), _calls("[TOOL_CALLS]", "", calls.mistral_calls), ("[THINK]", "[/THINK]")
)
MINISTRAL = replace(MISTRAL, notation=Notation("[TOOL_CALLS]", "%s[ARGS]", between="[TOOL_CALLS]"))
GEMMA = Dialect(
    Notation("<|tool_call>", "call:%s", "<tool_call|>", "<|tool_call>", arguments=lark.gemma_arguments),
    _calls("<|tool_call>", "<tool_call|>", calls.gemma_call),
    ("<|channel>thought\n", "<channel|>"),
    hides_markers=True,
)
LFM = Dialect(
    Notation(
        "<|tool_call_start|>",
        "%s(",
        ")",
        between=", ",
        first="[",
        last="]<|tool_call_end|>",
        arguments=lark.python_arguments,
        write_arguments=_keywords,
    ),
    _calls("<|tool_call_start|>", "<|tool_call_end|>", calls.python_calls),
)
_PHI_END = escape("<|/tool_call|>")
PHI = Dialect(
    _json_list("<|tool_call|>", "<|/tool_call|>"),
    (
        Region("calls", r"<\|tool_call\|>|functools(?=\[)", _PHI_END, calls.json_calls),
        Region("calls", r"(?=\[\s*\{)", _PHI_END, calls.json_calls, leads=True),
    ),
)
GRANITE_3 = Dialect(_json_list("<|tool_call|>"), _calls("<|tool_call|>", "", calls.json_calls))

# gpt-oss writes a series of messages, each with a header that names a channel and perhaps a recipient.
_START, _END = r"(?:<\|start\|>assistant)?", r"<\|(?:end|return|call)\|>"
_BODY = r"[^<]*(?:<\|constrain\|>[^<]*)?<\|message\|>"
_RECIPIENT = rf" to=functions\.(?P<name>{NAME})"
HARMONY = Dialect(
    Notation("<|channel|>commentary to=functions.", "%s <|constrain|>json<|message|>"),
    (
        Region("calls", rf"{_START}{_RECIPIENT}\s*<\|channel\|>{_BODY}", _END, calls.named_call),
        Region("calls", rf"{_START}<\|channel\|>\w+{_RECIPIENT}{_BODY}", _END, calls.named_call),
        Region("reasoning", rf"{_START}<\|channel\|>analysis{_BODY}", _END),
        Region("content", rf"{_START}<\|channel\|>{_BODY}", _END),
    ),
    ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    before_answer="<|channel|>final<|message|>",
    hides_markers=True,
)

# The first whose signs are all in a template is its dialect.
_SIGNS = (
    (("<|channel|>", "<|message|>"), HARMONY),
    (("<|tool_call>",), GEMMA),
    (("<tool_call>", "<function="), QWEN_XML),
    (("[TOOL_CALLS]", "[ARGS]"), MINISTRAL),
    (("[TOOL_CALLS]",), MISTRAL),
    (("<|tool_call_start|>",), LFM),
    (("<|tool_list_start|>",), LFM),
    (("List of tools: ", "<|im_start|>"), LFM),
    (("<|tool|>",), PHI),
    (("<|tool_call|>", "<|start_of_role|>"), GRANITE_3),
    (("<tool_call>",), HERMES),
    (("ipython", '"parameters"'), LLAMA),
)


def dialect_of(template: str) -> Dialect:
    return next((dialect for signs, dialect in _SIGNS if all(sign in template for sign in signs)), PLAIN)
