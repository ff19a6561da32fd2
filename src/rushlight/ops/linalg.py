"""Inverses, determinants, Cholesky factors and linear systems, for batches of small matrices.

An `_ex` op also returns LAPACK's `info`: 0, or the first pivot that failed, counted from 1.
"""

from __future__ import annotations

from typing import NamedTuple

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir import Value
from rushlight.ir.leaves import is_empty
from rushlight.ir.linalg import eliminate, substitute_rows
from rushlight.ops.functions import sign
from rushlight.ops.logic import tril
from rushlight.ops.registry import lowers
from rushlight.ops.shapes import diagonal


class _Lu(NamedTuple):
    factors: Value
    swaps: Value
    origins: Value

    @property
    def pivots(self) -> Value:
        return diagonal(self.factors, 0, -2, -1)

    @property
    def signed_pivots(self) -> Value:
        """Their product is the determinant, since each swap of two rows negates that."""
        is_swap = ir.apply("ne", self.swaps, ir.iota(self.swaps.shape[-1]))
        return ir.where(is_swap, -self.pivots, self.pivots)

    @property
    def info(self) -> Value:
        return _first(ir.apply("eq", self.pivots, 0))

    @property
    def as_lapack(self) -> list[Value]:
        return [self.factors, self.swaps + 1]

    def solve(self, b: Value) -> Value:
        batch = ir.broadcast_shapes(self.origins.shape[:-1], b.shape[:-2])
        shape = (*batch, self.origins.shape[-1], b.shape[-1])
        origins = ir.broadcast_to(ir.unsqueeze(self.origins, -1), shape)
        ir.require_equal(b.shape[-2], shape[-2], "the rows of a system's two sides")
        ordered = ir.take_along(ir.broadcast_to(b, shape), -2, origins, checked=False)
        halfway = substitute_rows(self.factors, ordered, upper=False, unit=True)
        return substitute_rows(self.factors, halfway, upper=True)


@lowers("aten._linalg_det")
def det(a: Value) -> list[Value]:
    lu = _Lu(*eliminate(a))
    return [ir.reduce("prod", lu.signed_pivots, [-1]), *lu.as_lapack]


@lowers("aten._linalg_slogdet")
def slogdet(a: Value) -> list[Value]:
    lu = _Lu(*eliminate(a))
    logs = ir.apply("log", ir.apply("abs", lu.pivots))
    return [ir.reduce("prod", sign(lu.signed_pivots), [-1]), ir.reduce("sum", logs, [-1]), *lu.as_lapack]


@lowers("aten.linalg_inv_ex")
def inv(a: Value, *_: object) -> list[Value]:
    lu = _Lu(*eliminate(a))
    rows, columns = _coordinates(lu.factors)
    return [lu.solve(ir.widen(ir.apply("eq", rows, columns))), lu.info]


@lowers("aten._linalg_solve_ex")
def solve(a: Value, b: Value, left: bool = True, *_: object) -> list[Value]:
    lu = _Lu(*eliminate(a if left else ir.transpose(a)))
    # PyTorch's test for a batch of vectors. A file does not say which sizes are equal, so bounds stand in.
    if b.rank == 1 or list(map(expr.upper, b.shape)) == list(map(expr.upper, a.shape[:-1])):
        x = ir.select(lu.solve(ir.unsqueeze(b, -1)), -1, 0)
    else:
        x = lu.solve(b) if left else ir.transpose(lu.solve(ir.transpose(b)))
    return [x, *lu.as_lapack, lu.info]


@lowers("aten.linalg_solve_triangular")
def solve_triangular(a: Value, b: Value, upper: bool, left: bool = True, unit: bool = False) -> Value:
    if left:
        return substitute_rows(a, b, upper=upper, unit=unit)
    return ir.transpose(substitute_rows(ir.transpose(a), ir.transpose(b), upper=not upper, unit=unit))


@lowers("aten.linalg_cholesky_ex")
def cholesky(a: Value, upper: bool = False, *_: object) -> list[Value]:
    """A symmetric matrix's U is its pivots times L transposed, so the factor is U over their roots."""
    rows, columns = _coordinates(a)
    symmetric = ir.where(rows <= columns if upper else rows >= columns, a, ir.transpose(a))
    lu = _Lu(*eliminate(symmetric, pivoting=False))
    factor = tril(ir.transpose(lu.factors) / ir.unsqueeze(ir.apply("sqrt", lu.pivots), -2))
    return [ir.transpose(factor) if upper else factor, _first(ir.apply("not", lu.pivots > 0))]


@lowers("aten.cholesky_solve")
def cholesky_solve(b: Value, factor: Value, upper: bool = False) -> Value:
    lower = ir.transpose(factor) if upper else factor
    return substitute_rows(ir.transpose(lower), substitute_rows(lower, b, upper=False), upper=True)


def _coordinates(a: Value) -> list[Value]:
    return [ir.coordinate(a.shape[-2:], axis) for axis in (0, 1)]


def _first(failed: Value) -> Value:
    """The place of the first truth on the last axis, counted from 1, or 0 if there is none."""
    size = failed.shape[-1]
    if is_empty(failed):
        return ir.full(failed.shape[:-1], 0, DType.I32)
    return (ir.reduce("min", ir.where(failed, ir.iota(size), size), [-1]) + 1) % (size + 1)
