"""A generation as the Responses API gives it: a list of items, and the events that build them."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count

from rushlight.llm.model import LLM
from rushlight.llm.reply import ToolCall
from rushlight.server.catalog import Served
from rushlight.server.generation import Generation, GenerationJob, arguments_of
from rushlight.server.jobs import Json, new_id
from rushlight.server.refusals import Refusal


@dataclass
class _Passage:
    """An item of text that is still growing: the answer, or the thinking."""

    is_answer: bool
    id: str
    pieces: list[str] = field(default_factory=list)
    logprobs: list[Json] = field(default_factory=list)

    @property
    def part_type(self) -> str:
        return "output_text" if self.is_answer else "reasoning_text"

    def part(self) -> Json:
        part = {"type": self.part_type, "text": "".join(self.pieces)}
        return part | ({"annotations": [], "logprobs": list(self.logprobs)} if self.is_answer else {})

    def item(self, status: str, *parts: Json) -> Json:
        message, thought = {"type": "message", "role": "assistant"}, {"type": "reasoning", "summary": []}
        return {"id": self.id, **(message if self.is_answer else thought), "status": status, "content": parts}


class ResponseJob(GenerationJob):
    def __init__(self, asked: Generation, served: Served[LLM], messages: list[Json], settings: Json) -> None:
        super().__init__(asked, served, messages, asked.options())
        head = {"id": new_id("resp_"), "object": "response", "created_at": self.created, "model": self.model}
        self._head = head | settings | {"store": False}
        self._numbers = count()
        self._output: list[Json] = []
        """The items that are done."""
        self._passage: _Passage | None = None

    def parts(self) -> Sequence[Iterable[Json]]:
        return [(event for event in self._events() if self.is_streamed)]

    def body(self) -> bytes:
        return json.dumps(self._response(self._status())).encode()

    def opening(self) -> Iterator[str]:
        for kind in ("created", "in_progress"):
            yield self.event(_event(kind, response=self._response("in_progress")))

    def event(self, content: Json) -> str:
        numbered = content | {"sequence_number": next(self._numbers)}
        return f"event: {content['type']}\n" + super().event(numbered)

    def closing(self) -> Iterator[str]:
        yield self.event(_event(self._status(), response=self._response(self._status())))

    def failing(self, refusal: Refusal) -> Iterator[str]:
        # The specification has the fields at the top, and OpenAI's client raises only if they are nested.
        yield self.event(refusal.body["error"] | refusal.body | {"type": "error"})
        error = {
            "code": "server_error" if refusal.status >= 500 else "invalid_prompt",
            "message": str(refusal),
        }
        yield self.event(_event("failed", response=self._response("failed") | {"error": error}))

    def _status(self) -> str:
        return "incomplete" if self.streams[0].completion.finish_reason == "length" else "completed"

    def _response(self, status: str) -> Json:
        read, cached, written = self.usage
        usage = {
            "input_tokens": read,
            "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": written,
            "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
            "total_tokens": read + written,
        }
        return self._head | {
            "status": status,
            "output": list(self._output),
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "usage": None if status == "in_progress" else usage,
        }

    def _events(self) -> Iterator[Json]:
        logprobs: list[Json] = []  # Of tokens whose text has not come yet, as for part of a character.
        for delta in self.deltas(self.streams[0]):
            logprobs += self.token_logprobs(delta.logprobs)
            if delta.reasoning:
                yield from self._write(delta.reasoning, [], is_answer=False)
            if delta.content:
                yield from self._write(delta.content, logprobs, is_answer=True)
            for call in delta.tool_calls:
                yield from self._end_passage("completed")
                yield from self._call(call)
            if delta.text:
                logprobs = []
        if self._passage is None and not self._output:
            yield from self._begin_passage(is_answer=True)
        yield from self._end_passage(self._status())

    def _begin_passage(self, *, is_answer: bool) -> Iterator[Json]:
        passage = self._passage = _Passage(is_answer, new_id("msg_" if is_answer else "rs_"))
        yield self._item_event("added", passage.item("in_progress"))
        yield self._part_event("content_part.added", part=passage.part())

    def _write(self, text: str, logprobs: list[Json], *, is_answer: bool) -> Iterator[Json]:
        if self._passage is None or self._passage.is_answer != is_answer:
            yield from self._end_passage("completed")
            yield from self._begin_passage(is_answer=is_answer)
        assert self._passage is not None
        self._passage.pieces.append(text)
        self._passage.logprobs += logprobs
        yield self._part_event(f"{self._passage.part_type}.delta", delta=text, logprobs=logprobs)

    def _end_passage(self, status: str) -> Iterator[Json]:
        if (passage := self._passage) is not None:
            part = passage.part()
            yield self._part_event(f"{passage.part_type}.done", text=part["text"], logprobs=passage.logprobs)
            yield self._part_event("content_part.done", part=part)
            yield from self._done(passage.item(status, part))
            self._passage = None

    def _call(self, call: ToolCall) -> Iterator[Json]:
        item = {"id": new_id("fc_"), "type": "function_call", "call_id": call.id, "name": call.name}
        arguments, where = arguments_of(call), {"item_id": item["id"], "output_index": len(self._output)}
        yield self._item_event("added", item | {"arguments": "", "status": "in_progress"})
        yield _event("function_call_arguments.delta", **where, delta=arguments)
        yield _event("function_call_arguments.done", **where, name=call.name, arguments=arguments)
        yield from self._done(item | {"arguments": arguments, "status": "completed"})

    def _done(self, item: Json) -> Iterator[Json]:
        yield self._item_event("done", item)
        self._output.append(item)

    def _item_event(self, kind: str, item: Json) -> Json:
        return _event(f"output_item.{kind}", output_index=len(self._output), item=item)

    def _part_event(self, kind: str, **fields: object) -> Json:
        assert self._passage is not None
        return _event(
            kind, item_id=self._passage.id, output_index=len(self._output), content_index=0, **fields
        )


def _event(kind: str, **fields: object) -> Json:
    return {"type": f"response.{kind}", **fields}
