"""Telling which inputs of a graph are weights, and when the user has changed one."""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from rushlight.frontends.export.storage import has_memory
from rushlight.frontends.export.tensors import to_numpy

# Reading whole weights on every call would cost as much as running a language model on the host.
_SAMPLES = 32


class Weight:
    """A tensor's present values. It lives until they change, or until the tensor is dropped."""

    _numbers = itertools.count()

    def __init__(self, tensor: torch.Tensor) -> None:
        self.name = f"weight {next(self._numbers)}"
        self.values = tensor.detach()
        self._stamp = _stamp(tensor)
        # A write through `.data` or NumPy leaves the stamp alone. An odd step reaches many columns.
        span = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        step = span // _SAMPLES | 1
        spaced = self.values.as_strided(((span - 1) // step + 1,), (step,))
        self._samples = to_numpy(spaced) if tensor.is_cpu else None
        self._sampled = self._sample()

    def is_of(self, tensor: torch.Tensor) -> bool:
        return _stamp(tensor) == self._stamp and self._sample() == self._sampled

    def _sample(self) -> bytes:
        return b"" if self._samples is None else self._samples.tobytes()


_weights = WeakIdKeyDictionary()


def weight_of(tensor: torch.Tensor) -> Weight:
    weight: Weight | None = _weights.get(tensor)
    if weight is None or not weight.is_of(tensor):
        weight = _weights[tensor] = Weight(tensor)
    return weight


def is_weight(given: Any) -> bool:
    """A parameter or a buffer. Not a buffer made in inference mode, which counts no writes."""
    if not has_memory(given):
        return False
    is_buffer = getattr(given, "_dynamo_static_input_type", None) is not None
    return isinstance(given, torch.nn.Parameter) or (is_buffer and not given.is_inference())


def _stamp(tensor: torch.Tensor) -> object:
    """`Weight.values` holds on to the memory, so no other tensor can come to have its address."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version, tensor.shape, tensor.stride()
