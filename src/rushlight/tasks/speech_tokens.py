"""Whisper's special tokens, and its rules for which token may come next, which run on the device."""

from __future__ import annotations

from enum import IntEnum

import numpy as np
from tokenizers import Tokenizer

from rushlight import ir
from rushlight.checkpoints.settings import Settings
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import FormatError
from rushlight.ir import Value

TASKS = ("transcribe", "translate")

# It is finite, since fast math promises nothing of infinity.
_BANNED = -1e30
_ENGLISH_VOCABULARY = 51864


class Rule(IntEnum):
    """What a step chooses among."""

    LANGUAGE = 0
    FIRST_UNTIMED = 1
    UNTIMED = 2
    FIRST_TIMED = 3
    TIMED = 4


class SpeechTokens:
    """Text tokens come first, then `end` and the other special ones, and last a timestamp for each 20 ms."""

    def __init__(self, tokenizer: Tokenizer, generation: Settings, vocab_size: int) -> None:
        def find(name: str) -> int:
            token = tokenizer.token_to_id(f"<|{name}|>")
            if token is None or token >= vocab_size - 1:
                raise FormatError(f"its tokenizer lacks <|{name}|>, or does not belong to this model")
            return int(token)

        self.end, self.start, self.previous, self.untimed = map(
            find, ("endoftext", "startoftranscript", "startofprev", "notimestamps")
        )
        self.no_speech, self.first_timestamp = self.untimed - 1, self.untimed + 1
        self.languages: dict[str, int] = {}
        """By code. Like `tasks`, it is empty for a model that knows only English."""
        self.tasks: dict[str, int] = {}
        if generation.flag("is_multilingual", vocab_size != _ENGLISH_VOCABULARY):
            self.tasks = {task: find(task) for task in TASKS}
            between = range(self.start + 1, min(self.tasks.values()))
            self.languages = {str(tokenizer.id_to_token(token)).strip("<|>"): token for token in between}
        self._allowed = self._allowed_by_rule(generation, vocab_size)

    def choose(self, logits: Value, history: Value, rule: Value) -> list[Value]:
        """The next history, the new token's log-probability, and the probability of `no_speech`.

        A history is three ids: the latest token, the one before it, and the highest before the latest.
        """
        logits, first = ir.reshape(logits, [-1]), self.first_timestamp
        token, before, highest = (ir.narrow(history, 0, i, 1) for i in range(3))
        is_timed = ir.apply("eq", rule, int(Rule.TIMED))

        # A segment is a timestamp, text and a later timestamp. The next may start where it ended.
        closes = (token >= first) & (before < first) & (highest >= first)
        opens = (token >= first) ^ closes
        highest = ir.apply("maximum", highest, token)
        ids = ir.iota(logits.shape[0])
        too_early = ids < ir.where(closes, highest, highest + 1)
        is_banned = is_timed & ir.where(ids >= first, opens | too_early, closes & (ids < self.end))
        is_allowed = ir.reshape(ir.take(ir.constant(self._allowed), rule, checked=False), [-1])
        scores = ir.where(is_banned, _BANNED, ir.where(is_allowed, logits, _BANNED))

        parts = ir.narrow(scores, 0, 0, first), ir.narrow(scores, 0, first, scores.shape[0] - first)
        best_text, best_time = (ir.cast(ir.reduce("argmax", x, [0], keep=True), DType.I32) for x in parts)
        best_time = best_time + first
        text_score, time_score = (ir.take(scores, best, checked=False) for best in (best_text, best_time))
        top = ir.apply("maximum", text_score, time_score)
        text_mass, time_mass = (ir.reduce("sum", ir.apply("exp", x - top), [0], keep=True) for x in parts)
        # It is time for a timestamp when all of them together are likelier than any other token.
        is_due = is_timed & (time_mass > ir.apply("exp", text_score - top))
        chosen = ir.where(is_due | (time_score > text_score), best_time, best_text)
        mass = time_mass + ir.where(is_due, 0.0, text_mass)
        logprob = ir.where(is_due, time_score - top, 0.0) - ir.apply("log", mass)
        no_speech = ir.narrow(ir.softmax(logits, 0), 0, self.no_speech, 1)
        return [ir.concat([chosen, token, highest], 0), logprob, no_speech]

    def _allowed_by_rule(self, generation: Settings, vocab_size: int) -> Array:
        def listed(name: str) -> list[int]:
            ids = generation.get(name, [])
            if not isinstance(ids, list) or not all(type(i) is int and 0 <= i < vocab_size for i in ids):
                raise FormatError(f"{name} in {generation.file} must list ids below {vocab_size}")
            return ids

        allowed, ids = np.ones((len(Rule), vocab_size), bool), np.arange(vocab_size)
        allowed[:, listed("suppress_tokens")] = False
        allowed[Rule.LANGUAGE] = np.isin(ids, list(self.languages.values()))
        allowed[Rule.FIRST_UNTIMED, listed("begin_suppress_tokens")] = False
        latest = generation.count("max_initial_timestamp_index", vocab_size, least=0)
        allowed[Rule.FIRST_TIMED] &= (ids >= self.first_timestamp) & (ids <= self.first_timestamp + latest)
        allowed[Rule.TIMED, self.untimed] = False
        return allowed
