"""`/v1/chat/completions`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import count
from typing import Annotated, Literal

from pydantic import Field

from rushlight.llm.model import LLM
from rushlight.llm.reply import Delta, Logprob, ToolCall
from rushlight.llm.stream import Completion
from rushlight.server.catalog import Catalog
from rushlight.server.choices import Choices, ChoicesJob
from rushlight.server.generation import MOST_MESSAGES, TemplateVariables, arguments_of, joined
from rushlight.server.jobs import Job, Json
from rushlight.server.records import Lenient, List, Record
from rushlight.server.refusals import Refusal

# With any of these, a reply's thinking is kept out of its content.
_SPLITTING = ("tools", "json_schema", "regex", "grammar", "reasoning_effort")


class _Part(Lenient):
    type: Literal["text"]
    text: str


class _Called(Lenient):
    name: str
    arguments: str | Json


class _Call(Lenient):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Called


class _Message(Record):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: List[_Part] | str | None = None
    name: str | None = None
    tool_calls: List[_Call] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None

    def for_template(self) -> Json:
        given = self.model_dump(include=_Message.model_fields.keys() - {"content"}, exclude_none=True)
        message = {name: value for name, value in given.items() if value}
        role = "system" if self.role == "developer" else self.role
        return message | {"role": role, "content": None if self.content is None else joined(self.content)}


class Chat(Choices):
    messages: Annotated[List[_Message], Field(min_length=1, max_length=MOST_MESSAGES)]
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    tools: List[Json] | None = None
    tool_choice: str | Json | None = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: TemplateVariables | None = None

    def options(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise Refusal(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        options = super().options() | {
            "logprobs": (self.top_logprobs or 0) if self.logprobs else None,
            "tools": self.tools or None,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "reasoning_effort": self.reasoning_effort,
            "chat_template_kwargs": self.chat_template_kwargs,
        }
        if self.max_completion_tokens is not None:
            options["max_tokens"] = self.max_completion_tokens
        return options

    def prepare(self, catalog: Catalog) -> Job:
        return _ChatJob(self, catalog)


class _ChatJob(ChoicesJob):
    id_prefix, whole_object, chunk_object = "chatcmpl-", "chat.completion", "chat.completion.chunk"

    def __init__(self, asked: Chat, catalog: Catalog) -> None:
        messages = [message.for_template() for message in asked.messages]
        super().__init__(asked, catalog.find(LLM, asked.model), messages)
        options = asked.options()
        self._splits = (
            catalog.split_reasoning
            or any(options[name] is not None for name in _SPLITTING)
            or self._llm._chat.dialect.hides_markers  # Inline, nothing would show where the thinking ends.
        )
        self._has_logprobs = bool(asked.logprobs)

    def opening(self) -> Iterator[str]:
        for index in range(len(self.streams)):
            yield self.event(self.chunk(index, {"delta": {"role": "assistant", "content": ""}}))

    def whole(self, completion: Completion) -> Json:
        message: Json = {"role": "assistant", "content": "", "refusal": None}
        if completion.tool_calls:
            message |= {"content": None, "tool_calls": [_call(call) for call in completion.tool_calls]}
        return {"message": message | self._texts(completion), **self._logprobs(completion.logprobs or ())}

    def pieces(self, deltas: Iterable[Delta]) -> Iterator[Json]:
        numbers = count()
        for delta in deltas:
            fields = self._texts(delta)
            if delta.tool_calls:
                fields["tool_calls"] = [{"index": next(numbers), **_call(call)} for call in delta.tool_calls]
            if fields or delta.logprobs:
                yield {"delta": fields, **self._logprobs(delta.logprobs)}

    def last_piece(self) -> Json:
        return {"delta": {}}

    def _texts(self, read: Delta | Completion) -> Json:
        split = {"reasoning_content": read.reasoning, "content": read.content}
        texts = split if self._splits else {"content": read.text}
        return {name: text for name, text in texts.items() if text}

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json:
        if not self._has_logprobs:
            return {}
        return {"logprobs": {"content": self.token_logprobs(logprobs), "refusal": None}}


def _call(call: ToolCall) -> Json:
    return {
        "id": call.id,
        "type": "function",
        "function": {"name": call.name, "arguments": arguments_of(call)},
    }
