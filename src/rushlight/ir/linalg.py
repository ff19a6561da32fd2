"""Elimination and substitution, on batches of small f32 matrices. One thread takes a matrix or a column."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import ShapeError, UnsupportedError
from rushlight.ir.elementwise import widen
from rushlight.ir.graph import Live, Primitive, Type, Value
from rushlight.ir.leaves import full, is_empty
from rushlight.ir.tracing import require_equal
from rushlight.ir.views import broadcast_shapes, broadcast_to, flip, reshape

LARGEST_FACTORED = 64
LARGEST_TRIANGLE = 256


@dataclass(frozen=True)
class Eliminate(Primitive):
    """The LU factors of each of `[B, n, n]`, in one matrix without L's diagonal of ones.

    Two further results are `[B, n]`: the row with which each step swapped its own, and each row's origin.
    """

    pivoting: bool

    def infer(self, *inputs: Value) -> list[Type]:
        [a] = inputs
        return [a.type, Type(a.shape[:2], DType.I32), Type(a.shape[:2], DType.I32)]

    def evaluate(self, live: Live, *arrays: Array) -> list[Array]:
        factors = arrays[0].copy()
        swaps, origins = (np.indices(factors.shape[:2])[1] for _ in range(2))
        for a, swapped, origin in zip(factors, swaps, origins, strict=True):
            for k in range(len(a)):
                swapped[k] = best = k + np.abs(a[k:, k]).argmax() * self.pivoting
                a[[k, best]], origin[[k, best]] = a[[best, k]], origin[[best, k]]
                a[k + 1 :, k] /= a[k, k] or 1
                a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
        return [factors, swaps, origins]


@dataclass(frozen=True)
class Substitute(Primitive):
    """The `x` for which the lower triangle of `a [B, n, n]`, times `x`, is `b [B, n, columns]`."""

    unit: bool
    """Whether the diagonal is taken for ones."""

    def infer(self, *inputs: Value) -> Type:
        return inputs[1].type

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        a, x = arrays[0], arrays[1].copy()
        for k in range(x.shape[1]):
            x[:, k] -= (a[:, k, :k, None] * x[:, :k]).sum(1)
            x[:, k] /= 1 if self.unit else a[:, k, k, None]
        return x


def eliminate(a: Value, *, pivoting: bool = True) -> list[Value]:
    """`Eliminate`'s results, with the leading axes of `a`."""
    a = _square(a, LARGEST_FACTORED)
    batch = reshape(a, (expr.product(a.shape[:-2]), *a.shape[-2:]))
    results = Eliminate(pivoting).rebuild(batch)
    shaped = [reshape(x, a.shape[:-2] + x.shape[1:]) for x in results]
    return [full(x.shape, 0, x.dtype) for x in shaped] if is_empty(a) else shaped


def substitute_rows(a: Value, b: Value, *, upper: bool, unit: bool = False) -> Value:
    """Solve `a @ x = b`, reading only one triangle of `a`. The leading axes broadcast."""
    a = _square(a, LARGEST_TRIANGLE)
    if upper:  # It is a lower one, seen from the other end.
        return flip(substitute_rows(flip(flip(a, -1), -2), flip(b, -2), upper=False, unit=unit), -2)
    batch, size = broadcast_shapes(a.shape[:-2], b.shape[:-2]), a.shape[-1]
    require_equal(b.shape[-2], size, "the rows of a system's two sides")
    left, right = (
        reshape(broadcast_to(x, (*batch, size, x.shape[-1])), (expr.product(batch), size, x.shape[-1]))
        for x in (a, widen(b))
    )
    return reshape(right if is_empty(right) else Substitute(unit)(left, right), (*batch, *right.shape[1:]))


def _square(a: Value, largest: int) -> Value:
    if a.rank < 2:
        raise ShapeError(f"it needs square matrices, not {a}")
    require_equal(a.shape[-2], a.shape[-1], "the sides of a square matrix")
    if (size := expr.upper(a.shape[-1])) > largest:
        raise UnsupportedError(
            f"its matrices may have {size} rows, and the limit is {largest}; compute it outside the model"
        )
    return broadcast_to(widen(a), (*a.shape[:-2], a.shape[-1], a.shape[-1]))
