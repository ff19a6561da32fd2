"""A program that is compiled again when one of its sizes outgrows the memory planned for it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection, Mapping, MutableMapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TypeAlias
from weakref import WeakValueDictionary

import numpy as np

from rushlight.api.model import Model
from rushlight.core.dtypes import Array
from rushlight.core.errors import CapacityError, DeviceError, UnsupportedError
from rushlight.ir.graph import Graph, substitute
from rushlight.ir.leaves import State
from rushlight.ir.tracing import CAPACITY
from rushlight.plan.schema import Plan
from rushlight.runtime.calls import Fed
from rushlight.runtime.executor import Executable
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.owned import Allocation
from rushlight.runtime.results import Pending

Ceilings: TypeAlias = Mapping[str, Mapping[tuple[int, int | None], int]]
"""For each method, the largest size of an input's axis. An axis of None is an integer input's value."""


class Growing:
    """Stands in for an `Executable`. Each one that it loads takes over the last one's weights and state."""

    def __init__(
        self,
        gpu: Gpu,
        build: Callable[[Ceilings], Model],
        sizes: Ceilings,
        pool: MutableMapping[str, Allocation] | None = None,
    ) -> None:
        """`sizes` lists what may grow, with the first call's sizes."""
        self.gpu = gpu
        self._build = build
        self._pool = WeakValueDictionary() if pool is None else pool
        self._states: dict[State, State] = {}
        self._lock = threading.Lock()
        roomy = {name: {place: _roomy(size) for place, size in of.items()} for name, of in sizes.items()}
        self._ceilings, self._executable = self._load(roomy, sizes)

    @property
    def plan(self) -> Plan:
        return self._executable.plan

    def submit(
        self,
        name: str,
        inputs: Sequence[Array | Fed],
        outputs: Collection[int] | None = None,
        *,
        keep: bool = False,
    ) -> Pending:
        with self._lock:
            ceilings = self._ceilings[name]
            sizes = {
                at: size if at == CAPACITY else _size(inputs[at[0]], at[1]) for at, size in ceilings.items()
            }
            if any(sizes[place] > ceiling for place, ceiling in ceilings.items()):
                self._grow(name, sizes)
            while True:
                try:
                    return self._executable.submit(name, inputs, outputs, keep=keep)
                except CapacityError as error:
                    if not self._executable.state_is_whole:  # The call cannot be made again.
                        raise
                    sizes[CAPACITY] = error.needed
                self._grow(name, sizes)

    @property
    def ceilings(self) -> Ceilings:
        return self._ceilings

    def _grow(self, name: str, sizes: Mapping[tuple[int, int | None], int]) -> None:
        with (old := self._executable).in_use():  # It raises if the program is closed.
            roomy = {at: max(self._ceilings[name].get(at, 0), _roomy(size)) for at, size in sizes.items()}
        self._ceilings, self._executable = self._load(
            {**self._ceilings, name: roomy}, {**self._ceilings, name: dict(sizes)}
        )
        self._executable.state_is_whole = old.state_is_whole

    def manual_seed(self, seed: int) -> None:
        with self._lock:
            self._executable.manual_seed(seed)

    def reset(self) -> None:
        with self._lock:
            self._executable.reset()

    def poison_scratch(self) -> None:
        self._executable.poison_scratch()

    def close(self) -> None:
        with self._lock:
            self._executable.close()

    def _load(self, roomy: Ceilings, exact: Ceilings) -> tuple[Ceilings, Executable]:
        """With room to grow, if the device's limits leave any."""
        if roomy != exact:
            with suppress(UnsupportedError, DeviceError):
                return roomy, self._compile(roomy)
        return exact, self._compile(exact)

    def _compile(self, ceilings: Ceilings) -> Executable:
        model = self._build(ceilings)
        model = replace(model, graphs={name: self._keyed(graph) for name, graph in model.graphs.items()})
        return Executable(self.gpu, *model.compile(self.gpu.profile), self._pool)

    def _keyed(self, graph: Graph) -> Graph:
        """Every state gets starting values, those of the first trace. Only then has it a key in the pool."""
        replacements = {}
        for value in {*graph.updates, *(node.outputs[0] for node in graph.nodes())}:
            if isinstance(op := value.op, State):
                initial = op.initial or partial(np.zeros, op.shape, op.dtype.numpy)
                replacements[value] = self._states.setdefault(op, replace(op, initial=initial))()
        return substitute(graph, replacements)


def _roomy(size: int) -> int:
    """The next power of two, so that a sequence which grows by one is compiled only a few times."""
    return 1 << max(size - 1, 0).bit_length()


def _size(given: Array | Fed, axis: int | None) -> int:
    """An input of the wrong rank asks for no room, and the call then refuses it."""
    if axis is None:
        return 0 if isinstance(given, Fed) or given.ndim else int(given)
    return given.shape[axis] if axis < len(given.shape) else 0
