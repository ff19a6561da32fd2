"""Turning what callers pass into arrays of a program's declared types, and results back again."""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import InputError


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")  # A caller that holds a tensor has imported it.
    return torch is not None and isinstance(value, torch.Tensor)


def read_array(value: Any, name: str) -> Array:
    try:
        return _from_torch(value) if is_torch(value) else np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be read as an array: {error}") from error


def to_array(value: Any, dtype: DType, position: int) -> Array:
    """Convert within a kind of number, where no value changes but by rounding."""
    array = read_array(value, f"input {position}")
    if array.dtype == dtype.numpy:
        return array
    kind = "f" if array.dtype.name == "bfloat16" else array.dtype.kind
    accepted = ("b", "iu", "f", "c")[dtype.category]
    is_plain = isinstance(value, list | tuple | int | float)  # Python has one way to write 1 and 1.0 and [].
    may_convert = is_plain and (array.size == 0 or (dtype.category > 1 and kind in "iuf"))
    if kind not in accepted and not may_convert:
        raise InputError(f"input {position} has dtype {array.dtype}, but must be {dtype}")
    with np.errstate(over="ignore"):
        converted = array.astype(dtype.numpy)
    fits = np.isinf(converted) == np.isinf(array) if dtype.category > 1 else converted == array
    if not np.all(fits):
        raise InputError(f"input {position} holds values that do not fit its dtype, {dtype}")
    return converted


def check_rounding(array: Array, name: str) -> str | None:
    """What a float64 input loses as float32, if that is more than its last digits.

    It is a loss if a value moves by over a half, or by over a thousandth of the input's range. Both at once,
    as with timestamps, is an error, and so is an overflow.
    """
    if array.dtype != np.float64 or not (values := array[np.isfinite(array)]).size:
        return None
    with np.errstate(over="ignore"):
        rounded = values.astype(np.float32).astype(np.float64)
        moves, spread = np.abs(rounded - values), np.ptp(values)
    worst = moves.argmax()
    loses_units, loses_differences = moves[worst] > 0.5, moves[worst] > spread / 1000 > 0
    loss = (
        f"{name} is float64, which the device holds as float32, so {values[worst].item()!r} "
        f"becomes {rounded[worst].item()!r}; shift or scale it first, or round it to float32 to accept that"
    )
    if np.isinf(moves[worst]) or (loses_units and loses_differences):
        raise InputError(loss)
    return loss if loses_units or loses_differences else None


def to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def _from_torch(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    tensor = tensor.detach().cpu().resolve_conj().resolve_neg()
    if tensor.dtype == torch.bfloat16:
        return np.asarray(tensor.view(torch.int16).numpy()).view(DType.BF16.numpy)
    return np.asarray(tensor.numpy())
