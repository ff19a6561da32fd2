"""Continuous batching: which sequences run in each step, and which wait. It knows no device.

Steps are scheduled before the tokens of earlier ones are known. Such a token is named by its row in the last
step that sampled, and the device fills it in.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from rushlight.core.batch import CacheLayout, Segment
from rushlight.core.dtypes import Array
from rushlight.core.errors import Error
from rushlight.llm.cache import NO_SLOTS, Lane, SlotPool, common_length
from rushlight.llm.sampling import GREEDY, Sampling

if TYPE_CHECKING:
    from rushlight.llm.grammar import Matcher

# Slots are taken several at a time, since each time the device's page table must be written.
_SLOTS_AT_ONCE = 32
# A prompt waits for another's prefill if they start with more than this many tokens in common.
_WORTH_SHARING = 32
# Chat templates often reword the last few tokens of a prompt when they add the next turn.
_CHECKPOINT_MARGIN = 8
_LENGTH_STEP = 64

NOT_NUMBERS = (
    "the model's logits are NaN or infinite; its weights may be damaged, or too large for f16: "
    'try weights="f32", kv_cache="f32" and precision="f32"'
)


def rounded_length(length: int) -> int:
    """The length that the device is told. Many steps in a row then have sizes that the executor remembers."""
    return -(-length // _LENGTH_STEP) * _LENGTH_STEP


@dataclass(eq=False)
class Sequence:
    """One generation. Its reader sets `read` and `is_closed`, and the scheduler all the rest."""

    tokens: list[int]
    """The prompt, and then each token as the host learns it."""
    most_tokens: int
    """With the prompt's. At most one more than the context, since the last needs no place in the cache."""
    sampling: Sampling = GREEDY
    stop_ids: frozenset[int] = frozenset()
    reuses_cache: bool = True
    wants_logits: bool = False
    wants_logprobs: bool = False
    matcher: Matcher | None = None
    """Its place in a grammar. No token can be sampled until the one before has given its mask."""

    logprobs: list[Array] = field(default_factory=list)
    """For each generated token, its row of the output of that name."""
    logits: Array | None = None
    error: Error | None = None
    cached_tokens: int | None = None
    """How much of the prompt was not computed again. None until it is first admitted."""
    is_closed: bool = False

    def __post_init__(self) -> None:
        self.prompt_length = self.read = len(self.tokens)
        self.seeds = self.sampling.seeds()
        self.slots_lacked = self.times_overtaken = 0

    @property
    def has_ended(self) -> bool:
        has_stopped = len(self.tokens) > self.prompt_length and self.tokens[-1] in self.stop_ids
        return has_stopped or len(self.tokens) >= self.most_tokens or self.is_closed or self.error is not None

    @property
    def has_news(self) -> bool:
        """Whether `next_token` can answer."""
        return self.read < len(self.tokens) or self.has_ended

    @property
    def awaits_mask(self) -> bool:
        return self.matcher is not None and not self.matcher.has_mask(len(self.tokens) - self.prompt_length)

    def follow_grammar(self) -> None:
        """Have the next token's mask worked out, if that is not under way already."""
        if self.matcher is not None and not self.has_ended:
            self.error = self.matcher.follow(self.tokens, self.prompt_length)

    def next_token(self) -> int | None:
        """The first that has not been read, if there is one."""
        if self.read < len(self.tokens):
            self.read += 1
            return self.tokens[self.read - 1]
        if self.error is not None:
            raise self.error
        return None


@dataclass(eq=False)
class Run:
    """A sequence from its admission until it ends or is preempted."""

    sequence: Sequence
    lane: Lane
    slots: Array
    position: int
    """How many of its tokens have been scheduled."""
    pages_sent: int = 0
    is_new: bool = True
    sampled_in: Step | None = None
    row: int = 0
    """Its row among those that `sampled_in` sampled."""

    @property
    def known_ahead(self) -> int:
        """The tokens that the host has and has not scheduled. Negative while it awaits several."""
        return len(self.sequence.tokens) - self.position


@dataclass(eq=False)
class Step:
    runs: list[Run] = field(default_factory=list)
    segments: list[Segment] = field(default_factory=list)
    """One for each run."""
    tokens: list[int] = field(default_factory=list)
    sampled: list[tuple[Run, Segment]] = field(default_factory=list)
    """Those that end in a token to sample, in the order of their rows."""
    pages: list[tuple[int, int, Array]] = field(default_factory=list)
    """Changes to the page table: a lane, a position, and the slots from there on."""
    admitted: list[Run] = field(default_factory=list)
    """The runs for which this is the first step."""
    repeats: int = 1
    """How many times it runs, each a position further and on the tokens that the last one sampled."""

    @property
    def is_ahead_of_masks(self) -> bool:
        """Whether a row under a grammar follows a token that the host has not seen."""
        return any(run.sequence.matcher and self.tokens[segment.first] < 0 for run, segment in self.sampled)


