"""One generation, read piece by piece."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal, Self

from rushlight.llm.text import Detokenizer, StopStrings
from rushlight.llm.turns import Turns

if TYPE_CHECKING:
    from rushlight.llm.defaults import Request
    from rushlight.llm.engine import Engine

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Completion:
    """What a model generated."""

    text: str
    """It ends before any stop string."""
    tokens: list[int]
    """The generated ids, without the stop token."""
    finish_reason: FinishReason | None
    """"stop" at a stop token or string, "length" at `max_tokens` or a full context, and None before then."""
    prompt_tokens: int
    """The prompt's length."""


class Stream:
    """An iterator of text. It works only while it is read, so it can be dropped at any point."""

    def __init__(
        self, engine: Engine, turns: Turns, prompt: Sequence[int], request: Request, detokenizer: Detokenizer
    ) -> None:
        self._engine = engine
        self._turns = turns
        self._prompt = prompt
        self._request = request
        self._detokenizer = detokenizer
        self._stops = StopStrings(request.stop_strings)
        room = engine.room_after(prompt)
        self._most = room if request.max_tokens is None else min(room, int(request.max_tokens))
        self._ticket = object()
        self._source: Iterator[int] | None = None
        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._finish_reason: FinishReason | None = None if self._most else "length"
        self._closed = not self._most

    @property
    def completion(self) -> Completion:
        """What has been generated so far."""
        return Completion("".join(self._pieces), list(self._tokens), self._finish_reason, len(self._prompt))

    def close(self) -> None:
        """Stop generating. Any thread may call it, and it does not wait."""
        self._closed = True
        self._turns.leave(self._ticket)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            while not self._closed:
                if (token := self._step()) is not None and (piece := self._accept(token)):
                    self._pieces.append(piece)
                    return piece
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def _step(self) -> int | None:
        """The next token, or None after one chunk of a long prompt."""
        with self._turns.take(self._ticket) as undisturbed:
            if not undisturbed or self._source is None:
                self._source, known, done = None, [*self._prompt, *self._tokens], len(self._tokens)
                if self._closed or self._engine.prefill_chunk(known):
                    return None
                self._source = self._engine.generate(known, self._most - done, self._request.sampling)
            return next(self._source)

    def _accept(self, token: int) -> str:
        ended, text = token in self._request.stop_ids, ""
        if not ended:
            self._tokens.append(token)
            text = self._detokenizer.push(token)
        final = ended or len(self._tokens) == self._most
        piece = self._stops.push(text + self._detokenizer.rest() if final else text, final=final)
        if final or self._stops.found:
            self._finish_reason = "stop" if ended or self._stops.found else "length"
            self.close()
        return piece
