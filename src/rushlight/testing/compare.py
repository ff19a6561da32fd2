"""Whether a result matches its golden."""

from __future__ import annotations

import numpy as np

from rushlight.core.dtypes import Array

# Two units in the last place: results are rounded to these types once or twice along the way.
_ROUNDING = {"float16": 2.0**-9, "bfloat16": 2.0**-6}


def is_inexact(array: Array) -> bool:
    return "float" in array.dtype.name or np.iscomplexobj(array)


def mismatch(actual: Array, expected: Array, atol: float, rtol: float) -> str | None:
    """What is wrong, if anything.

    A float is wrong when both its absolute and its relative error are beyond their limits. NaNs, infinities,
    integers and truths must be exact.
    """
    if actual.shape != expected.shape:
        return f"has shape {actual.shape}, not {expected.shape}"
    if actual.dtype != expected.dtype:
        return f"has dtype {actual.dtype}, not {expected.dtype}"
    wrong = actual != expected
    if is_inexact(expected):
        floor = _ROUNDING.get(expected.dtype.name, 0.0)
        got, wanted = (
            x.astype(np.complex128 if np.iscomplexobj(x) else np.float64) for x in (actual, expected)
        )
        with np.errstate(invalid="ignore"):
            allowed = np.maximum(max(atol, floor), max(rtol, floor) * np.abs(wanted))
            close = np.isfinite(wanted) & (np.abs(got - wanted) <= allowed)
        wrong &= ~close & ~(np.isnan(got) & np.isnan(wanted))
    if not wrong.any():
        return None
    places = [tuple(map(int, place)) for place in np.argwhere(wrong)[:3]]
    examples = "; ".join(f"{list(place)} is {actual[place]}, not {expected[place]}" for place in places)
    return f"is wrong in {np.count_nonzero(wrong)} of {wrong.size} places: {examples}"
