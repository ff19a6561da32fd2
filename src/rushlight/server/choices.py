"""What `/v1/chat/completions` and `/v1/completions` share: a reply is `n` choices, whole or in chunks."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from rushlight.llm.model import LLM
from rushlight.llm.reply import Delta
from rushlight.llm.stream import Completion, Stream
from rushlight.server.catalog import Served
from rushlight.server.generation import Generation, GenerationJob, NamedSchema, PlainFormat
from rushlight.server.jobs import Json, new_id
from rushlight.server.records import Lenient

_MOST_CHOICES = 16


class _SchemaFormat(Lenient):
    type: Literal["json_schema"]
    json_schema: NamedSchema

    def enforced(self) -> Json:
        return self.json_schema.definition


class Choices(Generation):
    n: Annotated[int, Field(ge=1, le=_MOST_CHOICES)] | None = None
    max_tokens: int | None = None
    response_format: Annotated[PlainFormat | _SchemaFormat, Field(discriminator="type")] | None = None

    def options(self) -> Json:
        schema = self.response_format.enforced() if self.response_format else None
        return super().options() | {"max_tokens": self.max_tokens, "json_schema": schema}


class ChoicesJob(GenerationJob):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, asked: Choices, served: Served[LLM], given: Any) -> None:
        super().__init__(asked, served, given, asked.options(), asked.n or 1)
        self._head = {"id": new_id(self.id_prefix), "created": self.created, "model": self.model}
        self._streams_usage = bool(asked.stream_options and asked.stream_options.include_usage)

    def whole(self, completion: Completion) -> Json:
        """The fields of a choice that are particular to the endpoint."""
        raise NotImplementedError

    def pieces(self, deltas: Iterable[Delta]) -> Iterator[Json]:
        """The same, for each chunk of one choice."""
        raise NotImplementedError

    def last_piece(self) -> Json:
        """The same, for the chunk that has the finish reason."""
        raise NotImplementedError

    def parts(self) -> Sequence[Iterable[Json]]:
        return [self._read(index, stream) for index, stream in enumerate(self.streams)]

    def body(self) -> bytes:
        completions = enumerate(stream.completion for stream in self.streams)
        choices = [_choice(index, self.whole(each), each.finish_reason) for index, each in completions]
        reply = {**self._head, "object": self.whole_object, "choices": choices, "usage": self._counts()}
        return json.dumps(reply).encode()

    def chunk(self, index: int, fields: Json, finish_reason: str | None = None) -> Json:
        chunk = {
            **self._head,
            "object": self.chunk_object,
            "choices": [_choice(index, fields, finish_reason)],
        }
        return chunk | ({"usage": None} if self._streams_usage else {})

    def closing(self) -> Iterator[str]:
        if self._streams_usage:
            yield self.event(self.chunk(0, {}) | {"choices": [], "usage": self._counts()})
        yield from super().closing()

    def _read(self, index: int, stream: Stream) -> Iterator[Json]:
        if self.is_streamed:
            yield from (self.chunk(index, fields) for fields in self.pieces(self.deltas(stream)))
            yield self.chunk(index, self.last_piece(), stream.completion.finish_reason)
        else:
            for _ in self.deltas(stream):
                pass

    def _counts(self) -> Json:
        read, cached, written = self.usage
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
        }


def _choice(index: int, fields: Json, finish_reason: str | None) -> Json:
    return {"index": index, "logprobs": None, **fields, "finish_reason": finish_reason}
