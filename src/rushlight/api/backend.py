"""`torch.compile(model, backend="rushlight")`. PyTorch finds `backend` by the package's entry point."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import numpy as np

from rushlight.api.arrays import to_torch
from rushlight.api.device import Device, gpu_of
from rushlight.api.growing import Ceilings, Growing
from rushlight.api.model import Model, weight_type
from rushlight.api.program import Method
from rushlight.core.dtypes import float_type
from rushlight.core.errors import InputError
from rushlight.frontends.dynamo import Partition, Weight, is_weight, through_autograd, weight_of
from rushlight.frontends.dynamo.program import keeping_generator, new_seed, sizes_of, trace
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.owned import Allocation

_OPTIONS = {"device": None, "precision": "f32", "weights": None, "check_contents": True}
# A weight that ends this many programs in a row, each within a few calls, is being trained or is a cache.
# From then on it is uploaded with each call, which costs less than compiling for it.
_MOST_CHANGES = 3
_FEW_CALLS = 16

# All graphs on a device share its copy of a weight.
_pools: WeakKeyDictionary[Gpu, WeakValueDictionary[str, Allocation]] = WeakKeyDictionary()


def backend(
    module: Any, examples: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """`options` may hold `device`, `precision` and `weights`, as for `rushlight.compile`. No mode differs.

    With `check_contents=False`, a call sees only those changes to weights that PyTorch counts.
    """
    if unknown := [name for name in options or {} if name not in _OPTIONS]:
        raise InputError(f"there is no option {unknown[0]!r}; the options are: {', '.join(_OPTIONS)}")
    chosen: dict[str, Any] = {**_OPTIONS, **(options or {})}
    precision, weights = float_type("precision", chosen["precision"]), weight_type(chosen["weights"])
    model = partial(Model, precision=precision, weights=weights)
    return through_autograd(
        module,
        examples,
        lambda graph: _Graph(Partition(graph), chosen["device"], model, chosen["check_contents"]),
    )


@dataclass
class _Loaded:
    executable: Growing
    method: Method
    watchers: list[ref[Weight]]
    calls: int = 0


class _Graph:
    """One graph, with a program for each set of weights: Dynamo gives alike layers the same graph."""

    def __init__(
        self, partition: Partition, device: Device | None, model: Callable[..., Model], check_contents: bool
    ) -> None:
        self._weight_of = partial(weight_of, by_content=check_contents)
        self._partition = partition
        self._device = device
        self._model = model
        self._loaded: dict[tuple[str, ...], _Loaded] = {}
        self._slots: list[int] | None = None
        self._changes: Counter[int] = Counter()
        self._retired: list[ref[Weight]] = []
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> list[Any]:
        graph, sources = self._partition.on_device, self._partition.sources(arguments)
        if graph.is_empty:
            return self._partition.results(arguments, [])
        given = [sources[position] for position in graph.positions]
        with self._lock:
            if self._slots is None:
                constants = {
                    slot for slot, position in enumerate(graph.positions) if position >= len(arguments)
                }
                self._slots = [x for x in sorted(graph.fixed) if x in constants or is_weight(given[x])]
            weights = {slot: self._weight_of(given[slot]) for slot in self._slots}  # It counts any changes.
            self._slots = [slot for slot in self._slots if self._changes[slot] < _MOST_CHANGES]
            weights = {slot: weights[slot] for slot in self._slots}
            inputs = [x for slot, x in enumerate(given) if slot not in weights]
            loaded = self._load(weights, inputs)
        if loaded.executable.plan.random_key is not None:
            loaded.executable.manual_seed(new_seed())
        results = [to_torch(x) if isinstance(x, np.ndarray) else x for x in loaded.method.execute(inputs)]
        return self._partition.results(arguments, results)

    def _load(self, weights: Mapping[int, Weight], inputs: Sequence[Any]) -> _Loaded:
        key, gpu = tuple(weight.name for weight in weights.values()), gpu_of(self._device)
        if (loaded := self._loaded.get(key)) is None or loaded.executable.gpu is not gpu:
            program, model = self._partition.on_device.holding(weights), self._model

            def build(ceilings: Ceilings) -> Model:
                return model({"forward": trace(program, ceilings["forward"])})

            pool = _pools.setdefault(gpu, WeakValueDictionary())
            with keeping_generator():
                executable = Growing(gpu, build, {"forward": sizes_of(program, inputs)}, pool)
            loaded = self._loaded[key] = _Loaded(executable, Method(executable, "forward"), [])
            loaded.watchers += [ref(x, partial(self._retire, key, slot)) for slot, x in weights.items()]
        loaded.calls += 1
        if loaded.calls == _FEW_CALLS:
            for slot in weights:
                del self._changes[slot]
        return loaded

    def _retire(self, key: tuple[str, ...], slot: int, _: object) -> None:
        """A weight of this program has changed or gone."""
        self._changes[slot] += 1
        if (loaded := self._loaded.pop(key, None)) is not None:
            self._retired = loaded.watchers  # Its other weights may have changed too, and must be counted.
