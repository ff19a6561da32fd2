"""Torch's tensors and types as ours."""

from __future__ import annotations

import numpy as np
import torch

from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import UnsupportedError


def dtype_of(tensor: torch.Tensor) -> DType:
    try:
        return DType(str(tensor.dtype).removeprefix("torch."))
    except ValueError:
        raise UnsupportedError(f"tensors of {tensor.dtype} are not supported") from None


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy()).view(DType.BF16.numpy)
    return np.asarray(tensor.numpy())


def to_tensor(array: Array) -> torch.Tensor:
    array = np.array(array, order="C")
    if array.dtype == DType.BF16.numpy:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
