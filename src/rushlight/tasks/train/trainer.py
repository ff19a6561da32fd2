"""`rushlight.Trainer`."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from rushlight.api.arrays import to_array
from rushlight.api.device import Device, gpu_of
from rushlight.api.export_support import require_package
from rushlight.api.load import read_model
from rushlight.core.dtypes import Array
from rushlight.core.errors import InputError
from rushlight.formats.files import File, blaming
from rushlight.frontends.objective import name_of
from rushlight.frontends.pte.training import objective_of
from rushlight.ir import State
from rushlight.tasks.train.checkpoint import read_checkpoint
from rushlight.tasks.train.options import amount, read_optimizer
from rushlight.tasks.train.training import Training

if TYPE_CHECKING:
    from rushlight.frontends.export.joint import Joint


class Trainer:
    """Trains a model on a GPU. Its parameters, their gradients and the optimiser's moments stay there.

    Args:
        model: an `nn.Module` that returns its loss first, or the path or the bytes of a training `.pte`.
        args: a module's example positional arguments.
        kwargs: its example keyword arguments.
        dynamic_shapes: as for `rushlight.compile`.
        data: the `.ptd` files that hold a `.pte`'s external weights.
        optimizer: "adamw" or "sgd".
        lr: the learning rate.
        max_grad_norm: gradients whose joint norm is larger are scaled down to it.
        gradient_accumulation_steps: how many calls of `step` make one update, from their mean gradient.
        frozen: the names of parameters or submodules to leave as they are.
        device: by default, one shared device on the best adapter.
        options: the optimiser's, with torch's defaults: `betas`, `eps`, `weight_decay` and `amsgrad`; or
            `momentum`, `dampening`, `weight_decay` and `nesterov`.
    """

    def __init__(
        self,
        model: Any,
        args: Sequence[Any] | None = None,
        kwargs: Mapping[str, Any] | None = None,
        *,
        dynamic_shapes: Any = None,
        data: File | Sequence[File] | None = None,
        optimizer: str = "adamw",
        lr: float = 1e-3,
        max_grad_norm: float | None = None,
        gradient_accumulation_steps: int = 1,
        frozen: Sequence[str] = (),
        device: Device | None = None,
        **options: Any,
    ) -> None:
        self.lr = lr
        rule = read_optimizer(optimizer, options)
        self._max_norm = None if max_grad_norm is None else amount("max_grad_norm", max_grad_norm)
        if self._max_norm == 0:
            raise InputError("a max_grad_norm of 0 would stop all learning; pass None to turn clipping off")
        self._batches = gradient_accumulation_steps
        if not isinstance(self._batches, int) or self._batches < 1:
            raise InputError(f"gradient_accumulation_steps must be an int from 1 up, not {self._batches!r}")
        if not isinstance(frozen, list | tuple | set) or not all(isinstance(name, str) for name in frozen):
            raise InputError(f"frozen must be a list of names, not {frozen!r:.80}")
        gpu = gpu_of(device)
        self._joint: Joint | None = None
        if isinstance(model, str | os.PathLike | bytes | bytearray | memoryview):
            if dynamic_shapes is not None:
                raise InputError("a .pte's shapes are settled; leave dynamic_shapes out")
            graphs = read_model(model, data, "f32", "f32").graphs
            with blaming(model):
                objective = objective_of(graphs)
        else:
            if data is not None:
                raise InputError("a module holds its own weights; leave `data` out, which is for a .pte")
            require_package("torch", "Trainer")
            from rushlight.frontends.export import joint

            self._joint = joint.Joint(model, args, kwargs, dynamic_shapes)
            objective = self._joint.objective
        trained = objective.without(frozen)
        self._training = Training(gpu, trained, rule)
        self._changing = [*map(name_of, trained.parameters), *map(name_of, trained.graph.updates)]
        self._parameters = objective.parameters
        self._grad_norm: float | None = None
        self._lock = threading.Lock()

    @property
    def lr(self) -> float:
        """It may be set between steps, at no cost."""
        return self._lr

    @lr.setter
    def lr(self, lr: float) -> None:
        self._lr = amount("lr", lr)

    @property
    def steps(self) -> int:
        """How many times the parameters have been updated."""
        return self._training.progress.steps

    @property
    def grad_norm(self) -> float | None:
        """The norm of the latest update's gradients, before clipping."""
        return self._grad_norm

    def step(self, /, *args: Any, **kwargs: Any) -> float:
        """Train on one batch, and give its loss.

        If the loss or a gradient is not finite, it raises, and the parameters and buffers stay as they were.
        """
        ports = self._training.executable.plan.methods["backward"].inputs[:-1]
        if self._joint is None and (kwargs or len(args) != len(ports)):
            raise InputError(f"a step takes {len(ports)} inputs, by position")
        inputs = self._joint.signature.flatten(args, kwargs) if self._joint else args
        arrays = [to_array(x, port.dtype, i) for i, (x, port) in enumerate(zip(inputs, ports, strict=True))]
        with self._lock:
            loss = self._training.backward(arrays)
            if (batches := self._training.progress.batches) >= self._batches:
                self._grad_norm = self._training.update(self._lr, batches, self._max_norm)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """Copies: for a module, what its `load_state_dict` takes; for a `.pte`, its parameters as arrays."""
        with self._lock:
            arrays = self._training.read(self._changing)
        if self._joint:
            return self._joint.state_dict(arrays)
        states = (x.op for x in self._parameters if isinstance(x.op, State))
        return {state.name: arrays[state.name] if state.name in arrays else _start(state) for state in states}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write all that `resume` needs to one file, which appears whole or not at all."""
        with self._lock:
            self._training.save(_as_path(path), {"lr": self._lr})

    def resume(self, path: str | os.PathLike[str]) -> None:
        """Go on from where a trainer with the same model and options was saved, at its learning rate."""
        progress, tensors, notes = read_checkpoint(path := _as_path(path))
        with self._lock:
            self._training.restore(path, progress, tensors)
            self.lr = notes["lr"]

    def close(self) -> None:
        """Return the trainer's GPU memory."""
        self._training.executable.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _start(state: State) -> Array:
    return np.array(state.initial() if state.initial else np.zeros(state.shape), np.float32)


def _as_path(path: object) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise InputError(f"expected a file's path, not {type(path).__name__}")
    return Path(path).expanduser()
