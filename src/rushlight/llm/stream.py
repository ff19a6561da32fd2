"""One generation, read piece by piece."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING, Literal, Self

from rushlight.llm.scheduler import Sequence
from rushlight.llm.text import Detokenizer, StopStrings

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
    cached_tokens: int = field(default=0, compare=False)
    """How many of the prompt's tokens were found in the cache, and not computed again."""


class Stream:
    """An iterator of text. It starts when first read and pauses when it is not, so it can be dropped."""

    def __init__(self, engine: Engine, prompt: list[int], request: Request, detokenizer: Detokenizer) -> None:
        room = engine.layout.context - len(prompt) + 1  # The last token needs no place in the cache.
        self._most = room if request.max_tokens is None else min(room, int(request.max_tokens))
        self._sequence = Sequence(list(prompt), len(prompt) + self._most, request.sampling, request.stop_ids)
        self._engine = engine
        self._detokenizer = detokenizer
        self._stops = StopStrings(request.stop_strings)
        self._tokens: list[int] = []
        self._pieces: list[str] = []
        self._finish_reason: FinishReason | None = None if self._most else "length"
        self._sequence.is_closed = not self._most
        self._is_started = False

    @property
    def completion(self) -> Completion:
        """What has been read so far."""
        lengths = self._sequence.prompt_length, self._sequence.cached_tokens or 0
        return Completion("".join(self._pieces), list(self._tokens), self._finish_reason, *lengths)

    def close(self) -> None:
        """Stop generating. Any thread may call it, and it does not wait."""
        self._sequence.is_closed = True

    def __del__(self) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        try:
            self._start()
            while not self._sequence.is_closed:
                self._engine.wait([self._sequence])
                if piece := self._read():
                    return piece
        except BaseException:
            self.close()
            raise
        raise StopIteration

    def _start(self) -> None:
        if not self._is_started:
            self._is_started = True
            self._engine.add(self._sequence)

    def _read(self) -> str:
        """The text that the next token adds, if that token is there."""
        if self._sequence.is_closed or (token := self._sequence.next_token()) is None:
            return ""
        ended, text = token in self._sequence.stop_ids, ""
        if not ended:
            self._tokens.append(token)
            text = self._detokenizer.push(token)
        final = ended or len(self._tokens) == self._most
        piece = self._stops.push(text + self._detokenizer.rest() if final else text, final=final)
        self._pieces.append(piece)
        if final or self._stops.found:
            self._finish_reason = "stop" if ended or self._stops.found else "length"
            self.close()
        return piece


def finish_together(engine: Engine, streams: Iterable[Stream]) -> None:
    """Read streams to their ends on one thread. Only a few more are started than can run."""
    unstarted, active = iter(streams), list[Stream]()
    try:
        while active := [*active, *islice(unstarted, 3 * engine.layout.lanes - len(active))]:
            for stream in active:
                stream._start()
            engine.wait([stream._sequence for stream in active])
            for stream in active:
                stream._read()
            active = [stream for stream in active if not stream._sequence.is_closed]
    finally:
        for stream in active:
            stream.close()
