"""Reads a JSONL file of chats and plain texts as tokens, each with the label that it should predict."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from rushlight.checkpoints.tokenizer import Tokenizer
from rushlight.core.dtypes import Array
from rushlight.core.errors import Error, InputError, PromptTooLongError

IGNORED = -1
_FORMS = 'a record is like {"messages": [{"role": "user", "content": "Hi"}, ...]} or {"text": "..."}'


class Example(NamedTuple):
    tokens: Array
    labels: Array
    """The next token, or `IGNORED`, as the last always is."""

    @property
    def labelled(self) -> int:
        return int((self.labels != IGNORED).sum())


Record = list[Example]
"""Mostly one. A chat takes more if its template rewrites earlier turns, as by dropping their reasoning."""


@dataclass(frozen=True)
class Reader:
    tokenizer: Tokenizer
    stop_ids: Collection[int]
    vocab_size: int
    max_tokens: int

    def read(self, path: Path) -> list[Record]:
        records = []
        for number, line in enumerate(path.read_bytes().splitlines(), 1):
            try:
                records += [self._record(_parsed(line))] if line.strip() else []
            except PromptTooLongError as error:
                raise InputError(
                    f"{path}, line {number}: it has more than {self.max_tokens} tokens; "
                    "shorten or split it, or raise --max-tokens if the model's context allows"
                ) from error
            except Error as error:
                raise type(error)(f"{path}, line {number}: {error}") from error
        if not records:
            raise InputError(f"{path} holds no records; {_FORMS}")
        return records

    def _record(self, fields: Any) -> Record:
        if not isinstance(fields, dict) or (fields.get("messages") is None) == (fields.get("text") is None):
            raise InputError(f"it must have either messages or a text; {_FORMS}")
        examples = self._chat(fields) if fields.get("text") is None else [self._text(fields["text"])]
        for example in examples:
            if len(example.tokens) > self.max_tokens:
                raise PromptTooLongError
            if example.tokens.max() >= self.vocab_size:
                raise InputError(f"it holds the token {example.tokens.max()}, which the model lacks")
        return examples

    def _text(self, text: object) -> Example:
        tokens, end_id = list[int](), self.tokenizer.end_id
        if isinstance(text, str) and text:
            tokens = self.tokenizer.encode(text, context=self.max_tokens)
        if tokens and end_id is not None and tokens[-1] != end_id:
            tokens.append(end_id)
        if len(tokens) < 2:
            raise InputError("its text must be a string that is not empty")
        return _labelled_from(1, tokens)

    def _chat(self, fields: dict[str, Any]) -> Record:
        messages = fields["messages"]

        def encode(turns: Any) -> list[int]:
            options = fields.get("chat_template_kwargs"), fields.get("tools")
            return self.tokenizer.encode_chat(turns, *options, context=self.max_tokens)

        encode(messages)  # It checks them.
        examples: Record = []
        for number, message in enumerate(messages):
            if number and message["role"] == "assistant" and message.get("weight") != 0:
                example = self._reply(encode(messages[:number]), encode(messages[: number + 1]))
                if examples and _starts_with(example.tokens, examples[-1].tokens):
                    earlier = examples.pop().labels[:-1]
                    example.labels[: len(earlier)] = earlier
                examples.append(example)
        if not examples:
            raise InputError("it has no reply from the assistant to learn from")
        return examples

    def _reply(self, prompt: list[int], whole: list[int]) -> Example:
        """What generation would have to produce after the prompt, up to the token that stops it."""
        start = len(os.path.commonprefix([prompt, whole]))  # noqa: RUF071
        stops = [at for at in range(start, len(whole)) if whole[at] in self.stop_ids]
        # The prompt's last token may merge with the reply's first.
        if start < max(1, len(prompt) - 1) or not stops:
            fault = (
                "does not start a reply as it prompts for one" if stops else "ends a reply with no stop token"
            )
            raise InputError(f"the model's chat template {fault}; give the chat as a text record")
        return _labelled_from(start, whole[: stops[0] + 1])


def _parsed(line: bytes) -> Any:
    try:
        return json.loads(line.decode("utf-8-sig"))
    except UnicodeDecodeError as error:
        raise InputError("it is not UTF-8; save the file in that encoding") from error
    except (ValueError, RecursionError) as error:
        reason = f"{error.msg} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise InputError(f"it is not JSON ({reason}); each line must be one whole record") from error


def _labelled_from(start: int, tokens: Sequence[int]) -> Example:
    labels = [*[IGNORED] * (start - 1), *tokens[start:], IGNORED]
    return Example(np.array(tokens, np.int32), np.array(labels, np.int32))


def _starts_with(tokens: Array, start: Array) -> bool:
    return np.array_equal(tokens[: len(start)], start)
