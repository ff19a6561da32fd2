"""`/v1/responses`, with no stored state: a request's items become a chat's messages."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rushlight.llm.model import LLM
from rushlight.server.catalog import Catalog
from rushlight.server.generation import (
    MOST_MESSAGES,
    Generation,
    NamedSchema,
    PlainFormat,
    TemplateVariables,
    joined,
)
from rushlight.server.jobs import Job, Json
from rushlight.server.records import Lenient, List, Record
from rushlight.server.refusals import Refusal
from rushlight.server.response_events import ResponseJob

_ECHOED = {"instructions", "max_output_tokens", "temperature", "top_p", "top_logprobs", "reasoning", "text"}


class _Part(Lenient):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]
    text: str


class _Message(Lenient):
    type: Literal["message"]
    role: Literal["system", "developer", "user", "assistant"]
    content: List[_Part] | str


class _Call(Lenient):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class _CallOutput(Lenient):
    type: Literal["function_call_output"]
    call_id: str
    output: List[_Part] | str


class _Thought(Lenient):
    type: Literal["reasoning"]
    content: List[_Part] | None = None
    summary: List[_Part] | None = None


def _typed(item: object) -> object:
    """A message may leave its type out."""
    return {"type": "message"} | item if isinstance(item, dict) else item


_Item = Annotated[
    _Message | _Call | _CallOutput | _Thought, Field(discriminator="type"), BeforeValidator(_typed)
]


class _Function(Lenient):
    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def as_in_chat(self) -> Json:
        return {"type": "function", "function": self.model_dump(exclude={"type"}, exclude_none=True)}


class _SchemaFormat(NamedSchema):
    type: Literal["json_schema"]
    name: str = "response"

    def enforced(self) -> Json:
        return self.definition


class _Text(Record):
    format: Annotated[PlainFormat | _SchemaFormat, Field(discriminator="type")] | None = None


class _Reasoning(Lenient):
    effort: str | None = None


class Responses(Generation):
    input: Annotated[List[_Item], Field(min_length=1, max_length=MOST_MESSAGES)] | str
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: List[_Function] | None = None
    tool_choice: _Function | str | None = None
    parallel_tool_calls: bool | None = None
    text: _Text | None = None
    reasoning: _Reasoning | None = None
    include: List[str] | None = None
    top_logprobs: int | None = None
    chat_template_kwargs: TemplateVariables | None = None
    previous_response_id: Any = None
    conversation: Any = None

    def options(self) -> Json:
        choice = self.tool_choice
        has_logprobs = self.top_logprobs or "message.output_text.logprobs" in (self.include or ())
        return super().options() | {
            "max_tokens": self.max_output_tokens,
            "logprobs": (self.top_logprobs or 0) if has_logprobs else None,
            "json_schema": self.text.format.enforced() if self.text and self.text.format else None,
            "tools": [tool.as_in_chat() for tool in self.tools or ()] or None,
            "tool_choice": choice.as_in_chat() if isinstance(choice, _Function) else choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning.effort if self.reasoning else None,
            "chat_template_kwargs": self.chat_template_kwargs,
        }

    def prepare(self, catalog: Catalog) -> Job:
        for name in ("previous_response_id", "conversation"):
            if getattr(self, name) is not None:
                message = f"{name} is not supported, since nothing is stored; send the earlier items in input"
                raise Refusal.unsupported(name, message)
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        if isinstance(self.input, str):
            messages.append({"role": "user", "content": self.input})
        else:
            _add_items(messages, self.input)
        return ResponseJob(self, catalog.find(LLM, self.model), messages, self._settings())

    def _settings(self) -> Json:
        """What a response repeats of its request."""
        defaults = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        given = self.model_dump(include={*_ECHOED, *defaults}, by_alias=True, exclude_none=True)
        return dict.fromkeys(_ECHOED) | {"text": {"format": {"type": "text"}}} | defaults | given


def _add_items(messages: list[Json], items: Iterable[_Item]) -> None:
    """An assistant's thinking, text and calls are items of their own, but one message of a chat."""

    def assistant(*later_fields: str) -> Json:
        if not messages or messages[-1]["role"] != "assistant" or messages[-1].keys() & later_fields:
            messages.append({"role": "assistant"})
        return messages[-1]

    names: dict[str, str] = {}
    for item in items:
        match item:
            case _Thought():
                if thought := joined(item.content or item.summary or ""):
                    assistant("reasoning_content", "content", "tool_calls")["reasoning_content"] = thought
            case _Call():
                names[item.call_id] = item.name
                called = {"name": item.name, "arguments": item.arguments}
                call = {"id": item.call_id, "type": "function", "function": called}
                assistant().setdefault("tool_calls", []).append(call)
            case _CallOutput():
                result = {"role": "tool", "tool_call_id": item.call_id, "content": joined(item.output)}
                messages.append(result | ({"name": names[item.call_id]} if item.call_id in names else {}))
            case _Message(role="assistant"):
                assistant("content")["content"] = joined(item.content)
            case _Message(role="user"):
                messages.append({"role": "user", "content": joined(item.content)})
            case _ if [message["role"] for message in messages[:2]] == ["system"]:
                messages[0]["content"] += f"\n\n{joined(item.content)}"  # Many templates take only one.
            case _:
                messages.append({"role": "system", "content": joined(item.content)})
