"""Weight matrices for layers and passes: dense or quantised constants, stacked or cut without a read."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np

from rushlight.core import expr
from rushlight.core.dtypes import Array, DType, promote
from rushlight.core.errors import UnsupportedError
from rushlight.core.parts import PartReader
from rushlight.ir.graph import Value
from rushlight.ir.leaves import Constant
from rushlight.ir.matmul import Dequantize

# Kernels index with i32.
_MOST_ELEMENTS = 1 << 30


def is_weight(x: Value) -> bool:
    """Whether `x` is a constant, or quantised constants, in which every row is whole bytes."""
    parts = x.inputs if isinstance(x.op, Dequantize) else (x,)
    return x.rank > 0 and all(isinstance(p.op, Constant) and _row_bits(p) % 8 == 0 for p in parts)


def rows_that_fit(weight: Value, binding_bytes: int) -> int:
    parts = weight.inputs or (weight,)
    # A little is kept back for the padding at a buffer's end.
    by_size = min(8 * (binding_bytes - 16) // _row_bits(part) for part in parts)
    return min(by_size, _MOST_ELEMENTS // expr.upper(expr.product(weight.shape[1:])))


def form(x: Value) -> object:
    """What weights must have in common to be stacked."""
    return (x.op, x.inputs[0].dtype, x.shape[1:]) if x.inputs else (x.dtype, x.shape[1:])


def can_stack(weights: Sequence[Value], binding_bytes: int) -> bool:
    if not all(is_weight(x) and form(x) == form(weights[0]) for x in weights):
        return False
    room = min(rows_that_fit(x, binding_bytes) for x in weights)
    return sum(expr.upper(x.shape[0]) for x in weights) <= room


def stack(weights: Sequence[Value]) -> Value:
    """One weight with the rows of all of them."""
    first = weights[0]
    if isinstance(first.op, Dequantize):
        return first.op(*(stack(parts) for parts in zip(*(x.inputs for x in weights), strict=True)))
    parts = [_constant(x) for x in weights]
    dtype = reduce(promote, (part.dtype for part in parts))

    def read() -> Array:
        arrays = [p.read() if p.dtype is dtype else p.read().astype(dtype.numpy) for p in parts]
        return np.concatenate(arrays, axis=None)

    shape = (sum(part.shape[0] for part in parts), *parts[0].shape[1:])
    is_uniform = all(part.dtype is dtype for part in parts)
    return Constant(repr(parts), shape, dtype, read, tuple(parts) if is_uniform else ())()


def rows(weight: Value, start: int, stop: int) -> Value:
    if isinstance(weight.op, Dequantize):
        return weight.op(*(rows(part, start, stop) for part in weight.inputs))
    whole, first = _constant(weight), 0
    for part in whole.parts:  # Rows within one part need none of the others.
        if first <= start and stop <= first + part.shape[0]:
            return rows(part(), start - first, stop - first)
        first += part.shape[0]

    def cut() -> Array:
        return whole.read().reshape(whole.shape[0], -1)[start:stop]

    is_part = isinstance(whole.read, PartReader) and whole.read.part.shape == whole.shape
    read = whole.read.rows(start, stop) if isinstance(whole.read, PartReader) and is_part else cut
    return Constant(f"{whole}[{start}:{stop}]", (stop - start, *whole.shape[1:]), whole.dtype, read)()


def as_halves(weight: Value) -> Value:
    whole = _constant(weight)

    def read() -> Array:
        array = whole.read()
        try:
            with np.errstate(over="raise"):
                return array.astype(np.float16)
        except FloatingPointError:
            raise UnsupportedError(
                'a weight is too large for f16; load with precision="f32" and weights="f32"'
            ) from None

    return Constant(f"{whole} as halves", whole.shape, DType.F16, read)()


def _constant(x: Value) -> Constant:
    assert isinstance(x.op, Constant)
    return x.op


def _row_bits(x: Value) -> int:
    """As the device stores it: types that it lacks take a word."""
    bits = 32 if x.dtype in (DType.BOOL, DType.I16) else min(x.dtype.bits, 32)
    return expr.upper(expr.product(x.shape[1:])) * bits
