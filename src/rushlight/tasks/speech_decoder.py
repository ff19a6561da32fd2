"""Greedy decoding of one window of sound. Each token is chosen and fed back on the device."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rushlight.core.dtypes import Array
from rushlight.core.errors import Error
from rushlight.runtime.calls import Fed
from rushlight.runtime.executor import Executable
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.results import Pending
from rushlight.tasks.speech_model import SpeechModel
from rushlight.tasks.speech_tokens import Rule

_HISTORY, _LOGPROB, _NO_SPEECH = range(3)
# A GPU works on these while the host reads an earlier one. On a CPU they would only be waste at the end.
_STEPS_IN_FLIGHT = 3


class Heard(NamedTuple):
    tokens: list[int]
    """Without the one that ends them."""
    avg_logprob: float
    no_speech_prob: float


class SpeechDecoder:
    """The state on the device belongs to one window, so it serves one thread at a time."""

    def __init__(self, model: SpeechModel, gpu: Gpu) -> None:
        self.executable = Executable(gpu, *model.compile(gpu.profile))
        self._model = model
        self._ahead = 1 if gpu.profile.software else _STEPS_IN_FLIGHT

    def listen(self, samples: Array) -> None:
        """Up to a window of them, which silence fills up."""
        if not self.executable.state_is_whole:
            self.executable.reset()
        self.executable.submit("listen", [np.pad(samples, (0, self._model.window - len(samples)))]).result()
        self.executable.submit("encode", []).result()

    def language(self) -> str:
        tokens = self._model.tokens
        found = self._step(tokens.start, Rule.LANGUAGE, 0, [_HISTORY, _LOGPROB]).result()
        return {token: code for code, token in tokens.languages.items()}[_choice(found)[0]]

    def decode(self, prompt: Sequence[int], *, timed: bool) -> Heard:
        model, start = self._model, prompt.index(self._model.tokens.start)
        first, later = (Rule.FIRST_TIMED, Rule.TIMED) if timed else (Rule.FIRST_UNTIMED, Rule.UNTIMED)
        running: deque[Pending] = deque()
        tokens: list[int] = []
        submitted, total, no_speech = 0, 0.0, 0.0
        for position in range(model.context - 1):
            while submitted < min(position + self._ahead, model.context - 1):
                outputs = [_NO_SPEECH] if submitted == start else []
                outputs += [_HISTORY, _LOGPROB] if submitted >= len(prompt) - 1 else []
                token, rule = (prompt[submitted], first) if submitted < len(prompt) else (None, later)
                running.append(self._step(token, rule, submitted, outputs))
                submitted += 1
            results = running.popleft().result()
            if position == start:
                no_speech = results[_NO_SPEECH].item()
            if position >= len(prompt) - 1:
                chosen, logprob = _choice(results)
                total += logprob
                if chosen == model.tokens.end:
                    break
                tokens.append(chosen)
        for call in running:
            call.result()
        return Heard(tokens, total / (len(tokens) + 1), no_speech)

    def _step(self, token: int | None, rule: Rule, position: int, outputs: list[int]) -> Pending:
        """Without a `token`, it takes the one that the last step chose."""
        history = Fed((3,)) if token is None else np.array([token, 0, 0], np.int32)
        inputs = [history, np.array([rule], np.int32), np.array([position], np.int32)]
        return self.executable.submit("decode", inputs, outputs, {_HISTORY: 0} if _HISTORY in outputs else {})


def _choice(results: Sequence[Any]) -> tuple[int, float]:
    if not math.isfinite(logprob := results[_LOGPROB].item()):
        raise Error('the model gave a NaN or an infinite value; try weights="f32" and precision="f32"')
    return int(results[_HISTORY][0]), logprob
