"""Random numbers, as a pure function of a key, the op that draws them and the element's position.

So they fuse, and may be computed twice, like any elementwise work. The key is state that each call replaces.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from rushlight.core.dtypes import DType
from rushlight.core.expr import Size, product
from rushlight.ir.elementwise import apply, cast, widen
from rushlight.ir.graph import Operand, Value
from rushlight.ir.leaves import iota
from rushlight.ir.tracing import current_trace
from rushlight.ir.views import reshape, select

# The bits of a float's significand. A finer fraction could round up to 1.
_DIGITS = {DType.F16: 11, DType.BF16: 8}


def random_bits(shape: Sequence[Size]) -> Value:
    """32 fresh bits in each element."""
    trace = current_trace()
    trace.draws += 1
    trace.own_updates[trace.stored_key] = derived_key(trace.stored_key, 0, 0)
    return reshape(_hashed(trace.frame.key, iota(product(shape)), trace.draws), shape)


def derived_key(key: Value, purpose: int, count: Operand) -> Value:
    """An unrelated key for each `purpose`, from 0 up, and `count`. No draw has a negative position."""
    return _hashed(key, iota(2) - 2 * (purpose + 1), count)


def uniform(shape: Sequence[Size], dtype: DType = DType.F32) -> Value:
    """f32 from 0 up to 1, which stays below 1 as `dtype` too."""
    digits = _DIGITS.get(dtype, 24)
    return widen(random_bits(shape) & (1 << digits) - 1) * 2.0**-digits


def exponential(shape: Sequence[Size]) -> Value:
    """With a mean of 1, and neither 0 nor infinite."""
    odd = random_bits(shape) & (1 << 24) - 1 | 1
    return -apply("log", widen(odd) * 2.0**-24)


def normal(shape: Sequence[Size]) -> Value:
    """By Box and Muller's transform."""
    return apply("sqrt", 2.0 * exponential(shape)) * apply("cos", math.tau * uniform(shape))


def _hashed(key: Value, position: Value, stream: Operand) -> Value:
    return apply("threefry", select(key, 0, 0), select(key, 0, 1), position, cast(stream, DType.I32))
