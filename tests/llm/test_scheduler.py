"""The scheduler and the cache, with no device: a stand-in checks every step against what the state holds."""

import random
import zlib
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest

from rushlight.core.batch import CacheLayout
from rushlight.llm.scheduler import Scheduler, Sequence, rounded_length

WINDOW, STOP, DEPTH = 5, 0, 3


def digest(tokens):
    return zlib.crc32(bytes(tokens))


def successor(tokens):
    """The model: each token depends on all before it."""
    return digest(tokens) % 23


def solo(sequence):
    tokens = sequence.tokens[: sequence.prompt_length]
    while len(tokens) < sequence.most_tokens:
        tokens.append(successor(tokens))
        if tokens[-1] in sequence.stop_ids:
            break
    return tokens


class Device:
    """Every kind of state holds the whole prefix that it was computed from, so a wrong reuse shows."""

    def __init__(self, layout):
        self.layout = layout
        self.pages = np.full((layout.lanes, layout.context), -1)
        self.slots, self.rings, self.snapshots = {}, {}, {}
        self.previous, self.computed = [], 0

    def run(self, step):
        for segment in step.segments:
            end = segment.position + segment.length
            assert rounded_length(end) == rounded_length(end + step.repeats - 1)
        sampled = []
        for ahead in range(step.repeats):
            sampled += self.run_once(step, ahead)
        return sampled

    def run_once(self, step, ahead):
        layout, results = self.layout, {}
        segments = [segment._replace(position=segment.position + ahead) for segment in step.segments]
        assert len(step.tokens) <= layout.chunk
        assert len({segment.lane for segment in step.segments}) == len(step.segments) <= layout.lanes
        for lane, position, slots in step.pages:
            self.pages[lane, position : position + len(slots)] = slots
        before = dict(self.slots)  # No segment may rest on what another writes in the same step.
        for segment in segments:
            given = step.tokens[segment.first : segment.first + segment.length]
            tokens = (*self.prefix(segment, before), *(t if t >= 0 else self.previous[-1 - t] for t in given))
            self.write(segment, tokens)
            results[segment.lane] = successor(tokens)
        for segment in segments:  # Nor may it overwrite what another reads.
            self.prefix(
                segment._replace(position=segment.position + segment.length, state_in=segment.state_out),
                self.slots,
            )
        self.computed += len(step.tokens)
        if step.sampled:
            self.previous = [results[segment.lane] for _, segment in step.sampled]
        return self.previous if step.sampled else []

    def prefix(self, segment, slots):
        """The tokens before a segment, on which all kinds of state must agree."""
        layout, lane, start, held = self.layout, segment.lane, segment.position, []
        if layout.paged:
            held += [(at, slots[self.pages[lane, at]]) for at in range(start)]
        if layout.rewind is not None:
            held += [
                (at, self.rings[lane, at % self.ring]) for at in range(max(start - WINDOW + 1, 0), start)
            ]
        if layout.snapshots:
            assert (segment.state_in == -1) == (start == 0)
            held += [(start - 1, self.snapshots[segment.state_in])] if start else []
        tokens = held[-1][1] if held else ()
        assert len(tokens) == start
        assert all(prefix == tokens[: at + 1] for at, prefix in held)
        return tokens

    def write(self, segment, tokens):
        for at in range(segment.position, len(tokens)):
            if self.layout.paged:
                self.slots[self.pages[segment.lane, at]] = tokens[: at + 1]
            if self.layout.rewind is not None:
                self.rings[segment.lane, at % self.ring] = tokens[: at + 1]
        if self.layout.snapshots:
            assert segment.state_in != segment.state_out
            assert segment.state_out // self.layout.snapshots == segment.lane
            self.snapshots[segment.state_out] = tokens

    @property
    def ring(self):
        return WINDOW + self.layout.rewind


class Rig:
    def __init__(self, layout, backlog=6, repeats=1):
        self.repeats = repeats
        self.scheduler, self.device, self.in_flight = Scheduler(layout, backlog), Device(layout), deque()

    def add(self, prompt, count, **options):
        self.scheduler.waiting.append(sequence := Sequence(list(prompt), len(prompt) + count, **options))
        return sequence

    def advance(self, *, loses_results=False):
        while len(self.in_flight) < DEPTH and (step := self.scheduler.schedule()):
            self.scheduler.repeat(step, self.repeats)
            self.in_flight.append((step, self.device.run(step)))
        if self.in_flight:
            step, tokens = self.in_flight.popleft()
            if step.is_ahead_of_masks:
                self.scheduler.drop_unmasked(step)
            self.scheduler.abandon(step) if loses_results else self.scheduler.complete(step, tokens, None)

    def finish(self, *sequences):
        """Gives how many steps it took."""
        for count in range(5000):
            if all(sequence.has_ended for sequence in sequences):
                return count
            self.advance()
            for sequence in sequences:
                sequence.read = len(sequence.tokens)
        pytest.fail("The sequences never ended.")


