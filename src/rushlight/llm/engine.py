"""Runs a decoder: chunked prefill, decode steps submitted ahead of the host, and reuse of the KV cache."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np

from rushlight.core.dtypes import Array
from rushlight.core.errors import Error, InputError
from rushlight.core.progress import progress
from rushlight.core.sampling import SETTINGS
from rushlight.llm.ports import METHOD, In, Out
from rushlight.llm.sampling import Sampling
from rushlight.plan.schema import Plan, ReadPieces, Weights
from rushlight.runtime.calls import Fed
from rushlight.runtime.executor import Executable, Pending, Run
from rushlight.runtime.gpu import Gpu

# Enough for the GPU never to wait while the host reads a token and records the next step.
_STEPS_IN_FLIGHT = 3

_NOT_NUMBERS = (
    "the model's logits are NaN or infinite; its weights may be damaged, or too large for f16: "
    'try weights="f32", kv_cache="f32" and precision="f32"'
)


class PromptTooLongError(InputError):
    """A prompt has more tokens than the context."""


class Engine:
    """One sequence at a time: a call to `logits` or `generate` ends the generation before it."""

    def __init__(self, executable: Executable, context: int) -> None:
        inputs = executable.plan.methods[METHOD].inputs
        self.executable = executable
        self.context = context
        self.chunk = min(context, inputs[In.TOKENS].largest[1])
        """The most tokens that one call takes."""
        self.vocabulary = inputs[In.SEEN].largest[0]
        self.cached: list[int] = []
        """The tokens whose keys and values are known to be in the cache. Steps run ahead are not counted."""
        self._in_flight: deque[Pending] = deque()
        self._latest: Pending | None = None
        # A software adapter would spend the host's own cores on steps that may never be wanted.
        self._depth = 1 if executable.gpu.adapter.is_software else _STEPS_IN_FLIGHT
        self._unchanged = [Fed(port.largest) for port in inputs[In.SETTINGS :]]

    @property
    def last_run(self) -> Run:
        return self._latest.run if self._latest else Run()

    def check_prompt(self, prompt: Sequence[int]) -> None:
        context, vocabulary = self.context, self.vocabulary
        if not prompt:
            raise InputError("the prompt is empty; give at least one token")
        if len(prompt) > context:
            raise PromptTooLongError(
                f"the prompt is too long: it has {len(prompt)} tokens, and the KV cache is full at the "
                f"context of {context}; shorten it, or load the model with a longer context"
            )
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < vocabulary:
                raise InputError(f"the token id {token} is outside the model's vocabulary of {vocabulary}")

    def room_after(self, prompt: Sequence[int]) -> int:
        """How many tokens can follow. The last one needs no place in the cache."""
        return self.context - len(prompt) + 1

    def logits(self, prompt: Sequence[int]) -> Array:
        """From an empty cache, so that not even their rounding depends on earlier calls."""
        self.check_prompt(prompt)
        self.rewind(0)
        last = self._prefill_all_but_last_chunk(prompt)
        step = self._submit(np.array([prompt[last:]]), last, self._unchanged, [Out.LOGITS], {})
        logits: Array = self._collect(step)[Out.LOGITS]
        if not np.isfinite(logits.max()):
            raise Error(_NOT_NUMBERS)
        self.cached += prompt[last:]
        return logits

    def generate(self, prompt: Sequence[int], count: int, sampling: Sampling) -> Iterator[int]:
        """The next `count` tokens, or as many as the context has room for."""
        self.check_prompt(prompt)
        count = min(count, self.room_after(prompt))
        last = self._prefill_all_but_last_chunk(prompt)
        choice, _ = _outputs(sampling)
        steps = self._submit_steps(prompt, last, count, sampling)
        given = prompt[last:]
        for _ in range(count):
            self._in_flight.extend(islice(steps, self._depth - len(self._in_flight)))
            token = self._collect(self._in_flight.popleft())[choice].item()
            if token < 0:
                self.cached = []
                raise Error(_NOT_NUMBERS)
            self.cached += given
            given = [token]
            yield token

    def rewind(self, length: int) -> None:
        """Keep only the first tokens of the cache, and wait for the steps that an earlier caller left."""
        del self.cached[length:]
        while self._in_flight:
            with suppress(InputError):  # Nobody wants these steps' results, so nor their faults.
                self._in_flight.popleft().result()
        if not self.executable.state_is_whole:
            self.cached = []
            self.executable.reset()

    def prefill_chunk(self, prompt: Sequence[int]) -> bool:
        """Bring the cache one chunk nearer to `prompt`, unless only the last chunk is left."""
        self.rewind(_common_length(self.cached, prompt[:-1]))
        start, chunk = len(self.cached), self.chunk
        if len(prompt) - start <= chunk:
            return False
        tokens = prompt[start : start + chunk]
        self._collect(self._submit(np.array([tokens]), start, self._unchanged, [], {}))
        self.cached += tokens
        return True

    def _prefill_all_but_last_chunk(self, prompt: Sequence[int]) -> int:
        """Returns where the last chunk starts."""
        while self.prefill_chunk(prompt):
            pass
        return len(self.cached)

    def _submit_steps(
        self, prompt: Sequence[int], start: int, count: int, sampling: Sampling
    ) -> Iterator[Pending]:
        """Submits one step each time it is advanced. Each takes its token from the last, on the GPU."""
        choice, seen_after = _outputs(sampling)
        feed: dict[int, int] = {choice: In.TOKENS}
        seen: Array | Fed = Fed((self.vocabulary,))
        if sampling.repetition_penalty != 1:
            feed[seen_after] = In.SEEN
            seen = np.zeros(self.vocabulary, bool)
            seen[list(prompt)] = True
        yield self._submit(np.array([prompt[start:]]), start, [_settings(sampling), seen], [choice], feed)
        for position in range(len(prompt), len(prompt) + count - 1):
            yield self._submit(Fed((1, 1)), position, self._unchanged, [choice], feed)

    def _submit(
        self,
        tokens: Array | Fed,
        position: int,
        rest: Sequence[Array | Fed],
        outputs: Sequence[int],
        feed: dict[int, int],
    ) -> Pending:
        return self.executable.submit(METHOD, [tokens, np.array([position], np.int32), *rest], outputs, feed)

    def _collect(self, step: Pending) -> list[Array]:
        self._latest = step
        return step.result()


def load_engine(gpu: Gpu, plan: Plan, weights: Weights, context: int) -> Engine:
    with progress("Loading", plan.weight_bytes) as advance:

        def counted(read: ReadPieces) -> Sequence[Array]:
            pieces = read()
            advance(sum(piece.nbytes for piece in pieces))
            return pieces

        return Engine(Executable(gpu, plan, {k: partial(counted, r) for k, r in weights.items()}), context)


def _outputs(sampling: Sampling) -> tuple[Out, Out]:
    """The token, and the seen tokens with that one added."""
    return (Out.GREEDY, Out.SEEN_WITH_GREEDY) if sampling.is_greedy else (Out.SAMPLED, Out.SEEN_WITH_SAMPLED)


def _settings(sampling: Sampling) -> Array:
    """A draw's noise comes from these seeds and its position, so they serve a whole generation."""
    generator = random.Random(None if sampling.seed is None else int(sampling.seed) % 2**64)
    seeds = {"first_seed": generator.getrandbits(24), "second_seed": generator.getrandbits(24)}
    values = vars(sampling) | seeds | {"top_k": min(sampling.top_k, 1 << 24)}
    return np.array([values[name] for name in SETTINGS], np.float32)


def _common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
