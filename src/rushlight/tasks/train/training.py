"""A run of training on a device: its steps, and the state that they change."""

from __future__ import annotations

import math
import signal
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rushlight.api.model import Model
from rushlight.core.dtypes import Array
from rushlight.core.errors import FormatError, InputError
from rushlight.formats.files import blaming
from rushlight.frontends.objective import Objective, name_of
from rushlight.ir import Graph
from rushlight.plan.schema import Port
from rushlight.plan.storage import encode
from rushlight.runtime.gpu import Gpu
from rushlight.tasks.train.checkpoint import Progress, write_checkpoint
from rushlight.tasks.train.methods import GRADIENT, Optimizer, training_methods


class Training:
    """`others` are further methods, which may read the parameters. `fuse` is the compiler's option."""

    def __init__(
        self,
        gpu: Gpu,
        objective: Objective,
        optimizer: Optimizer,
        others: Mapping[str, Graph] | None = None,
        *,
        fuse: bool = True,
    ) -> None:
        graphs = training_methods(objective, optimizer)
        self.executable = Model(graphs | dict(others or {}), fuse=fuse).load(gpu)
        self.progress = Progress()
        self._optimizer = optimizer
        self._has_buffers = bool(objective.graph.updates)
        self._positions = {name_of(state): position for position, state in enumerate(graphs["state"].outputs)}

    def backward(self, inputs: Sequence[Array]) -> float:
        """Add a batch's gradients to those since the last update, and give its loss.

        If it fails on the device or is interrupted, those gradients are lost, and nothing else has changed.
        """
        before, lost = self.progress, Progress(self.progress.steps)
        try:
            pending = self.executable.submit("backward", [*inputs, np.array(not before.batches)])
            self.progress = lost
        except KeyboardInterrupt:
            self.progress, self.executable.state_is_whole = lost, True
            raise
        loss, square = (x.item() for x in pending.result())
        if not math.isfinite(loss + square):
            what = f"the loss is {loss}" if not math.isfinite(loss) else "the gradients are not finite"
            raise InputError(
                f"{what} in step {before.steps + 1}, so the parameters were left as they were; "
                "check the batch, or lower the learning rate"
            )
        with _uninterrupted():
            if self._has_buffers:
                self.executable.submit("keep_buffers", []).result()
            self.progress = Progress(before.steps, before.batches + 1, math.sqrt(square))
        return float(loss)

    def update(self, lr: float, divisor: float, max_norm: float | None) -> float:
        """Step along the summed gradients over `divisor`, and give their norm before any clipping."""
        step, norm = self.progress.steps + 1, self.progress.norm / divisor
        clipping = 1.0 if max_norm is None else min(1.0, max_norm / (norm + 1e-6))
        settings = np.array([clipping / divisor, lr, *self._optimizer.coefficients(step)], np.float32)
        with _uninterrupted():
            self.executable.submit("update", [settings]).result()
            self.progress = Progress(step)
        return norm

    def read(self, names: Sequence[str]) -> dict[str, Array]:
        """One at a time, so that little staging memory is needed."""
        positions = {name: self._positions[name] for name in names}
        return {
            name: self.executable.submit("state", [], [at]).result()[at] for name, at in positions.items()
        }

    def save(self, path: Path, notes: Mapping[str, Any]) -> None:
        write_checkpoint(path, self.progress, self.read(self._names(self.progress)), notes)

    def restore(self, path: Path, progress: Progress, tensors: Mapping[str, Array]) -> None:
        """Take up what `read_checkpoint` found, if all of it fits."""
        outputs = self.executable.plan.methods["state"].outputs
        ports = {
            n: port for n in self._names(progress) if isinstance(port := outputs[self._positions[n]], Port)
        }
        with blaming(path):
            for name in sorted(ports.keys() | tensors.keys()):
                if name not in ports or name not in tensors or tensors[name].shape != ports[name].largest:
                    raise FormatError(
                        f"it differs from this run in {name[:80]!r}; use the model, the frozen parameters "
                        "and the optimiser that it was saved with"
                    )
        with _uninterrupted(), self.executable.in_use():
            for name, port in ports.items():
                self.executable.gpu.upload(
                    self.executable.buffers[port.buffer], encode(tensors[name], port.storage)
                )
            self.progress = progress

    def _names(self, progress: Progress) -> list[str]:
        """Just after an update, the gradients no longer matter."""
        return [name for name in self._positions if progress.batches or not name.endswith(f":{GRADIENT}")]


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Puts Ctrl-C off, so that the host's counts always agree with the device's state."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
        yield
        return
    caught: list[tuple[Any, ...]] = []
    signal.signal(signal.SIGINT, lambda *arguments: caught.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    if caught:
        handler(*caught[0])
