"""`/v1/completions`."""

from __future__ import annotations

import codecs
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Literal

from rushlight.llm.model import LLM
from rushlight.llm.reply import Delta, Logprob
from rushlight.llm.stream import Completion
from rushlight.server.catalog import Catalog
from rushlight.server.choices import Choices, ChoicesJob
from rushlight.server.jobs import Job, Json
from rushlight.server.records import List
from rushlight.server.refusals import Refusal

_OPENAI_COMPLETION_TOKENS = 16


class Continuation(Choices):
    prompt: str | List[int] | List[str] | List[List[int]]
    max_tokens: int | None = _OPENAI_COMPLETION_TOKENS
    logprobs: int | Literal[False] | None = None

    def options(self) -> Json:
        return super().options() | {"logprobs": None if self.logprobs is False else self.logprobs}

    def prepare(self, catalog: Catalog) -> Job:
        if isinstance(self.prompt, str) or not self.prompt or isinstance(self.prompt[0], int):
            return _ContinuationJob(self, catalog, self.prompt)
        if len(self.prompt) > 1:
            message = "several prompts in one request are not supported; send one request for each"
            raise Refusal.unsupported("prompt", message)
        return _ContinuationJob(self, catalog, self.prompt[0])


class _ContinuationJob(ChoicesJob):
    id_prefix, whole_object, chunk_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, asked: Continuation, catalog: Catalog, prompt: Any) -> None:
        super().__init__(asked, catalog.find(LLM, asked.model), prompt)
        self._has_logprobs = asked.options()["logprobs"] is not None
        self._first_offset = len(prompt) if isinstance(prompt, str) else 0

    def whole(self, completion: Completion) -> Json:
        return {"text": completion.text, "logprobs": self._describer()(completion.logprobs or ())}

    def pieces(self, deltas: Iterable[Delta]) -> Iterator[Json]:
        describe = self._describer()
        return ({"text": delta.text, "logprobs": describe(delta.logprobs)} for delta in deltas)

    def last_piece(self) -> Json:
        return {"text": ""}

    def _describer(self) -> Callable[[Sequence[Logprob]], Json | None]:
        """For one choice's tokens, in order. A token's offset counts characters from the prompt's start."""
        offset, decoder = self._first_offset, codecs.getincrementaldecoder("utf-8")("replace")

        def describe(logprobs: Sequence[Logprob]) -> Json | None:
            nonlocal offset
            offsets, alternatives = [], []
            for each in logprobs:
                offsets.append(offset)
                offset += len(decoder.decode(self._llm.token_bytes(each.token)))
                top = {**each.top, each.token: each.logprob}
                alternatives.append({self._spelling(token): value for token, value in top.items()})
            described = {
                "tokens": [self._spelling(each.token) for each in logprobs],
                "token_logprobs": [each.logprob for each in logprobs],
                "top_logprobs": alternatives,
                "text_offset": offsets,
            }
            return described if self._has_logprobs else None

        return describe

    def _spelling(self, token: int) -> str:
        """Part of a character is spelt in bytes, as OpenAI does, so that no two tokens share a key."""
        raw = self._llm.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
