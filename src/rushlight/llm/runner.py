"""Puts a scheduled step on the device, as the tensors that `core.batch` describes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from rushlight.core.batch import METHOD, OUTPUTS, CacheLayout, Place, Segment, Settings
from rushlight.core.dtypes import Array
from rushlight.core.progress import progress
from rushlight.llm.sampling import SUPPRESSED
from rushlight.llm.scheduler import Run, Step, rounded_length
from rushlight.plan.schema import Plan, ReadPieces, Weights
from rushlight.runtime.calls import Fed
from rushlight.runtime.executor import Executable
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.results import Pending

_LOGITS, _TOKENS, _HISTORY, _LOGPROBS = map(OUTPUTS.index, ("logits", "tokens", "history", "logprobs"))
_POSITION, _SLOT = map(Place._fields.index, ("position", "slot"))


@dataclass(frozen=True)
class Decoder:
    """A language model, compiled for one profile."""

    plan: Plan
    weights: Weights
    layout: CacheLayout
    inputs: tuple[str, ...]
    """The names of its method's inputs, in order."""


class Runner:
    def __init__(self, gpu: Gpu, decoder: Decoder) -> None:
        self.executable = _load(gpu, decoder)
        self.layout = decoder.layout
        self._ports = {name: position for position, name in enumerate(decoder.inputs)}
        method = decoder.plan.methods[METHOD]
        self._unchanged = [Fed(port.largest) for port in method.inputs]
        self.vocabulary = method.inputs[self._ports["history"]].largest[1]
        self.can_repeat = not ("position" in self._ports or method.flow)
        """An exported model's sizes change with each step."""
        self._sent: dict[str, tuple[list[object], Fed]] = {}
        """What some of the inputs hold now, so that they need not be uploaded again."""
        self._unclean: set[tuple[str, int]] = set()
        """The inputs and lanes in which an earlier sequence may have left something other than zeros."""

    def reset(self) -> None:
        """After an interruption, at any point."""
        self._sent.clear()
        if not self.executable.state_is_whole:
            self.executable.reset()

    def submit(self, step: Step, *, is_idle: bool) -> Pending:
        """`is_idle` says that no earlier step is in flight."""
        call = self._call(step)
        if step.repeats > 1:
            return self.executable.repeat(METHOD, *call, self._repeated(step))
        self._write_masks(step)
        return self.executable.submit(METHOD, *call, is_idle=is_idle)

    def begin(self, step: Step) -> Callable[[], Pending]:
        """Submit all but the sampler, while the masks are worked out. The function then submits that."""
        submit_sampler = self.executable.begin(METHOD, *self._call(step), late=self._ports["forbidden"])

        def finish() -> Pending:
            self._write_masks(step)
            return submit_sampler()

        return finish

    def _call(self, step: Step) -> tuple[list[Array | Fed], set[int], dict[int, int]]:
        """Bring the lanes up to date. Gives the inputs, the outputs to read, and those to feed back."""
        for lane, position, slots in step.pages:
            self._write("pages", lane * self.layout.context + position, slots)
        for run in step.admitted:
            self._prepare_lane(run)

        inputs: list[Array | Fed] = list(self._unchanged)
        for name, given in (self._batch(step) | self._sampling(step)).items():
            inputs[self._ports[name]] = given
        outputs, feed = ({_TOKENS}, {_TOKENS: self._ports["previous"]}) if step.sampled else (set(), {})
        for run, _ in step.sampled:
            sequence = run.sequence
            if sequence.wants_logits:
                outputs.add(_LOGITS)
            if sequence.wants_logprobs:
                outputs.add(_LOGPROBS)
            if sequence.sampling.has_penalty:
                feed[_HISTORY] = self._ports["history"]
        return inputs, outputs, feed

    def _repeated(self, step: Step) -> dict[int, Array]:
        """The inputs that change from one repeat to the next, for each after the first."""
        repeats = range(1, step.repeats)
        later = {self._ports["places"]: np.array([_places(step, n) for n in repeats])}
        if not all(run.sequence.sampling.is_greedy for run in step.runs):
            self._sent.pop("settings", None)
            later[self._ports["settings"]] = np.array([_settings(step, n) for n in repeats], np.float32)
        return later

    def _write_masks(self, step: Step) -> None:
        """A row whose mask is missing is sampled all the same, and the scheduler ignores its token."""
        for run, _ in step.sampled:
            if run.sequence.matcher and not run.sequence.awaits_mask:
                self._steer("forbidden", run, run.sequence.matcher.forbidden)

    def collect(self, call: Pending) -> tuple[list[int], Array | None, Array | None]:
        """The sampled tokens, and their logits and log-probabilities if any sequence wants them."""
        results = call.result()
        tokens = [] if results[_TOKENS] is None else results[_TOKENS].ravel().tolist()
        return tokens, results[_LOGITS], results[_LOGPROBS]

    def _prepare_lane(self, run: Run) -> None:
        sampling, lane = run.sequence.sampling, run.lane.number
        if sampling.has_penalty:
            self._write("history", lane * self.vocabulary, self._history(run))
        for name, dtype in (("bias", np.float32), ("forbidden", np.int32)):
            if (name, lane) in self._unclean:
                self._steer(name, run, np.zeros(self._unchanged[self._ports[name]].shape[1], dtype))
                self._unclean.remove((name, lane))
        if sampling.logit_bias or sampling.suppressed:
            bias = np.zeros(self.vocabulary, np.float32)
            bias[list(sampling.logit_bias)] = list(sampling.logit_bias.values())
            bias[[token for token in sampling.suppressed if 0 <= token < len(bias)]] = SUPPRESSED
            self._steer("bias", run, bias)

    def _steer(self, name: str, run: Run, row: Array) -> None:
        self._unclean.add((name, run.lane.number))
        self._write(name, run.lane.number * len(row), row)

    def _batch(self, step: Step) -> dict[str, Array | Fed]:
        segments = step.segments
        if "position" in self._ports:
            tokens = self._ints("tokens", [step.tokens])
            return {"tokens": tokens, "position": np.array([segments[0].position], np.int32)}
        longest = max(segment.position + segment.length for segment in segments)
        batch = {
            "tokens": self._ints("tokens", step.tokens),
            "places": _places(step),
            "rows": self._ints(
                "rows", [segment.first + segment.length - 1 for _, segment in step.sampled] or [0]
            ),
            "longest": np.array([rounded_length(longest)], np.int32),
        }
        # When each segment is one token, attention reads only the places.
        is_read = len(step.tokens) > len(segments) or self.layout.snapshots
        shape = (len(segments), len(Segment._fields))
        return batch | {"segments": np.array(segments, np.int32) if is_read else Fed(shape)}

    def _sampling(self, step: Step) -> dict[str, Array | Fed]:
        rows, width = _settings(step), len(Settings._fields)
        return {
            "settings": self._changed("settings", rows, np.float32) if rows else Fed((1, width)),
            "lanes": self._ints("lanes", [segment.lane for _, segment in step.sampled] or [0]),
            "draws": np.array([any(row.noise for row in rows)], np.int32),
        }

    def _history(self, run: Run) -> Array:
        tokens, prompt_length = run.sequence.tokens, run.sequence.prompt_length
        history = 2 * np.bincount(np.array(tokens[prompt_length:], np.intp), minlength=self.vocabulary)
        history[tokens[:prompt_length]] |= 1
        return history

    def _ints(self, name: str, values: list[int] | list[list[int]]) -> Array | Fed:
        return self._changed(name, values, np.int32)

    def _changed(self, name: str, values: list[Any], dtype: type) -> Array | Fed:
        if (sent := self._sent.get(name)) and sent[0] == values:
            return sent[1]
        array: Array = np.array(values, dtype)
        self._sent[name] = list(values), Fed(array.shape)
        return array

    def _write(self, name: str, offset: int, values: Array) -> None:
        self.executable.write_input(METHOD, self._ports[name], offset, values)


def _settings(step: Step, ahead: int = 0) -> list[Settings]:
    return [
        run.sequence.sampling.settings(run.sequence.seeds, segment.position + segment.length + ahead)
        for run, segment in step.sampled
    ]


def _places(step: Step, ahead: int = 0) -> Array:
    places = np.empty((len(step.tokens), len(Place._fields)), np.int32)
    for number, (run, (first, length, lane, start, *_)) in enumerate(
        zip(step.runs, step.segments, strict=True)
    ):
        rows, position = places[first : first + length], start + ahead
        rows[:] = Place(position, lane, run.slots[position] if len(run.slots) else 0, number)
        if length > 1:
            rows[:, _POSITION] = np.arange(position, position + length)
            rows[:, _SLOT] = run.slots[position : position + length] if len(run.slots) else 0
    return places


def _load(gpu: Gpu, decoder: Decoder) -> Executable:
    with progress("Loading", decoder.plan.weight_bytes) as advance:

        def counted(read: ReadPieces) -> Sequence[Array]:
            pieces = read()
            advance(sum(piece.nbytes for piece in pieces))
            return pieces

        return Executable(
            gpu, decoder.plan, {key: partial(counted, read) for key, read in decoder.weights.items()}
        )
