"""Affine codes for activations: `value = (code - zero) * scale`. Codes and zero points are kept in f32."""

from __future__ import annotations

from dataclasses import dataclass

from rushlight.core.dtypes import DType
from rushlight.ir.elementwise import apply, is_map, widen
from rushlight.ir.graph import Node, Operand, Type, Value
from rushlight.ir.reductions import Composite, reduce
from rushlight.ir.views import as_rows, is_reshape, reshape, unreshaped

INT8_RANGE = (-128, 127)


@dataclass(frozen=True)
class FitCodes(Composite):
    """For each row of an f32 matrix, the scale and the zero point whose codes just span it and 0."""

    low: int
    high: int
    eps: float
    """The least scale."""

    def infer(self, *inputs: Value) -> list[Type]:
        return [Type((inputs[0].shape[0], 1), DType.F32)] * 2

    def decompose(self, *inputs: Value) -> list[Value]:
        least, most = extremes(inputs[0])
        scale = apply("maximum", (most - least) / (self.high - self.low), self.eps)
        return [scale, clamp(self.low - apply("round", least / scale), self.low, self.high)]


@dataclass(frozen=True)
class RoundRows(Composite):
    """Each row of an f32 matrix, rounded to the int8 codes that fit it."""

    eps: float

    def infer(self, *inputs: Value) -> Type:
        return inputs[0].type

    def decompose(self, *inputs: Value) -> Value:
        return _rounded(inputs[0], *fit_codes(inputs[0], *INT8_RANGE, self.eps))


def encode(x: Value, scale: Operand, zero: Operand, low: int, high: int) -> Value:
    return clamp(apply("round", in_steps(x, scale)) + zero, low, high)


def decode(codes: Value, scale: Operand, zero: Operand) -> Value:
    return (widen(codes) - zero) * widen(scale)


def in_steps(x: Value, scale: Operand) -> Value:
    """PyTorch multiplies by the reciprocal, which decides how values near a tie round."""
    return widen(x) * (1.0 / scale if isinstance(scale, int | float) else 1.0 / widen(scale))


def fit_codes(rows: Value, low: int, high: int, eps: float) -> tuple[Value, ...]:
    return Node(FitCodes(low, high, eps), [widen(rows)]).outputs


def round_rows(x: Value, scale: Value, zero: Value) -> Value:
    """`x` through int8 codes with a scale and a zero point a row: in one step, if `x` is what they fit."""
    rows, fitted = as_rows(widen(x)), (unreshaped(scale), _uncast(zero))
    fit = fitted[0].node
    is_int8 = isinstance(fit.op, FitCodes) and (fit.op.low, fit.op.high) == INT8_RANGE
    is_own = is_int8 and fit.inputs[0].shape == rows.shape and unreshaped(fit.inputs[0]) is unreshaped(rows)
    if isinstance(fit.op, FitCodes) and is_own and fit.outputs == fitted:
        return reshape(RoundRows(fit.op.eps)(rows), x.shape)
    return reshape(_rounded(rows, *(reshape(p, (rows.shape[0], 1)) for p in (scale, zero))), x.shape)


def extremes(rows: Value) -> tuple[Value, Value]:
    """The range along the last axis, widened to hold 0."""
    least, most = (reduce(name, widen(rows), [-1], keep=True) for name in ("min", "max"))
    return apply("minimum", least, 0), apply("maximum", most, 0)


def clamp(x: Value, low: Operand, high: Operand) -> Value:
    return apply("minimum", apply("maximum", x, low), high)


def _rounded(rows: Value, scale: Value, zero: Value) -> Value:
    return decode(encode(rows, scale, zero, *INT8_RANGE), scale, zero)


def _uncast(zero: Value) -> Value:
    """A zero point beneath its reshapes, and beneath the casts that keep every int8."""
    while is_reshape(zero) or (is_map(zero, "cast") and zero.dtype not in (DType.BOOL, DType.U8)):
        zero = zero.inputs[0]
    return zero
