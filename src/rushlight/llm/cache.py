"""The host's books on the KV cache: who holds which slot, and what is left from earlier sequences."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rushlight.core.batch import CacheLayout
from rushlight.core.dtypes import Array

# Every admission compares its prompt with each of them.
_MOST_PREFIXES = 256
NO_SLOTS = np.empty(0, np.int32)


def common_length(a: Sequence[int] | Array, b: Sequence[int] | Array) -> int:
    if not (length := min(len(a), len(b))):
        return 0
    differs = np.not_equal(a[:length], b[:length])
    first = int(differs.argmax())
    return first if differs[first] else length


@dataclass(eq=False)
class _Prefix:
    tokens: Array
    slots: Array


class SlotPool:
    """A slot is free once no running sequence uses it and no remembered prefix holds it.

    A slot is written once and never changed, so sharing needs no copy, and can end at any token.
    """

    def __init__(self, size: int) -> None:
        self.available = size
        """The slots that are free, or would be if every prefix were forgotten."""
        self._free = np.arange(size, dtype=np.int32)
        """A stack of the free slots, from `_first_free` on. No step's cost grows with the size."""
        self._first_free = 0
        self._users = np.zeros(size, np.int32)
        self._holders = np.zeros(size, np.int32)
        self._prefixes: list[_Prefix] = []
        """The least recently used first."""

    def longest_prefix(self, tokens: Array) -> Array:
        """The slots of as many of the first tokens as are remembered."""
        lengths = [common_length(prefix.tokens, tokens) for prefix in self._prefixes]
        if not any(lengths):
            return NO_SLOTS
        return self._prefixes[int(np.argmax(lengths))].slots[: max(lengths)]

    def cost(self, shared: Array) -> int:
        """By how much sharing these slots would lessen what is available."""
        return int(np.count_nonzero(self._users[shared] == 0))

    def share(self, slots: Array) -> None:
        self.available -= self.cost(slots)
        self._users[slots] += 1

    def release(self, slots: Array) -> None:
        self._users[slots] -= 1
        self.available += self.cost(slots)
        self._free_unclaimed(slots)

    def allocate(self, count: int) -> Array:
        """The caller has seen that they are available."""
        if self._free_count < count:
            self._make_room(count)
        slots = np.sort(self._free[self._first_free : self._first_free + count])
        self._first_free += count
        self.share(slots)
        return slots

    def remember(self, tokens: Sequence[int], slots: Array) -> None:
        """Keep computed tokens for later sequences, in place of any prefix of them that was kept before."""
        new = _Prefix(np.array(tokens, np.int32), slots[: len(tokens)])
        for prefix in list(self._prefixes):
            length = common_length(prefix.tokens, new.tokens)
            if length == len(prefix.tokens):
                self._shorten(prefix, 0)
            elif length == len(new.tokens):
                self._prefixes.remove(prefix)
                self._prefixes.append(prefix)
                return
        if len(self._prefixes) == _MOST_PREFIXES:
            self._shorten(self._prefixes[0], 0)
        if tokens:
            self._holders[new.slots] += 1
            self._prefixes.append(new)

    @property
    def _free_count(self) -> int:
        return len(self._free) - self._first_free

    def _make_room(self, count: int) -> None:
        """Old prefixes lose their ends until that many slots are free."""
        for prefix in list(self._prefixes):
            while self._free_count < count and (spare := self.cost(prefix.slots)):
                self._shorten(prefix, len(prefix.slots) - min(spare, count - self._free_count))

    def _shorten(self, prefix: _Prefix, length: int) -> None:
        lost = prefix.slots[length:]
        self._holders[lost] -= 1
        self._free_unclaimed(lost)
        prefix.tokens, prefix.slots = prefix.tokens[:length], prefix.slots[:length]
        if not length:
            self._prefixes.remove(prefix)

    def _free_unclaimed(self, slots: Array) -> None:
        freed = slots[(self._users[slots] | self._holders[slots]) == 0]
        self._first_free -= len(freed)
        self._free[self._first_free : self._first_free + len(freed)] = freed


class Lane:
    """What the device keeps for one sequence alone: the rings of window layers, and recurrent states."""

    def __init__(self, number: int, layout: CacheLayout) -> None:
        self.number = number
        self.tokens: Sequence[int] | Array = ()
        """What its state was last computed from, as far as the host knows."""
        self.checkpoint = 0
        """The position whose snapshot is kept while the sequence goes on."""
        self._layout = layout
        self._written = 0
        """No ring has been written beyond this position."""
        self._snapshots = [0] * layout.snapshots
        """The position that each was left at. 0 is none."""

    def resume_point(self, tokens: Array) -> int:
        """The latest position, among these tokens, that the lane's state can go back to."""
        layout = self._layout
        if layout.rewind is None and not layout.snapshots:
            return len(tokens)
        position = common_length(self.tokens, tokens)
        if layout.snapshots:
            position = max((at for at in self._snapshots if at <= position), default=0)
        return 0 if layout.rewind is not None and self._written - position > layout.rewind else position

    def rewind(self, position: int, checkpoint: int) -> None:
        self.tokens, self.checkpoint = (), checkpoint
        self._written = self._written if position else 0
        self._snapshots = [at if at <= position else 0 for at in self._snapshots]

    def advance(self, start: int, stop: int) -> tuple[int, int]:
        """Note a step's work, and give the snapshots that it reads and writes."""
        self._written = max(self._written, stop)
        if not (snapshots := self._snapshots):
            return -1, -1
        first = self.number * len(snapshots)
        source = first + snapshots.index(start) if start else -1
        oldest = snapshots.index(min(at for at in snapshots if not at or at not in (start, self.checkpoint)))
        snapshots[oldest] = stop
        return source, first + oldest