KINDS = {
    "full": {"paged": True},
    "full and window": {"paged": True, "rewind": 12},
    "full and recurrent": {"paged": True, "snapshots": DEPTH + 1},
    "all three": {"paged": True, "rewind": 12, "snapshots": DEPTH + 1},
    "window": {"rewind": 12},
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "seeds", [range(25), pytest.param(range(25, 2000), marks=pytest.mark.heavy)], ids=["few", "many"]
)
def test_every_sequence_gets_its_solo_answer_whatever_else_happens(kind, seeds):
    for seed in seeds:
        chance = random.Random(seed)
        context, lanes = chance.choice([9, 40, 100]), chance.choice([1, 2, 5])
        rig = Rig(CacheLayout(context, lanes, chance.choice([5, 12]), **KINDS[kind]), repeats=1 + seed % 4)
        sequences, unread = [], set()
        for _ in range(200):
            if chance.random() < 0.15:
                # It may go on from an earlier one, branch off it, or repeat it.
                earlier = chance.choice(sequences).tokens if sequences and chance.random() < 0.7 else []
                prompt = earlier[: chance.randint(0, 2 * len(earlier))]
                prompt = (prompt + chance.choices(range(3), k=chance.choice([0, 1, 4, 45])))[:context] or [1]
                count = min(chance.choice([1, 5, 60]), context + 1 - len(prompt))
                sequences.append(
                    rig.add(prompt, count, stop_ids=frozenset([STOP]), reuses_cache=chance.random() < 0.9)
                )
            if sequences and chance.random() < 0.03:
                chance.choice(sequences).is_closed = True
            if sequences and chance.random() < 0.1:
                unread ^= {chance.choice(sequences[-6:])}
            rig.advance(loses_results=chance.random() < 0.02)
            for sequence in set(sequences) - unread:
                sequence.read = len(sequence.tokens)
        rig.finish(*(sequence for sequence in sequences if sequence not in unread))
        rig.finish(*sequences)
        for sequence in sequences:
            expected = solo(sequence)
            assert sequence.tokens == (
                expected[: len(sequence.tokens)] if sequence.is_closed else expected
            ), seed
        rig.scheduler.schedule()
        assert (rig.scheduler.running, rig.scheduler._pool.available) == ([], context), seed
        assert sorted(rig.scheduler._pool.allocate(context)) == list(range(context)), seed


@pytest.mark.parametrize("kind", KINDS)
def test_a_second_turn_computes_only_its_new_tokens(kind):
    rig = Rig(CacheLayout(200, 2, 12, **KINDS[kind]))
    first = rig.add(range(1, 41), 100, stop_ids=frozenset([STOP]))
    rig.finish(first)
    assert first.tokens[-1] == STOP
    second = rig.add([*first.tokens[:-1], 7, 8, 9], 3)
    rig.finish(second)
    assert (second.cached_tokens, second.tokens) == (len(first.tokens) - 1, solo(second))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("is_quick", [False, True])
def test_a_mask_may_arrive_at_any_moment(kind, is_quick):
    chance = random.Random(0)
    matcher = SimpleNamespace(
        has_mask=lambda _: chance.random() < 0.5, follow=lambda *_: None, is_quick=is_quick
    )
    rig = Rig(CacheLayout(60, 4, 12, **KINDS[kind]))
    sequences = [rig.add([1, 2], 20, matcher=matcher), rig.add([3], 20, matcher=matcher), rig.add([4], 20)]
    rig.finish(*sequences)
    assert [sequence.tokens for sequence in sequences] == list(map(solo, sequences))


def test_a_recurrent_state_goes_back_to_near_the_prompts_end():
    rig = Rig(CacheLayout(200, 1, 12, **KINDS["full and recurrent"]))
    rig.finish(rig.add(range(1, 41), 30))
    reworded = rig.add([*range(1, 38), 5, 5, 5, 5], 3)
    rig.finish(reworded)
    assert (reworded.cached_tokens, reworded.tokens) == (32, solo(reworded))


def test_prompts_that_arrive_together_compute_their_common_start_once():
    rig = Rig(CacheLayout(400, 8, 64, paged=True))
    sequences = [rig.add([*range(100), 200 + number], 4) for number in range(8)]
    rig.finish(*sequences)
    assert [sequence.cached_tokens for sequence in sequences] == [0] + [100] * 7
    assert rig.device.computed == 100 + 8 * 4


def test_a_cached_prefix_survives_other_requests_until_its_room_is_needed():
    rig = Rig(CacheLayout(100, 2, 16, paged=True))

    def cached(prompt):
        rig.finish(sequence := rig.add(prompt, 1))
        return sequence.cached_tokens

    assert [cached([number] * 30) for number in (1, 2, 3, 1, 2, 3)] == [0, 0, 0, 29, 29, 29]
    assert [cached([4] * 30), cached([3] * 30)] == [0, 29]
    assert 0 < cached([1] * 30) < 29


def test_a_short_request_is_not_held_behind_a_long_prompt_or_a_long_reply():
    rig = Rig(CacheLayout(1000, 4, 16, paged=True))
    long_prompt, long_reply = rig.add([1] * 600, 1), rig.add([2], 300)
    rig.advance()
    short = rig.add([3, 4, 5], 4)
    assert rig.finish(short) <= 4 + DEPTH + 1
    assert not long_prompt.has_ended
    assert not long_reply.has_ended


def test_a_request_that_needs_the_whole_cache_is_not_overtaken_for_ever():
    rig = Rig(CacheLayout(60, 2, 16, paged=True))
    others = [rig.add([9], 5)]
    rig.advance()
    large = rig.add([1] * 60, 1)
    while not large.has_ended:
        assert len(others) < 100
        others.append(rig.add([len(others)], 5))
        rig.advance()
