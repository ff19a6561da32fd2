"""Runs a decoder: chunked prefill, decode steps submitted ahead of the host, and reuse of the KV cache."""

from __future__ import annotations

import random
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np

from rushlight.core.dtypes import Array
from rushlight.core.errors import Error, InputError
from rushlight.frontends.hf.progress import progress
from rushlight.llm.decoder import METHOD, Decoder, In, Out
from rushlight.llm.sampling import Sampling
from rushlight.runtime.calls import Fed
from rushlight.runtime.executor import Executable, Pending, Run
from rushlight.runtime.gpu import Gpu

# Enough for the GPU never to wait while the host reads a token and records the next step.
_STEPS_IN_FLIGHT = 3

_NOT_NUMBERS = (
    "the model's logits are NaN or infinite; its weights may be damaged, or too large for f16: "
    'try weights="f32", kv_cache="f32" and precision="f32"'
)


class Engine:
    """One sequence at a time: a call to `logits` or `generate` ends the generation before it."""

    def __init__(self, decoder: Decoder, executable: Executable) -> None:
        self.decoder = decoder
        self.executable = executable
        self.cached: list[int] = []
        """The tokens whose keys and values are known to be in the cache. Steps run ahead are not counted."""
        self._in_flight: deque[Pending] = deque()
        self._latest: Pending | None = None
        # A software adapter would spend the host's own cores on steps that may never be wanted.
        self._depth = 1 if executable.gpu.adapter.is_software else _STEPS_IN_FLIGHT
        self._unchanged = [
            Fed(port.largest) for port in executable.plan.methods[METHOD].inputs[In.SETTINGS :]
        ]

    @property
    def last_run(self) -> Run:
        return self._latest.run if self._latest else Run()

    def check_prompt(self, prompt: Sequence[int]) -> None:
        context, vocabulary = self.decoder.context, self.decoder.vocabulary
        if not prompt:
            raise InputError("the prompt is empty; give at least one token")
        if len(prompt) > context:
            raise InputError(
                f"the prompt is too long: it has {len(prompt)} tokens, and the KV cache is full at the "
                f"context of {context}; shorten it, or load the model with a longer context"
            )
        for token in (min(prompt), max(prompt)):
            if not 0 <= token < vocabulary:
                raise InputError(f"the token id {token} is outside the model's vocabulary of {vocabulary}")

    def room_after(self, prompt: Sequence[int]) -> int:
        """How many tokens can follow. The last one needs no place in the cache."""
        return self.decoder.context - len(prompt) + 1

    def logits(self, prompt: Sequence[int]) -> Array:
        """From an empty cache, so that not even their rounding depends on earlier calls."""
        self.check_prompt(prompt)
        self.rewind(0)
        last = self._prefill_all_but_last_chunk(prompt)
        self._submit(np.array([prompt[last:]]), last, self._unchanged, [Out.LOGITS], {})
        logits: Array = self._collect()[Out.LOGITS]
        if not np.isfinite(logits.max()):
            raise Error(_NOT_NUMBERS)
        self.cached += prompt[last:]
        return logits

    def generate(
        self, prompt: Sequence[int], count: int, sampling: Sampling, drawn: int = 0
    ) -> Iterator[int]:
        """The next `count` tokens, or as many as the context has room for.

        `drawn` is how many of the prompt's tokens an interrupted generation with this seed has chosen.
        """
        self.check_prompt(prompt)
        count = min(count, self.room_after(prompt))
        last = self._prefill_all_but_last_chunk(prompt)
        choice = Out.GREEDY if sampling.is_greedy else Out.SAMPLED
        steps = self._submit_steps(prompt, last, count, choice, _settings(sampling, drawn), sampling)
        given = prompt[last:]
        for _ in range(count):
            for _ in islice(steps, self._depth - len(self._in_flight)):
                pass
            token = self._collect()[choice].item()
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

    def prefill_chunk(self, prompt: Sequence[int]) -> bool:
        """Bring the cache one chunk nearer to `prompt`, unless only the last chunk is left."""
        self.rewind(_common_length(self.cached, prompt[:-1]))
        start, chunk = len(self.cached), self.decoder.chunk
        if len(prompt) - start <= chunk:
            return False
        tokens = prompt[start : start + chunk]
        self._submit(np.array([tokens]), start, self._unchanged, [], {})
        self._collect()
        self.cached += tokens
        return True

    def _prefill_all_but_last_chunk(self, prompt: Sequence[int]) -> int:
        """Returns where the last chunk starts."""
        while self.prefill_chunk(prompt):
            pass
        return len(self.cached)

    def _submit_steps(
        self,
        prompt: Sequence[int],
        start: int,
        count: int,
        choice: Out,
        settings: Iterator[Array],
        sampling: Sampling,
    ) -> Iterator[None]:
        """Submits one step each time it is advanced. Each takes its token from the one before, on the GPU."""
        feed: dict[int, int] = {choice: In.TOKENS}
        same_settings, same_seen = self._unchanged
        seen: Array | Fed = same_seen
        if sampling.repetition_penalty != 1:
            feed[choice + 1] = In.SEEN
            seen = np.zeros(self.decoder.vocabulary, bool)
            seen[list(prompt)] = True
        yield self._submit(np.array([prompt[start:]]), start, [next(settings), seen], [choice], feed)
        for position in range(len(prompt), len(prompt) + count - 1):
            changed = same_settings if sampling.is_greedy else next(settings)
            yield self._submit(Fed((1, 1)), position, [changed, same_seen], [choice], feed)

    def _submit(
        self,
        tokens: Array | Fed,
        position: int,
        rest: Sequence[Array | Fed],
        outputs: Sequence[int],
        feed: dict[int, int],
    ) -> None:
        inputs = [tokens, np.array([position], np.int32), *rest]
        self._in_flight.append(self.executable.submit(METHOD, inputs, outputs, feed))

    def _collect(self) -> list[Array]:
        self._latest = self._in_flight.popleft()
        return self._latest.result()


def load_engine(decoder: Decoder, gpu: Gpu) -> Engine:
    plan, weights = decoder.model.compile(gpu.profile)
    with progress("Loading", sum(buffer.size for buffer in plan.buffers if buffer.key)) as advance:

        def counted(read: Callable[[], Array]) -> Array:
            data = read()
            advance(data.nbytes)
            return data

        return Engine(
            decoder, Executable(gpu, plan, {k: partial(counted, read) for k, read in weights.items()})
        )


def _settings(sampling: Sampling, drawn: int) -> Iterator[Array]:
    """Each step's settings, with fresh random bits."""
    generator = random.Random(None if sampling.seed is None else int(sampling.seed) % 2**64)
    top_k = min(sampling.top_k, 1 << 24)
    fixed = [sampling.repetition_penalty, sampling.temperature, top_k, sampling.top_p, sampling.min_p]
    for _ in range(2 * drawn):
        generator.getrandbits(24)
    while True:
        yield np.array([*fixed, generator.getrandbits(24), generator.getrandbits(24)], np.float32)


def _common_length(a: Sequence[int], b: Sequence[int]) -> int:
    return next((i for i, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))
