"""Which dispatches a call records, and in how many submissions. Decode steps mostly get one answer."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from rushlight.plan.schema import Method, Run
from rushlight.runtime.calls import choose_dispatches
from rushlight.runtime.native.commands import Launch

# An H200 runs this many small dispatches in the time that a slow host needs to record and submit them.
_HEAD_START = 32


@dataclass(frozen=True)
class Recording:
    chosen: Sequence[tuple[int, str]]
    """Each dispatch's position in the method, and the name of its route."""
    submissions: Sequence[list[Launch]]
    may_fault: bool = True
    """Whether any of them can raise a fault flag. If none can, the flags need not be read."""

    @cached_property
    def with_head_start(self) -> Recording:
        """For an idle device, which works on each part while the host records the next.

        The parts grow as the device falls behind, since every submission costs the host time.
        """
        first, *others = self.submissions
        parts, done, count = [], 0, _HEAD_START
        while 2 * (len(first) - done) >= 3 * count:
            parts.append(first[done : done + count])
            done += count
            count = max(count, done // 2)
        return replace(self, submissions=[*parts, first[done:], *others])

    def cut(self, count: int) -> tuple[Sequence[list[Launch]], Recording]:
        """The submissions of the first `count` dispatches, and a recording with the others left to submit."""
        for number, launches in enumerate(self.submissions):
            if count < len(launches):
                rest = [launches[count:], *self.submissions[number + 1 :]]
                return [*self.submissions[:number], launches[:count]], replace(self, submissions=rest)
            count -= len(launches)
        return self.submissions, replace(self, submissions=[[]])


class _Remembered(NamedTuple):
    call: object
    key: object
    """What the recording depends on, which other calls may share."""
    recording: Recording


class Recorder:
    def __init__(self, method: Method, pipelines: Sequence[Any], bind_groups: Sequence[Any]) -> None:
        """There is a pipeline for each of the plan's shaders, and a bind group for each dispatch."""
        self._method = method
        self._pipelines = pipelines
        self._bind_groups = bind_groups
        self._conditions = list({r.when for step in method.steps for r in step.routes if r.when is not None})
        dispatches = [
            d for step in method.steps for r in step.routes for d in method.dispatches[r.start : r.stop]
        ]
        self._grids = list({register for dispatch in dispatches for register in dispatch.grid})
        self._costs = list({dispatch.flops for dispatch in dispatches})
        self._parts: dict[Run, Recorder] = {}
        self._latest = _Remembered(None, None, Recording((), ()))

    def part(self, run: Run) -> Recorder:
        """A recorder of some of the steps."""
        if run not in self._parts:
            method = replace(self._method, steps=self._method.steps[run.start : run.stop])
            self._parts[run] = Recorder(method, self._pipelines, self._bind_groups)
        return self._parts[run]

    def record(self, registers: Sequence[int], wanted: frozenset[int], most_flops: int) -> Recording:
        call, latest = (registers, wanted, most_flops), self._latest
        if call == latest.call:
            return latest.recording
        key = (
            wanted,
            most_flops,
            [registers[r] >= 0 for r in self._conditions],
            [registers[r] for r in self._grids],
            [registers[r].bit_length() for r in self._costs],  # Costs need only be roughly right.
        )
        recording = latest.recording if key == latest.key else self._cut(registers, wanted, most_flops)
        self._latest = _Remembered(call, key, recording)
        return recording

    def _cut(self, registers: Sequence[int], wanted: frozenset[int], most_flops: int) -> Recording:
        chosen = choose_dispatches(self._method, registers, wanted)
        submissions: list[list[Launch]] = [[]]
        flops = 0
        for position, _ in chosen:
            if flops > most_flops:
                submissions.append([])
                flops = 0
            dispatch = self._method.dispatches[position]
            pipeline, (x, y) = self._pipelines[dispatch.shader], dispatch.grid
            submissions[-1].append((pipeline, self._bind_groups[position], registers[x], registers[y]))
            flops += registers[dispatch.flops]
        may_fault = any(self._method.fault in self._method.dispatches[i].buffers for i, _ in chosen)
        return Recording(chosen, submissions, may_fault)
