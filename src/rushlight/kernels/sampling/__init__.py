"""Kernels that sample a token for each row: two dispatches if all are greedy, and eight if any draws.

Nothing is sorted. A token's key says how far its score lies below the best, and top-k and top-p each find
the last key to keep from two histograms, a coarse one and a fine one. These hold integers, so the order in
which workgroups add to them does not matter.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rushlight import ir
from rushlight.core import expr
from rushlight.core.batch import Settings
from rushlight.core.dtypes import DType
from rushlight.ir.graph import Value
from rushlight.ir.sampling import Likeliest, Sample
from rushlight.kernels.builder import Kernel
from rushlight.kernels.task import Launch, Route, Stored, Task, at_most, scratch

_PIECE = 1024
_BINS = 32 * 32
_HISTOGRAMS = 4
# Each histogram is followed by what the dispatch that filled it knew of the cut.
_TALLY_WORDS = _BINS + 4


def sample_routes(task: Task) -> Iterator[Route]:
    assert isinstance(task.node.op, Sample)
    yield Route("argmax", lambda: list(_Sampler(task).best()), at_most(task.node.op.draws, 0))
    yield Route("sample", lambda: list(_Sampler(task).draw()))


def likeliest_routes(task: Task) -> Iterator[Route]:
    yield Route("likeliest", lambda: list(_likeliest(task)))


def _likeliest(task: Task) -> Iterator[Launch]:
    """Each piece of the vocabulary ranks its own tokens, and then one workgroup a row ranks theirs."""
    op = task.node.op
    assert isinstance(op, Likeliest)
    scores, tokens = task.node.inputs
    rows, count = scores.shape[0], expr.upper(scores.shape[1])
    pieces = -(-count // _PIECE)
    finalists = scratch("finalists", (rows, pieces * op.count, 4))
    for is_final in (False, True):
        kernel, groups = Kernel("likeliest", task), rows * (1 if is_final else pieces)
        kernel.reader("load_score", scores)
        if is_final:
            kernel.reader("load_token", ir.cast(tokens, DType.I32))
            kernel.reader("load_finalist", finalists(), run=4)
            kernel.writer("store_entry")
        else:
            kernel.writer("store_finalist", finalists, run=4)
        yield kernel.launch(
            "sampling/likeliest",
            threads=kernel.threads(32 if task.profile.software else 256),
            groups=groups,
            flops=groups * _PIECE * op.count,
            count=count,
            pieces=pieces,
            piece=_PIECE,
            ranks=op.count,
            unlikely=op.UNLIKELY,
            is_final=is_final,
            surveys=True,
        )


class _Sampler:
    def __init__(self, task: Task) -> None:
        self.task = task
        self.given, settings = task.node.inputs
        self.settings = {name: ir.select(settings, 1, place) for place, name in enumerate(Settings._fields)}
        self.rows, self.count = self.given.shape[0], expr.upper(self.given.shape[1])
        self.pieces = -(-self.count // _PIECE)
        self.leaders = scratch("leaders", (self.rows, self.pieces, 4))
        self.scores = scratch("scores", (self.rows, self.count))
        self.survey = scratch("survey", (self.rows, 1, 4))
        self.tallies = scratch("tallies", (self.rows, _HISTOGRAMS * _TALLY_WORDS), DType.I32)

    def best(self) -> Iterator[Launch]:
        kernel = self._kernel("argmax", self.given, self.leaders)
        yield self._launch(kernel, "pieces", self.pieces, surveys=False)
        yield self._winner()

    def draw(self) -> Iterator[Launch]:
        # The scores are stored once, so that every later dispatch works out the very same keys.
        kernel = self._kernel("sample_survey", self.given, self.leaders, settings=True)
        kernel.writer("keep_score", self.scores)
        yield self._launch(kernel, "pieces", self.pieces, surveys=True)

        kernel = self._kernel("sample_survey", None, self.survey, settings=True)
        yield self._launch(kernel, "winner", 1, surveys=True, tallies=kernel.raw_array(self.tallies, "u32"))

        for stage in range(_HISTOGRAMS + 1):
            name, target = ("sample_draw", self.leaders) if stage == _HISTOGRAMS else ("sample_cut", None)
            kernel = self._kernel(name, self.scores(), target, settings=True)
            kernel.reader("load_survey", self.survey(), run=4)
            tallies = kernel.raw_array(self.tallies, "atomic<u32>")
            yield self._launch(kernel, "cut", self.pieces, surveys=False, tallies=tallies, stage=stage)
        yield self._winner()

    def _winner(self) -> Launch:
        kernel = self._kernel("argmax", None, None)
        kernel.writer("store_token")
        return self._launch(kernel, "winner", 1, surveys=False)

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

    def _launch(self, kernel: Kernel, template: str, groups_a_row: int, **constants: Any) -> Launch:
        return kernel.launch(
            f"sampling/{template}",
            threads=kernel.threads(32 if self.task.profile.software else 256),
            groups=self.rows * groups_a_row,
            flops=self.rows * groups_a_row * _PIECE,
            count=self.count,
            pieces=self.pieces,
            piece=_PIECE,
            bins=_BINS,
            histograms=_HISTOGRAMS,
            tally_words=_TALLY_WORDS,
            **constants,
        )