class Scheduler:
    """`backlog` is how many unread tokens make a sequence pause, and give way to any that needs its room."""

    def __init__(self, layout: CacheLayout, backlog: int, sequences: Iterable[Sequence] = ()) -> None:
        self.layout = layout
        self.waiting = deque(sequences)
        self.running: list[Run] = []
        """The oldest first."""
        self._backlog = backlog
        self._pool = SlotPool(layout.context)
        self._free_lanes = [Lane(number, layout) for number in range(layout.lanes)]
        self._growth = max(1, min(_SLOTS_AT_ONCE, layout.context // (8 * layout.lanes)))
        self._last_sampling: Step | None = None
        self._prefilled: list[Run] = []
        """The last step's prompts, to be offered for sharing once the device is at work on them."""

    def schedule(self) -> Step | None:
        """The next step, or None if every sequence awaits a result or its reader."""
        while self._prefilled:
            if (run := self._prefilled.pop(0)) in self.running:
                self._pool.remember(run.sequence.tokens[: run.position], run.slots)
        for run in [run for run in self.running if run.sequence.has_ended]:
            self._release(run)
        for run in list(self.running) if self.layout.paged else ():
            if run.position == len(run.slots) and run in self.running and self._can_go_on(run):
                self._grow(run)
        if self.waiting:
            self._admit()
        # Decoding comes first, and then the shortest prompts, so that none is held behind a long one.
        ready = sorted(filter(self._is_ready, self.running), key=lambda run: run.known_ahead)
        if not ready or self._should_regroup(ready):
            return None
        step, room = Step(), self.layout.chunk
        if ready[0].known_ahead <= 1:  # Others would wait for their next token during all of a long chunk.
            room = min(room, room // 4 + len(ready))
        for run in ready:
            if len(step.tokens) < room:
                self._add(step, run, room - len(step.tokens))
        if step.sampled:
            self._last_sampling = step
        return step

    def repeat(self, step: Step, most: int) -> None:
        """Have the latest step run up to `most` times, if it only decodes and the host wants only tokens.

        Repeats stay within one `rounded_length`, as a run's spare slots do. It sets the order of attention's
        sums, which must not depend on how the clock happened to group the steps.
        """
        if self.layout.snapshots:  # There are too few of them to go back that many steps.
            return
        if step.tokens != list(range(-1, -1 - len(step.sampled), -1)):
            return
        for run in step.runs:
            sequence = run.sequence
            if sequence.matcher or sequence.wants_logits or sequence.wants_logprobs:
                return
            end = len(run.slots) if self.layout.paged else rounded_length(run.position)
            most = min(most, 1 + min(end, sequence.most_tokens - 1) - run.position)
        step.repeats = most
        for run in step.runs:
            run.lane.advance(run.position, run.position + most - 1)
            run.position += most - 1

    def complete(
        self, step: Step, tokens: Iterable[int], logits: Array | None, logprobs: Array | None = None
    ) -> None:
        """Take a step's results. Steps complete in the order in which they were scheduled."""
        for row, ((run, _), token) in enumerate(zip(step.sampled * step.repeats, tokens, strict=True)):
            sequence = run.sequence
            if sequence.has_ended or run not in self.running:
                continue
            if token < 0:
                sequence.error = Error(NOT_NUMBERS)
                continue
            if logits is not None and sequence.wants_logits:
                sequence.logits = logits[row].copy()
            if logprobs is not None and sequence.wants_logprobs:
                # An interruption may have left one here whose token was never appended.
                sequence.logprobs[len(sequence.tokens) - sequence.prompt_length :] = [logprobs[row]]
            sequence.tokens.append(token)
            sequence.follow_grammar()

    def abandon(self, step: Step) -> None:
        """The step ran, but its results were lost. Its sequences will sample those tokens again."""
        for run, _ in step.sampled:
            if run in self.running:
                self._preempt(run)

    def drop_unmasked(self, step: Step) -> None:
        """The step is about to sample. A sequence whose mask is late will sample that token again."""
        for run, _ in step.sampled:
            is_unmasked = run.sequence.matcher and (run.known_ahead < 0 or run.sequence.awaits_mask)
            if is_unmasked and run in self.running:
                self._preempt(run)

    def _is_paused(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) - sequence.read >= self._backlog

    def _can_go_on(self, run: Run) -> bool:
        if run.known_ahead > 0:
            has_token = not run.sequence.awaits_mask
        else:
            matcher = run.sequence.matcher
            may_run_ahead = matcher is None or (matcher.is_quick and run.known_ahead == 0)
            has_token = may_run_ahead and run.sampled_in is self._last_sampling
        return has_token and run.position + 1 < run.sequence.most_tokens and not self._is_paused(run.sequence)

    def _is_ready(self, run: Run) -> bool:
        """Other threads read tokens and finish masks, so it may be able to go on before it has a slot."""
        return (run.position < len(run.slots) or not self.layout.paged) and self._can_go_on(run)

    def _should_regroup(self, ready: list[Run]) -> bool:
        """Runs under grammars that took turns would each pay for whole steps, so the early ones wait."""
        return all(run.sequence.matcher and run.known_ahead == 1 for run in ready) and any(
            run.sequence.matcher and run.known_ahead < 1 for run in self.running
        )

    def _add(self, step: Step, run: Run, room: int) -> None:
        lane, start, known = run.lane, run.position, run.sequence.tokens
        stop = min(start + room, max(len(known), start + 1))
        if start < lane.checkpoint < stop:
            stop = lane.checkpoint
        segment = Segment(len(step.tokens), stop - start, lane.number, start, *lane.advance(start, stop))
        step.runs.append(run)
        step.segments.append(segment)
        step.tokens += known[start:stop] or [-1 - run.row]
        if run.pages_sent < len(run.slots):
            step.pages.append((lane.number, run.pages_sent, run.slots[run.pages_sent :]))
        if run.is_new:
            step.admitted.append(run)
        if stop >= len(known):
            run.sampled_in, run.row = step, len(step.sampled)
            step.sampled.append((run, segment))
        run.position, run.pages_sent, run.is_new = stop, len(run.slots), False
        if self.layout.paged and stop - start > 1:
            self._prefilled.append(run)

    def _grow(self, run: Run) -> None:
        """When the cache is full, the newest sequence makes way, even if that is this one."""
        while not self._pool.available:
            victim = self._paused_run() or self.running[-1]
            self._preempt(victim)
            if victim is run:
                return
        end = min(rounded_length(run.position + 1), run.sequence.most_tokens - 1)
        count = min(self._growth, self._pool.available, end - run.position)
        run.slots = np.concatenate([run.slots, self._pool.allocate(count)])

    def _admit(self) -> None:
        """In order of arrival. One that does not fit yet is overtaken, but not for ever."""
        lanes, passed = self.layout.lanes, list[Sequence]()
        while self.waiting and self.waiting[0].has_ended:
            self.waiting.popleft()
        if not self._free_lanes and not self._paused_run():
            return
        wanted = (
            sequence for sequence in self.waiting if not sequence.has_ended and not self._is_paused(sequence)
        )
        for sequence in list(islice(wanted, 2 * lanes)):
            if self._try_to_admit(sequence):
                self.waiting.remove(sequence)
                for earlier in passed:
                    earlier.times_overtaken += 1
            elif sequence.times_overtaken >= 4 * lanes:
                return
            else:
                passed.append(sequence)

    def _try_to_admit(self, sequence: Sequence) -> bool:
        while not (self._free_lanes and self._start(sequence)):
            if (paused := self._paused_run()) is None:
                return False
            self._preempt(paused)
        return True

    def _start(self, sequence: Sequence) -> bool:
        pool, paged = self._pool, self.layout.paged
        # Some room stays for the running sequences, or the newcomer would be preempted at once.
        room = pool.available - self._growth * len(self.running)
        if self.running and sequence.slots_lacked > room:
            return False
        # The last token is always computed, for its logits.
        reusable = np.array(sequence.tokens[:-1] if sequence.reuses_cache else [], np.int32)
        shared = pool.longest_prefix(reusable) if paged else NO_SLOTS
        limit = len(shared) if paged else len(reusable)
        lane = max(self._free_lanes, key=lambda lane: lane.resume_point(reusable[:limit]))
        position, slots = lane.resume_point(reusable[:limit]), NO_SLOTS
        if paged:
            shared, count = shared[:position], len(sequence.tokens) - position
            if pool.cost(shared) + count > room:
                sequence.slots_lacked = pool.cost(shared) + count
                return False
            if self._will_share_more(reusable, position):
                return False
            pool.share(shared)
            slots = np.concatenate([shared, pool.allocate(count)])
        checkpoint = max(position, sequence.prompt_length - _CHECKPOINT_MARGIN)
        lane.rewind(position, checkpoint if self.layout.snapshots else 0)
        self._free_lanes.remove(lane)
        self.running.append(Run(sequence, lane, slots, position))
        if sequence.cached_tokens is None:
            sequence.cached_tokens = position
        return True

    def _will_share_more(self, tokens: Array, position: int) -> bool:
        """Whether another sequence is about to compute more of these tokens than is cached now."""
        if self.layout.rewind is not None or self.layout.snapshots:
            return False
        prefilling = (run for run in self.running if run.known_ahead > 1)
        return any(
            common_length(run.sequence.tokens, tokens) > max(position, run.position, _WORTH_SHARING)
            for run in prefilling
        )

    def _paused_run(self) -> Run | None:
        return next((run for run in self.running if self._is_paused(run.sequence)), None)

    def _preempt(self, run: Run) -> None:
        """What it computed stays cached for as long as nobody needs the room."""
        self._release(run)
        self.waiting.appendleft(run.sequence)

    def _release(self, run: Run) -> None:
        self.running.remove(run)
        computed = run.sequence.tokens[: run.position]
        run.lane.tokens = np.array(computed, np.int32)
        self._free_lanes.append(run.lane)
        if self.layout.paged:
            self._pool.remember(computed, run.slots)
            self._pool.release(run.slots)
