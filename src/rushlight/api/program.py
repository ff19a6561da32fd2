"""A loaded program and its methods."""

from __future__ import annotations

import logging
import operator
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self

import numpy as np

from rushlight.api.arrays import check_rounding, is_torch, to_array, to_torch
from rushlight.api.bundle import bundle_plans
from rushlight.api.growing import Growing
from rushlight.api.model import Model
from rushlight.core.dtypes import Array
from rushlight.core.errors import InputError
from rushlight.plan import schema
from rushlight.plan.schema import Port
from rushlight.runtime.calls import Fed
from rushlight.runtime.executor import Executable
from rushlight.runtime.results import Pending, Run
from rushlight.runtime.tensor import Tensor, as_input


class Method:
    """One entry point of a program. Get it from `Program.load_method`."""

    def __init__(self, executable: Executable | Growing, name: str) -> None:
        self._executable = executable
        self._name = name
        self._latest: Pending | None = None
        self._warned: set[int] = set()

    @property
    def last_run(self) -> Run:
        """Its `dispatches` are what the latest call really ran, in order, each with `kernel` and `route`."""
        return self._latest.run if self._latest else Run()

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Run the method. One output comes back bare, and several as a tuple."""
        if named:
            inputs += _in_order(named, self._executable.plan.methods[self._name].inputs[len(inputs) :])
        results = self.execute(inputs)
        return results[0] if len(results) == 1 else tuple(results)

    def execute(self, inputs: Sequence[Any], outputs: Iterable[int] | None = None) -> list[Any]:
        """Run the method. Torch tensors in give torch tensors out; anything else gives NumPy arrays.

        If any input is a `Tensor`, the outputs stay on the device as `Tensor`s.

        Args:
            inputs: one array, tensor or nested list for each input.
            outputs: the indices of the outputs to compute. The others come back as None, and the work that
                only they need is skipped. State is written either way.
        """
        plan = self._executable.plan.methods[self._name]
        if not isinstance(inputs, list | tuple):
            raise InputError(
                f"inputs must be a list with one item for each input, not {type(inputs).__name__}"
            )
        if len(inputs) != len(plan.inputs):
            raise InputError(f"{self._name} takes {len(plan.inputs)} inputs, but was given {len(inputs)}")
        given = [self._input(plan, position, x) for position, x in enumerate(inputs)]
        wanted = None if outputs is None else _output_indices(outputs, len(plan.outputs))
        keep = any(isinstance(x, Tensor) for x in inputs)
        self._latest = pending = self._executable.submit(self._name, given, wanted, keep=keep)
        results = pending.result()
        if any(map(is_torch, inputs)):
            return [to_torch(x) if isinstance(x, np.ndarray) else x for x in results]
        return results

    def _input(self, plan: schema.Method, position: int, value: Any) -> Array | Fed:
        dtype = plan.inputs[position].dtype
        if isinstance(value, Tensor):
            fed = as_input(value, self._executable.gpu, dtype, position)
            if not any(s.input == position and s.axis is None for s in plan.symbols):
                return fed
            value = value.numpy()  # It gives a position or a size, which the host needs.
        array = to_array(value, dtype, position)
        if (loss := check_rounding(array, f"input {position}")) and position not in self._warned:
            self._warned.add(position)
            logging.getLogger("rushlight").warning("rushlight: %s", loss)
        return array


class Program:
    """A model on a device. Get it from `rushlight.load` or `rushlight.compile`."""

    def __init__(self, executable: Executable | Growing, model: Model | None) -> None:
        self._executable = executable
        self._model = model
        self._methods = {name: Method(executable, name) for name in executable.plan.methods}

    @property
    def method_names(self) -> set[str]:
        return set(self._methods)

    def load_method(self, name: str) -> Method:
        if not isinstance(name, str) or name not in self._methods:
            raise InputError(
                f"there is no method {name!r}; use load_method with one of: {', '.join(self._methods)}"
            )
        return self._methods[name]

    def __call__(self, /, *inputs: Any, **named: Any) -> Any:
        """Run `forward`. One output comes back bare, and several as a tuple."""
        return self.load_method("forward")(*inputs, **named)

    def bundle(self, folder: str | os.PathLike[str]) -> None:
        """Write a folder that runs this program in a browser, from any static host. State starts afresh.

        The folder must be new, empty, or an earlier bundle, which is then replaced.
        """
        if self._model is None:
            raise InputError("this program was loaded from a bundle; copy that folder instead")
        bundle_plans(self._model.compile, folder)

    def reset(self) -> None:
        """Put caches and mutable buffers back to how they started."""
        self._executable.reset()

    def manual_seed(self, seed: int) -> None:
        """Start the model's random numbers afresh. The same seed then gives the same results."""
        self._executable.manual_seed(seed)

    def close(self) -> None:
        """Return the program's GPU memory."""
        self._executable.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _in_order(named: Mapping[str, Any], ports: Sequence[Port]) -> tuple[Any, ...]:
    names = [port.name for port in ports if port.name is not None]
    if len(names) < len(ports):
        raise InputError("this program's inputs have no names; pass them by position")
    if sorted(names) != sorted(named):
        raise InputError(f"the inputs left to give by name are {names}, not {list(named)}")
    return tuple(named[name] for name in names)


def _output_indices(outputs: Iterable[int], count: int) -> list[int]:
    """Booleans are refused, since a mask such as [True, True] would pass for the indices [1, 1]."""
    with suppress(TypeError):
        given = list(outputs)
        if all(not isinstance(i, bool) and operator.index(i) in range(count) for i in given):
            return [int(i) for i in given]
    raise InputError(f"outputs must list indices from 0 to {count - 1}, not {outputs!r}")
