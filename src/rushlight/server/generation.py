"""What the three endpoints that generate text have in common."""

from __future__ import annotations

import json
import time
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from rushlight.llm.defaults import Options
from rushlight.llm.model import LLM
from rushlight.llm.reply import Delta, Logprob, ToolCall
from rushlight.llm.stream import Stream
from rushlight.server.catalog import Served
from rushlight.server.jobs import Job, Json, Usage
from rushlight.server.records import Lenient, List, Request

MOST_MESSAGES = 4096
_MOST_STOP_STRINGS = 16


def _flat(variables: Json) -> Json:
    if not all(isinstance(value, int | str) for value in variables.values()):
        raise ValueError("each value must be a string, an integer or a boolean")
    return variables


TemplateVariables = Annotated[Json, AfterValidator(_flat)]


class PlainFormat(Lenient):
    type: Literal["text", "json_object"]

    def enforced(self) -> Json | None:
        """The JSON Schema that the reply must follow."""
        return {"type": "object"} if self.type == "json_object" else None


class NamedSchema(Lenient):
    """It is enforced whatever its `strict` says."""

    definition: Json = Field(alias="schema")


class _StreamOptions(Lenient):
    include_usage: bool | None = None


class Generation(Request):
    """The fields that are named as `LLM`'s options are. The model checks their ranges."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Json | None = None
    seed: int | None = None
    stop: Annotated[List[str], Field(max_length=_MOST_STOP_STRINGS)] | str | None = None
    regex: str | None = None
    grammar: str | None = None
    stream: bool | None = None
    stream_options: _StreamOptions | None = None

    def options(self) -> Json:
        """The keyword arguments of `LLM.stream`."""
        return {
            name: getattr(self, name) for name in Generation.model_fields if name in Options.__annotations__
        }


class GenerationJob(Job):
    """One stream for each choice."""

    def __init__(
        self, asked: Generation, served: Served[LLM], given: Any, options: Json, count: int = 1
    ) -> None:
        super().__init__(served.name)
        self.is_streamed = bool(asked.stream)
        self.created = int(time.time())
        self._llm = served.model
        self.streams = [self._llm.stream(given, **options)]
        for number in range(1, count):
            seed = None if asked.seed is None else (asked.seed + number) % 2**64
            options = options | {"seed": seed}
            self.streams.append(self._llm.stream(given, **options))

    @property
    def usage(self) -> Usage:
        """The prompt counts once, and as cached only as far as no choice had to compute it."""
        completions = [stream.completion for stream in self.streams]
        cached = min(completion.cached_tokens for completion in completions)
        return Usage(completions[0].prompt_tokens, cached, sum(len(each.tokens) for each in completions))

    @property
    def reasoning_tokens(self) -> int:
        return sum(stream.completion.reasoning_tokens for stream in self.streams)

    def close(self) -> None:
        super().close()
        for stream in self.streams:
            stream.close()

    def deltas(self, stream: Stream) -> Iterator[Delta]:
        for delta in stream.deltas():
            self.first_token_at = self.first_token_at or time.monotonic()
            yield delta

    def token_logprobs(self, logprobs: Iterable[Logprob]) -> list[Json]:
        def described(token: int, logprob: float) -> Json:
            raw = self._llm.token_bytes(token)
            return {"token": raw.decode(errors="replace"), "bytes": list(raw), "logprob": logprob}

        return [
            described(each.token, each.logprob) | {"top_logprobs": [described(*x) for x in each.top.items()]}
            for each in logprobs
        ]


def arguments_of(call: ToolCall) -> str:
    return json.dumps(call.arguments, ensure_ascii=False)


def joined(content: str | list[Any]) -> str:
    """A message's text, which may come in parts."""
    return content if isinstance(content, str) else "\n".join(part.text for part in content)
