"""One step's tokens as layers see them, and the kinds of state that layers keep between steps."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from rushlight import ir
from rushlight.core import expr
from rushlight.core.batch import CacheLayout, Place, Segment
from rushlight.core.dtypes import DType
from rushlight.ir import Value

SNAPSHOTS = 4
"""One for each step that may run ahead of the host, and one that stays near the end of the prompt."""


class Slots(NamedTuple):
    """Where a layer's keys and values go."""

    size: int
    pages: Value
    """`[lanes, context]`: the slot of each position."""
    of_tokens: Value
    """`[T]`"""


class Batch:
    """It declares `core.batch.BATCH_INPUTS`. Each layer asks it for its state, which completes the layout."""

    def __init__(self, trace: ir.Trace, layout: CacheLayout, cache_dtype: DType) -> None:
        def ints(*shape: expr.Size) -> Value:
            return trace.input(shape, DType.I32)

        self.layout = layout
        self.context = layout.context
        self.cache_dtype = cache_dtype
        self.tokens = ints(expr.symbol("tokens", 1, layout.chunk))
        self.size = self.tokens.shape[0]
        places = ints(self.size, len(Place._fields))
        self.positions, self.lanes, self._slots, self.segment_numbers = (
            ir.select(places, 1, column) for column in range(len(Place._fields))
        )
        self.segments = ints(expr.symbol("segments", 1, layout.lanes), len(Segment._fields))
        self._rows = ints(expr.symbol("rows", 1, layout.lanes))
        self._pages = ints(layout.lanes, layout.context)
        self.longest = expr.minimum(trace.element(ints(1), 0), layout.context)
        self.updates: dict[Value, Value] = {}
        """What each state holds after the step."""

    def wanted(self, x: Value) -> Value:
        """The rows of `x [T, ...]` whose logits are wanted."""
        return ir.take(x, self._rows, checked=False)

    def slots(self, window: int | None) -> Slots:
        """A layer with a window keeps a ring for each lane, if that is smaller than the shared slots."""
        lanes, chunk = self.layout.lanes, self.layout.chunk
        if window is None or lanes * (ring := window + chunk) >= self.context:
            self.layout = replace(self.layout, paged=True)
            return Slots(self.context, self._pages, self._slots)
        self.layout = replace(self.layout, rewind=chunk)
        laps = -(-self.context // ring)
        repeated = ir.broadcast_to(ir.reshape(ir.iota(lanes * ring), (lanes, 1, ring)), (lanes, laps, ring))
        places = self.lanes * (laps * ring) + self.positions
        of_tokens = ir.take(ir.reshape(repeated, [-1]), places, checked=False)
        return Slots(lanes * ring, ir.reshape(repeated, (lanes, laps * ring)), of_tokens)

    def recurrent_state(self, name: str, *shape: int) -> Value:
        """f32 `[snapshots, *shape]`. A segment reads its `state_in`, and must write its `state_out`."""
        self.layout = replace(self.layout, snapshots=SNAPSHOTS)
        return ir.State(name, (self.layout.lanes * SNAPSHOTS, *shape), DType.F32)()
