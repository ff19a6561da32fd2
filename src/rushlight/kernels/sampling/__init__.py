"""Kernels that choose a token: two dispatches for the best one, and eight for a draw.

Nothing is sorted. A token's key says how far its score lies below the best, and top-k and top-p each find
the last key to keep from two histograms, a coarse one and a fine one. These hold integers, so the order in
which workgroups add to them does not matter.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.sampling import SETTINGS
from rushlight.ir.graph import Value
from rushlight.ir.sampling import Choose
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Launch, Route, Stored, Task, scratch

_PIECE = 1024
_BINS = 32 * 32
_HISTOGRAMS = 4
# Each histogram is followed by what the dispatch that filled it knew of the cut.
_TALLY_WORDS = _BINS + 4


def choice_routes(task: Task) -> Iterator[Route]:
    if task.node.op == Choose(draws=False):
        yield Route("argmax", lambda: list(_Choice(task).best()))
    else:
        yield Route("sample", lambda: list(_Choice(task).draw()))


class _Choice:
    def __init__(self, task: Task) -> None:
        self.task = task
        logits, seen, settings, self.counter = task.node.inputs
        self.settings = {name: ir.select(settings, 0, place) for place, name in enumerate(SETTINGS)}
        penalty = self.settings.pop("repetition_penalty")
        self.penalized = ir.where(seen, ir.where(logits < 0, logits * penalty, logits / penalty), logits)
        self.count = expr.upper(logits.shape[0])
        self.pieces = -(-self.count // _PIECE)
        self.leaders = scratch("leaders", (self.pieces, 4))
        self.scores = scratch("scores", (self.count,))
        self.survey = scratch("survey", (1, 4))
        self.tallies = scratch("tallies", (_HISTOGRAMS * _TALLY_WORDS,), DType.I32)

    def best(self) -> Iterator[Launch]:
        kernel = self._kernel("argmax", self.penalized, self.leaders)
        yield self._launch(kernel, "sampling/pieces", self.pieces, surveys=False)
        yield self._winner()

    def draw(self) -> Iterator[Launch]:
        # The scores are stored once, so that every later dispatch works out the very same keys.
        kernel = self._kernel("sample_survey", self.penalized, self.leaders, settings=True)
        kernel.writer("keep_score", self.scores)
        yield self._launch(kernel, "sampling/pieces", self.pieces, surveys=True)

        kernel = self._kernel("sample_survey", None, self.survey, settings=True)
        tallies = kernel.raw_array(self.tallies, "u32")
        yield self._launch(kernel, "sampling/winner", 1, surveys=True, tallies=tallies)

        for stage in range(_HISTOGRAMS + 1):
            draws = stage == _HISTOGRAMS
            name, target = ("sample_draw", self.leaders) if draws else ("sample_cut", None)
            kernel = self._kernel(name, self.scores(), target, settings=True)
            if draws:
                kernel.reader("counter", self.counter)
            kernel.reader("load_survey", self.survey(), run=4)
            tallies = kernel.raw_array(self.tallies, "atomic<u32>")
            yield self._launch(
                kernel, "sampling/cut", self.pieces, surveys=False, tallies=tallies, stage=stage
            )
        yield self._winner()

    def _winner(self) -> Launch:
        kernel = self._kernel("argmax", None, None)
        kernel.writer("store_token")
        return self._launch(kernel, "sampling/winner", 1, surveys=False)

    def _kernel(
        self, name: str, scores: Value | None, target: Stored | None, settings: bool = False
    ) -> Kernel:
        """One that reads scores, or else each piece's leader."""
        kernel = Kernel(name, self.task)
        if scores is None:
            kernel.reader("load_leader", self.leaders(), run=4)
        else:
            kernel.reader("load_score", scores)
        for setting, value in self.settings.items() if settings else ():
            kernel.reader(setting, value)
        if target is not None:
            kernel.writer("store_leader", target, run=4)
        return kernel

    def _launch(self, kernel: Kernel, template: str, groups: int, **constants: Any) -> Launch:
        return kernel.launch(
            template,
            threads=kernel.threads(32 if self.task.profile.software else 256),
            groups=groups,
            flops=groups * _PIECE,
            count=self.count,
            pieces=self.pieces,
            piece=_PIECE,
            bins=_BINS,
            histograms=_HISTOGRAMS,
            tally_words=_TALLY_WORDS,
            **constants,
        )
