"""Following a grammar token by token, through llguidance.

All its work runs on threads of this module, with the GIL released. So a costly grammar delays only its own
request, and the masks of a batch are worked out side by side.
"""

from __future__ import annotations

import json
import threading
import time
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, wait
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from rushlight.core.dtypes import Array
from rushlight.core.errors import Error, InputError
from rushlight.llm.limits import GRAMMAR_SECONDS, OptionError

if TYPE_CHECKING:
    import tokenizers

T = TypeVar("T")

# Compiling recurses along chains of rules and of `$ref`, and an overflow would end the process.
_COMPILING_STACK = 255 << 20
_MASKING_STACK = 16 << 20
# How long a step is held back for a mask. Most take a tenth of a millisecond, and one in a hundred over two.
_PATIENCE_SECONDS = 0.005
_KEPT_GRAMMARS = 16
_TOO_SLOW = f"needs more than the limit of {GRAMMAR_SECONDS} seconds; simplify it"


class Vocabulary:
    """A model's tokens as llguidance sees them, and the grammars that were last compiled for them."""

    def __init__(self, backend: tokenizers.Tokenizer, size: int, stop_ids: Collection[int]) -> None:
        self.size = size
        self.stop_ids = frozenset(token for token in stop_ids if token < size)
        self._backend = backend
        known = max(size, backend.get_vocab_size())
        try:
            self._tokenizer = LLTokenizer(backend.to_str(), known, sorted(self.stop_ids) or None)
        except ValueError as error:
            raise InputError(f"this model's tokens cannot be read as bytes: {error}") from error
        self._compiled = lru_cache(_KEPT_GRAMMARS)(self._compile)

    def token_bytes(self, token: int) -> bytes:
        return b"" if self._backend.id_to_token(token) is None else self._tokenizer.decode_bytes([token])

    def special_id(self, text: str) -> int | None:
        """The id of a token that no text in a grammar matches, so that it must be named."""
        token: int | None = self._backend.token_to_id(text)
        return token if token is not None and self._tokenizer.is_special_token(token) else None

    def matcher(self, option: str, grammars: Sequence[Mapping[str, Any]]) -> Matcher:
        """The first grammar may refer to the others by name. `option` is blamed for any fault."""
        if not self.stop_ids:
            raise OptionError(option, "needs a token that ends a text, and this model names none")
        source = json.dumps({"grammars": grammars})
        future: Future[Matcher] = Future()
        work = partial(_run, future, lambda: Matcher(option, self._compiled(source), self.size))
        _start_thread(work, _COMPILING_STACK)
        try:
            return future.result(GRAMMAR_SECONDS)
        except TimeoutError:
            raise OptionError(option, _TOO_SLOW) from None

    def _compile(self, source: str) -> LLMatcher:
        return LLMatcher(self._tokenizer, source, log_level=0, limits=LLParserLimits(verbose_errors=False))


class Matcher:
    """One sequence's place in a grammar."""

    def __init__(self, option: str, start: LLMatcher, vocabulary: int) -> None:
        self._option = option
        self._vocabulary = vocabulary
        self._state = start.deep_copy()
        self._consumed = 0
        self.is_quick = False
        """Whether the latest mask came in time, so that a step may begin before the next is known."""
        self._lock = threading.Lock()
        self._mask: Future[Array] = Future()
        self._mask.set_result(self._mask_after([], 0))
        self._asked = 0, 0.0
        """After how many tokens that mask comes, and when it was asked for."""

    @property
    def forbidden(self) -> Array:
        """A bit for each token that cannot come next."""
        return self._mask.result()

    def has_mask(self, count: int) -> bool:
        """Whether `forbidden` is there for the token that follows this many."""
        return self._asked[0] == count and self._mask.done() and not self._mask.exception()

    def follow(self, tokens: list[int], start: int) -> Error | None:
        """Start on the mask that follows `tokens[start:]`, unless that has been done. Gives any failure."""
        if (count := len(tokens) - start) != self._asked[0]:
            self._mask = _in_background(lambda: self._mask_after(tokens[start:], count))
            self._asked = count, time.monotonic()
        if not self._mask.done():
            is_late = time.monotonic() > self._asked[1] + GRAMMAR_SECONDS
            return OptionError(self._option, _TOO_SLOW) if is_late else None
        fault = self._mask.exception()
        return fault if isinstance(fault, Error | None) else self._refusal(str(fault))

    def wait(self, *, is_idle: bool) -> None:
        """For a moment at most. Unless nothing else can run, a mask that is late is not waited for again."""
        if not self._mask.done():
            waited = 0 if is_idle else time.monotonic() - self._asked[1]
            wait([self._mask], max(0, _PATIENCE_SECONDS - waited))

    def _mask_after(self, tokens: list[int], count: int) -> Array:
        with self._lock:  # After an interruption, the same mask may be asked for twice.
            started = time.monotonic()
            self._state.consume_tokens(tokens[self._consumed : count])
            self._consumed = max(self._consumed, count)
            allowed = np.frombuffer(self._state.compute_bitmask(), np.int32)
            self.is_quick = time.monotonic() - started < _PATIENCE_SECONDS
            if self._state.is_error():
                raise self._refusal(self._state.get_error())
        return ~allowed[: -(-self._vocabulary // 32)]

    def _refusal(self, reason: str) -> OptionError:
        # The other lines quote the grammar, with a caret under the fault.
        lines = [line for line in reason.splitlines() if not line.startswith((" ", "<non-verbose"))]
        summary = " ".join(line[:200] for line in lines[:3]).partition(". Enable ")[0].strip()
        return OptionError(self._option, f"cannot be enforced: {summary}; change or remove that part")


_Job = tuple[Future[Any], Callable[[], Any]]
_idle_threads: deque[SimpleQueue[_Job]] = deque()
_starting = threading.Lock()


def _start_thread(work: Callable[[], None], stack: int) -> None:
    """Unlike an executor's, it has the stack that it needs, and does not delay an exit if it is stuck."""
    with _starting:
        usual = threading.stack_size(stack)
        try:
            threading.Thread(target=work, name="rushlight-grammar", daemon=True).start()
        finally:
            threading.stack_size(usual)


def _in_background(work: Callable[[], T]) -> Future[T]:
    try:
        inbox = _idle_threads.pop()
    except IndexError:
        inbox = SimpleQueue()
        _start_thread(partial(_serve, inbox), _MASKING_STACK)
    future: Future[T] = Future()
    inbox.put((future, work))
    return future


def _serve(inbox: SimpleQueue[_Job]) -> None:
    while True:
        _run(*inbox.get())
        _idle_threads.append(inbox)


def _run(future: Future[T], work: Callable[[], T]) -> None:
    try:
        future.set_result(work())
    except BaseException as error:  # The library's panics are not even an `Exception`.
        future.set_exception(error)
