"""A serialised table of values, filled in with the IR that computes them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import FormatError
from rushlight.core.expr import Expr
from rushlight.core.time_limit import check_time
from rushlight.formats.flatbuffer import pick
from rushlight.formats.records import References, SymInt, Tensor
from rushlight.ir.tracing import current_trace
from rushlight.ops import LOWERINGS
from rushlight.ops.registry import lower

# One lowering may serve an op and its twin that returns a little more, as a pool does its indices.
_SPARE_RESULTS = 3


class Scope:
    """The values of a method, or of one delegate call. Tensors that ops write in place become state."""

    def __init__(
        self, name: str, records: Sequence[object], cache_dtype: DType, widened: Mapping[DType, DType]
    ) -> None:
        self._name = name
        self._records = records
        self._cache_dtype = cache_dtype
        self._widened = widened
        self._values: dict[int, Any] = {}
        self._states: dict[int, ir.Value] = {}
        self._occupants: dict[object, int] = {}
        self._outer: tuple[Scope, Callable[[Any], Any]] | None = None

    def within(self, capture: Callable[[Any], Any]) -> Scope:
        """The scope of a branch or a loop, which sees each of this one's values through `capture`."""
        inner = Scope(self._name, self._records, self._cache_dtype, self._widened)
        inner._values = {position: capture(value) for position, value in self._values.items()}
        inner._states = {position: inner._values[position] for position in self._states}
        inner._occupants, inner._outer = dict(self._occupants), (self, capture)
        return inner

    @property
    def updates(self) -> dict[ir.Value, ir.Value]:
        return {
            state: self._values[at] for at, state in self._states.items() if self._values[at] is not state
        }

    def record(self, position: int) -> object:
        check_time()
        return pick(self._records, position, "value")

    def dtype(self, position: int) -> DType | None:
        record = self.record(position)
        return self._widened.get(record.dtype, record.dtype) if isinstance(record, Tensor) else None

    def members(self, position: int) -> tuple[int, ...]:
        """The values that a result stands for: several if it is a list."""
        record = self.record(position)
        return record.items if isinstance(record, References) else (position,)

    def get(self, position: int, *, nested: bool = False) -> Any:
        if position in self._values:
            return self._values[position]
        match record := self.record(position):
            case References() if not nested:
                return [None if item < 0 else self.get(item, nested=True) for item in record.items]
            case Tensor() if _place(record):
                return ir.reshape(self._values[self._base(position)], record.shape)
            case Tensor() if record.data is not None or 0 in record.shape:
                dtype = self._widened.get(record.dtype, record.dtype)
                self._values[position] = ir.cast(stored(record), dtype)
                return self._values[position]
            case Tensor() | SymInt() | References():
                raise FormatError("it is damaged: a value is read before it is computed")
        return record

    def set(self, position: int, value: Any) -> None:
        dtype = self._states[position].dtype if position in self._states else self.dtype(position)
        if dtype is not None and not isinstance(value, ir.Value | Expr | int | float):
            raise FormatError("it is damaged: a tensor is given what is no tensor")
        self._values[position] = value if dtype is None else ir.cast(value, dtype)
        self._occupants[_place(self.record(position))] = position

    def _base(self, position: int, *, cache: bool = False) -> int:
        """The value whose memory a tensor names.

        The exporter writes no instruction for a static view, and only gives it its base's place in memory.
        Memory that nothing has written is state, and its first record is the one that is no view.
        """
        if position in self._values:
            return position
        if place := _place(self.record(position)):
            if place in self._occupants:
                return self._occupants[place]
            position = next(at for at, record in enumerate(self._records) if _place(record) == place)
        self._declare_state(position, cache)
        return position

    def _declare_state(self, position: int, cache: bool) -> None:
        """Identical caches share their bytes in the file, so state is known by its place, never its key."""
        if self._outer:
            outer, capture = self._outer
            outer._declare_state(position, cache)
            self._states[position] = capture(outer._values[position])
            self.set(position, self._states[position])
            return
        record = self.record(position)
        if not isinstance(record, Tensor):
            raise FormatError("it is damaged: an op writes into what is not a tensor")
        # A cache with one number for each head holds a quantised cache's scales, which f16 would coarsen.
        is_narrowed = cache and record.dtype.is_float and record.shape[-1:] != (1,)
        dtype = self._cache_dtype if is_narrowed else self.dtype(position) or record.dtype
        is_zero = record.data is None or not _array(record).any()
        initial = None if is_zero else lambda: _array(record)
        state = ir.State(record.name or f"{self._name} value {position}", record.shape, dtype, initial)()
        self._states[position] = state
        self.set(position, state)

    def call(self, name: str, arguments: Sequence[int], results: Sequence[int]) -> None:
        mutated = [pick(arguments, position, "argument") for position in LOWERINGS[name].mutates]
        # Not `update_cache_with_indices`: a scatter could not report a value that is too large for f16.
        bases = [self._base(position, cache=name.endswith("cache")) for position in mutated]
        operands = [self.get(position) for position in arguments]
        records = list(map(self.record, results))
        # The file's bounds on the results are the room for any size that depends on data.
        bounds = [size for record in records if isinstance(record, Tensor) for size in record.shape]
        current_trace().capacity = max(bounds, default=0)
        values = lower(name, operands, [self.dtype(position) for position in results])
        count = len(values) - len(mutated)
        if values and not 0 <= count - len(results) <= (0 if mutated else _SPARE_RESULTS):
            raise FormatError(f"it is damaged: {name} has {len(results)} results")
        for position, record, value in zip(results, records, values, strict=False):
            self.set(position, _within_bounds(value, record))
        for base, value in zip(bases, values[count:], strict=True):
            self.set(base, ir.reshape(value, self._values[base].shape))


def _within_bounds(value: Any, record: object) -> Any:
    """A number that is read from a tensor has no bound in a file, but a tensor that it shapes has."""
    if not (isinstance(value, ir.Value) and isinstance(record, Tensor) and record.dynamic):
        return value
    for axis, (size, bound) in enumerate(zip(value.shape, record.shape, strict=False)):
        if expr.upper(size) > bound and current_trace().depends_on_data(size):
            ir.require_le(size, bound, "a size that depends on data is {left}, but must be at most {right}")
            value = ir.narrow(value, axis, 0, expr.minimum(size, bound))
    return value


def stored(record: Tensor) -> ir.Value:
    """A tensor whose elements are in the file."""
    if record.data is None or record.nbytes <= record.dtype.bits // 8:
        return ir.constant(_array(record))
    key = record.data.key + (f" in order {record.order}" if _is_permuted(record) else "")
    return ir.Constant(key, record.shape, record.dtype, lambda: _array(record))()


def _place(record: object) -> tuple[int, ...] | None:
    """An empty tensor takes no memory, so its place may be another's."""
    return record.place if isinstance(record, Tensor) and record.nbytes else None


def _is_permuted(record: Tensor) -> bool:
    return list(record.order) != sorted(record.order)


def _array(record: Tensor) -> Array:
    content = record.data.content[: record.nbytes] if record.data else b""
    flat = np.frombuffer(content, record.dtype.numpy)
    if not _is_permuted(record):
        return flat.reshape(record.shape)
    return flat.reshape([record.shape[axis] for axis in record.order]).transpose(np.argsort(record.order))
