"""The loop that schedules, submits and collects steps, shared by every thread that waits for a token.

It has no thread of its own. Whichever caller needs a token drives it for all sequences, while others sleep.
So no step runs while nobody reads, and a generation can be dropped at any point.
"""

from __future__ import annotations

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from rushlight.core.errors import InputError, PromptTooLongError
from rushlight.llm.limits import OptionError
from rushlight.llm.runner import Decoder, Runner
from rushlight.llm.scheduler import Scheduler, Sequence, Step
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.results import Pending, Run

# Enough for the GPU never to wait while the host reads a token and records the next step.
STEPS_IN_FLIGHT = 3
# How many times that many tokens a sequence may get ahead of its reader.
_BACKLOG = 8
# Steps that together take less than this go in one submission, or the host would not keep up with the GPU.
# No reader notices that their tokens arrive together.
_REPEAT_SECONDS = 0.004
_MOST_REPEATS = 4


class Engine:
    def __init__(self, gpu: Gpu, decoder: Decoder) -> None:
        self.runner = Runner(gpu, decoder)
        self.layout = decoder.layout
        self.latest: Pending | None = None
        """The step that was collected last."""
        # A software adapter would spend the host's own cores on steps that may never be wanted.
        self._depth = 1 if gpu.adapter.is_software else STEPS_IN_FLIGHT
        self._scheduler = Scheduler(self.layout, _BACKLOG * self._depth)
        self._arrivals: deque[Sequence] = deque()
        self._live: dict[Sequence, None] = {}
        """The sequences that the scheduler has been given, in order, until they are seen to have ended."""
        self._constrained: list[Sequence] = []
        """Those of them that follow a grammar."""
        self._is_idle = False
        """Whether the last attempt found nothing to run."""
        self._in_flight: deque[tuple[Step, Pending]] = deque()
        self._unsampled: tuple[Step, Callable[[], Pending]] | None = None
        """A step after those, whose sampler is held back for its masks, and what submits that."""
        self._repeats = 1
        self._collected_at = 0.0
        self._is_consistent = True
        self._driver = threading.Lock()
        self._progress = threading.Condition()

    @property
    def last_run(self) -> Run:
        return self.latest.run if self.latest else Run()

    def check_prompt(self, prompt: list[int]) -> None:
        context, vocabulary = self.layout.context, self.runner.vocabulary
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

    def check_bias(self, tokens: Iterable[int]) -> None:
        if (token := max(tokens, default=0)) >= (size := self.runner.vocabulary):
            raise OptionError("logit_bias", f"names the token {token}, outside the vocabulary of {size}")

    def add(self, sequence: Sequence) -> None:
        """Any thread may call it, and it does not wait."""
        self._arrivals.append(sequence)

    def generate(self, sequence: Sequence) -> Iterator[int]:
        """The tokens of a sequence that has not been added yet, with any stop token."""
        self.add(sequence)
        try:
            while True:
                self.wait([sequence])
                if (token := sequence.next_token()) is None:
                    return
                yield token
        finally:
            sequence.is_closed = True

    def wait(self, sequences: list[Sequence]) -> None:
        """Work, or sleep while another thread does, until one of them has a token or has ended."""

        def is_ready() -> bool:
            return any(sequence.has_news for sequence in sequences)

        while not is_ready():
            if self._driver.locked():
                with self._progress:
                    self._progress.wait_for(lambda: is_ready() or not self._driver.locked())
                continue
            try:
                with self._driver:
                    if not is_ready():
                        self._advance()
            finally:
                with self._progress:
                    self._progress.notify_all()

    def _advance(self) -> None:
        """Keep the device supplied with steps, and collect the oldest."""
        if not self._is_consistent:
            self._recover()
        if self._constrained:
            self._await_masks()
        self._is_consistent = False  # It stays so if an error or Ctrl-C lands anywhere in the bookkeeping.
        scheduler = self._scheduler
        while self._arrivals:
            self._take(self._arrivals[0])
            self._arrivals.popleft()
        self._submit_steps()
        self._is_idle = not self._in_flight
        if self._in_flight:
            step, self.latest = self._in_flight.popleft()
            try:
                results = self.runner.collect(self.latest)
            except KeyboardInterrupt:  # The usual place for it. The cache is sound, and worth keeping.
                scheduler.abandon(step)
                self._is_consistent = True
                raise
            except InputError as fault:  # A kernel's, which may have left anything in the cache.
                for run in step.runs:
                    run.sequence.error = run.sequence.error if run.sequence.has_ended else fault
                return
            scheduler.complete(step, *results)
            self._keep_pace(step)
        self._is_consistent = True

    def _keep_pace(self, collected: Step) -> None:
        """Choose how often to repeat steps, from the time between results, the readers' included."""
        earlier, self._collected_at = self._collected_at, time.perf_counter()
        if self._depth > 1 and self.runner.can_repeat:
            fitting = collected.repeats * _REPEAT_SECONDS / max(self._collected_at - earlier, 1e-9)
            self._repeats = 1 if self._constrained else max(1, int(min(fitting, _MOST_REPEATS)))

    def _submit_steps(self) -> None:
        if self._unsampled:
            (begun, submit_sampler), self._unsampled = self._unsampled, None
            self._scheduler.drop_unmasked(begun)
            self._in_flight.append((begun, submit_sampler()))
        # With two, the token that a held sampler waits for is in the very step that is collected next.
        depth = min(self._depth, 2) if self._constrained else self._depth
        while len(self._in_flight) < depth and (step := self._scheduler.schedule()):
            if self._constrained and step.is_ahead_of_masks:
                self._unsampled = step, self.runner.begin(step)
                return
            if step.admitted:  # Its first token would wait while the host recorded longer submissions.
                self._repeats = 1
            elif self._repeats > 1:
                self._scheduler.repeat(step, self._repeats)
            self._in_flight.append((step, self.runner.submit(step, is_idle=not self._in_flight)))

    def _take(self, sequence: Sequence) -> None:
        if sequence not in self._live:
            self._live = {other: None for other in (*self._live, sequence) if not other.has_ended}
            self._constrained = [other for other in self._live if other.matcher]
            self._scheduler.waiting.append(sequence)

    def _await_masks(self) -> None:
        """Give grammars a moment. A slow one misses steps."""
        self._constrained = [sequence for sequence in self._constrained if not sequence.has_ended]
        for sequence in self._constrained:
            assert sequence.matcher is not None
            sequence.matcher.wait(is_idle=self._is_idle)
            sequence.follow_grammar()

    def _recover(self) -> None:
        """Start again from an empty cache. Each sequence keeps its tokens, and goes on from them."""
        while self._in_flight:
            with suppress(InputError):  # Nobody wants these steps' results, so nor their faults.
                self._in_flight.popleft()[1].result()
        self._unsampled = None
        self.runner.reset()
        self._scheduler = Scheduler(self.layout, _BACKLOG * self._depth, self._live)
