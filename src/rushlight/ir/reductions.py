"""Reductions, and the composites that reduce a row in order to rescale it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from rushlight.core import expr
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import ShapeError
from rushlight.ir.elementwise import apply, cast, rounded
from rushlight.ir.graph import Live, Primitive, Type, Value
from rushlight.ir.leaves import full
from rushlight.ir.tracing import require_le
from rushlight.ir.views import as_rows, axis_of, broadcast_to, move_axis, permute, reshape

REDUCTIONS: dict[str, Callable[..., Array]] = {
    "sum": np.sum,
    "prod": np.prod,
    "max": np.max,
    "min": np.min,
    "argmax": np.argmax,
    "argmin": np.argmin,
}


@dataclass(frozen=True)
class Reduce(Primitive):
    """One number for each row of a matrix. NaN wins a maximum or minimum, and the first of equals."""

    name: str

    def infer(self, *inputs: Value) -> Type:
        [x] = inputs
        return Type(x.shape[:1], DType.I64 if self.name.startswith("arg") else x.dtype)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        return REDUCTIONS[self.name](arrays[0], axis=1)


@dataclass(frozen=True)
class Composite(Primitive):
    """An op that is kept whole for the sake of its own kernels. Its decomposition is its meaning."""

    def decompose(self, *inputs: Value) -> Value | list[Value]:
        raise NotImplementedError


@dataclass(frozen=True)
class Softmax(Composite):
    """Over each row of an f32 matrix."""

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].type

    def decompose(self, *inputs: Value) -> Value:
        [x] = inputs
        weights = apply("exp", x - reshape(Reduce("max")(x), (x.shape[0], 1)))
        return weights / reduce("sum", weights, [1], keep=True)


@dataclass(frozen=True)
class Norm(Composite):
    """Each row of an f32 matrix, less its mean if `center`, over its root mean square, times a gain."""

    eps: float
    center: bool

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].type

    def decompose(self, *inputs: Value) -> Value:
        x, gain = inputs
        x = x - mean(x, [1], keep=True) if self.center else x
        return x * apply("rsqrt", mean(x * x, [1], keep=True) + self.eps) * gain


def working_type(dtype: DType) -> DType:
    """The kernels that combine many elements take floats as f32, and bools as integers."""
    return DType.F32 if dtype.is_float else DType.I32 if dtype is DType.BOOL else dtype


def reduce(name: str, x: Value, axes: Sequence[int], *, keep: bool = False) -> Value:
    """Reduce over some axes. An `arg` reduction counts through them in row-major order."""
    reduced = sorted({axis_of(x, axis) for axis in axes} if x.rank else ())
    kept = [axis for axis in range(x.rank) if axis not in reduced]
    rows, length = (expr.product(x.shape[axis] for axis in group) for group in (kept, reduced))
    shape = [1 if a in reduced else size for a, size in enumerate(x.shape) if keep or a in kept]
    if name not in ("sum", "prod"):
        if length == 0:
            raise ShapeError(f"cannot take the {name} over an empty axis of {x}")
        require_le(1, length, f"cannot take the {name} over an empty axis")
    if rows == 0 or length == 0:
        return full(shape, int(name == "prod"), DType.I64 if name.startswith("arg") else x.dtype)
    x = rounded(x) if name.startswith("arg") else x
    result = Reduce(name)(cast(reshape(permute(x, kept + reduced), (rows, length)), working_type(x.dtype)))
    return reshape(result if name.startswith("arg") else cast(result, x.dtype), shape)


def mean(x: Value, axes: Sequence[int], *, keep: bool = False) -> Value:
    count = expr.product(x.shape[a] for a in {axis_of(x, axis) for axis in axes}) if x.rank else 1
    average = reduce("sum", cast(x, DType.F32), axes, keep=keep) / count
    return cast(average, x.dtype) if x.dtype.is_float else average


def softmax(x: Value, axis: int) -> Value:
    last = move_axis(x, axis, -1)
    result = reshape(Softmax()(as_rows(cast(last, DType.F32))), last.shape)
    return cast(move_axis(result, -1, axis), x.dtype)


def norm(x: Value, gain: Value | None, eps: float, *, center: bool = False) -> Value:
    """RMS norm over the last axis, or with `center` layer norm."""
    gains = full((), 1, DType.F32) if gain is None else cast(gain, DType.F32)
    rows = as_rows(cast(x, DType.F32))
    return cast(reshape(Norm(eps, center)(rows, broadcast_to(gains, rows.shape[1:])), x.shape), x.dtype)
