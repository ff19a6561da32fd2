"""One generation, read piece by piece."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TYPE_CHECKING, Self

from rushlight.llm.reply import Completion, Delta, FinishReason, Logprob, ToolCall
from rushlight.llm.scheduler import Sequence
from rushlight.llm.text import Detokenizer, StopStrings

if TYPE_CHECKING:
    from rushlight.core.dtypes import Array
    from rushlight.llm.chat.parser import TokenParser
    from rushlight.llm.defaults import Request
    from rushlight.llm.engine import Engine
    from rushlight.llm.grammar import Matcher


class Stream:
    """An iterator of text. It starts when first read and pauses when it is not, so it can be dropped."""

    def __init__(
        self,
        engine: Engine,
        prompt: list[int],
        request: Request,
        detokenizer: Detokenizer,
        matcher: Matcher | None = None,
        new_parser: Callable[[], TokenParser] | None = None,
    ) -> None:
        """Without a parser, all of the text is the answer."""
        room = engine.layout.context - len(prompt) + 1  # The last token needs no place in the cache.
        self._most = room if request.max_tokens is None else min(room, int(request.max_tokens))
        self._sequence = Sequence(
            list(prompt),
            len(prompt) + self._most,
            request.sampling,
            request.stop_ids,
            wants_logprobs=request.logprobs is not None,
            matcher=matcher,
        )
        self._engine = engine
        self._detokenizer = detokenizer
        self._new_parser = new_parser
        self._alternatives = int(request.logprobs or 0)
        self._stops = StopStrings(request.stop_strings)
        self._tokens: list[int] = []
        self._texts: list[str] = []
        """What each token added, before stop strings were looked for."""
        self._pieces: list[str] = []
        self._call_ids: list[str] = []
        self._finish_reason: FinishReason | None = None if self._most else "length"
        self._sequence.is_closed = not self._most
        self._is_started = False

    @property
    def completion(self) -> Completion:
        """What has been read so far."""
        text, parser = "".join(self._pieces), self._new_parser and self._new_parser()
        whole, reason = self._delta(parser, text, len(text), 0, 0), self._finish_reason
        return Completion(
            text,
            list(self._tokens),
            "tool_calls" if reason == "stop" and whole.tool_calls else reason,
            self._sequence.prompt_length,
            self._sequence.cached_tokens or 0,
            whole.reasoning,
            whole.content,
            list(whole.tool_calls),
            list(whole.logprobs) if self._sequence.wants_logprobs else None,
            min(parser.reasoning_tokens, len(self._tokens)) if parser else 0,
        )

    def deltas(self) -> Iterator[Delta]:
        """Another way to read it: with the thinking, the answer, tool calls and log-probabilities apart."""
        parser = self._new_parser and self._new_parser()
        length, calls, tokens = sum(map(len, self._pieces)), 0, 0
        while not self._sequence.is_closed:
            length += len(text := self._wait_and_read())
            delta = self._delta(parser, text, length, calls, tokens)
            calls, tokens = calls + len(delta.tool_calls), len(self._tokens)
            if delta != Delta():
                yield delta

    def close(self) -> None:
        """Stop generating. Any thread may call it, and it does not wait."""
        self._sequence.is_closed = True

    def __del__(self) -> None:
        self.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while not self._sequence.is_closed:
            if piece := self._wait_and_read():
                return piece
        raise StopIteration

    def _wait_and_read(self) -> str:
        try:
            self._start()
            self._engine.wait([self._sequence])
            return self._read()
        except BaseException:
            self.close()
            raise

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
        self._texts.append(text + self._detokenizer.rest() if final else text)
        piece = self._stops.push(self._texts[-1], final=final)
        self._pieces.append(piece)
        if final or self._stops.found:
            self._finish_reason = "stop" if ended or self._stops.found else "length"
            self.close()
        return piece

    def _delta(self, parser: TokenParser | None, text: str, length: int, calls: int, tokens: int) -> Delta:
        """All since that many calls and tokens. `text` is new, and brings the whole to `length`."""
        logprobs = tuple(map(self._logprob, self._sequence.logprobs[tokens : len(self._tokens)]))
        if parser is None:
            return Delta(text, content=text, logprobs=logprobs)
        parser.feed(self._sequence.tokens, self._sequence.prompt_length, self._texts, length)
        is_cut = self._finish_reason == "length" or self._stops.found
        parts = parser.parser.take(is_final=self._finish_reason is not None, is_cut=is_cut)
        while len(self._call_ids) < calls + len(parts.calls):
            self._call_ids.append(os.urandom(5).hex()[:9])
        made = tuple(ToolCall(self._call_ids[calls + i], *call) for i, call in enumerate(parts.calls))
        return Delta(text, parts.reasoning, parts.content, made, logprobs)

    def _logprob(self, row: Array) -> Logprob:
        (token, logprob), *top = row[: 1 + self._alternatives].tolist()
        vocabulary = self._engine.runner.vocabulary
        return Logprob(int(token), logprob, {int(other): value for other, value in top if other < vocabulary})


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
