"""Telling which inputs of a graph are weights, and when the user has changed one."""

from __future__ import annotations

import itertools
from typing import Any

import torch
import xxhash
from torch.utils.weak import WeakIdKeyDictionary

from rushlight.frontends.export.storage import has_memory
from rushlight.frontends.export.tensors import to_numpy


class Weight:
    """A tensor's present values. It lives until they change, or until the tensor is dropped."""

    _numbers = itertools.count()

    def __init__(self, tensor: torch.Tensor, *, by_content: bool) -> None:
        self.name = f"weight {next(self._numbers)}"
        self.values = tensor.detach()
        self._stamp = _stamp(tensor)
        self._digest = _digest(tensor) if by_content else None

    def is_of(self, tensor: torch.Tensor, *, by_content: bool) -> bool:
        """A write through `.data` or NumPy leaves the stamp alone, so only the content shows it.

        One that was made without a digest cannot vouch for its content, and so counts as changed.
        """
        return _stamp(tensor) == self._stamp and (not by_content or _digest(tensor) == self._digest)


_weights = WeakIdKeyDictionary()


def weight_of(tensor: torch.Tensor, *, by_content: bool) -> Weight:
    weight: Weight | None = _weights.get(tensor)
    if weight is None or not weight.is_of(tensor, by_content=by_content):
        weight = _weights[tensor] = Weight(tensor, by_content=by_content)
    return weight


def is_weight(given: Any) -> bool:
    """A parameter or a buffer. Not a buffer made in inference mode, which counts no writes."""
    if not has_memory(given):
        return False
    is_buffer = getattr(given, "_dynamo_static_input_type", None) is not None
    return isinstance(given, torch.nn.Parameter) or (is_buffer and not given.is_inference())


def _digest(tensor: torch.Tensor) -> int:
    return xxhash.xxh3_64_intdigest(to_numpy(tensor).ravel("K").view("u1").data)


def _stamp(tensor: torch.Tensor) -> object:
    """`Weight.values` holds on to the memory, so no other tensor can come to have its address."""
    return tensor.data_ptr(), 0 if tensor.is_inference() else tensor._version, tensor.shape, tensor.stride()
