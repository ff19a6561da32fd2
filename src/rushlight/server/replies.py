"""A generation in OpenAI's shapes, whole or in chunks."""

from __future__ import annotations

import time
import uuid
from collections.abc import Iterator
from typing import Any

from rushlight.llm.stream import Completion

Json = dict[str, Any]


class Reply:
    def __init__(self, model: str, *, is_chat: bool) -> None:
        self._is_chat = is_chat
        identity = f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "created": int(time.time()), "model": model}

    def whole(self, completion: Completion) -> Json:
        message = {"role": "assistant", "content": completion.text, "refusal": None}
        choice = _choice({"message": message} if self._is_chat else {"text": completion.text}, completion)
        kind = "chat.completion" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": [choice], "usage": _usage(completion)}

    def opening(self) -> Iterator[Json]:
        if self._is_chat:
            yield self._chunk(_choice({"delta": {"role": "assistant", "content": ""}}))

    def piece(self, text: str) -> Json:
        return self._chunk(_choice({"delta": {"content": text}} if self._is_chat else {"text": text}))

    def closing(self, completion: Completion, *, with_usage: bool) -> Iterator[Json]:
        yield self._chunk(_choice({"delta": {}} if self._is_chat else {"text": ""}, completion))
        if with_usage:
            yield {**self._chunk(), "usage": _usage(completion)}

    def _chunk(self, *choices: Json) -> Json:
        kind = "chat.completion.chunk" if self._is_chat else "text_completion"
        return {**self._head, "object": kind, "choices": list(choices)}


def _choice(content: Json, finished: Completion | None = None) -> Json:
    return {"index": 0, **content, "logprobs": None, "finish_reason": finished and finished.finish_reason}


def _usage(completion: Completion) -> Json:
    read, written = completion.prompt_tokens, len(completion.tokens)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}
