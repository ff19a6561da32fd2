"""How far a result is from the expected one."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


def relative_error(actual: Any, expected: Any) -> float:
    """The largest error as a share of the largest value. It is infinite where only equality will do."""
    got, wanted = np.asarray(actual), np.asarray(expected)
    if np.iscomplexobj(wanted):
        got, wanted = (np.stack([x.real, x.imag]) for x in (got, wanted))
    if got.shape != wanted.shape or "float" not in wanted.dtype.name:
        return 0.0 if np.array_equal(got, wanted) else math.inf
    got, wanted = got.astype(np.float64), wanted.astype(np.float64)
    finite = np.isfinite(wanted) & np.isfinite(got)
    if not np.array_equal(got[~finite], wanted[~finite], equal_nan=True):
        return math.inf
    error = np.abs(got[finite] - wanted[finite]).max(initial=0.0)
    return float(error / (np.abs(wanted[finite]).max(initial=0.0) or 1.0))
