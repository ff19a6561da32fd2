"""Complex numbers. Views need nothing here, and an op with no complex form is refused by name."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.core.errors import ShapeError
from rushlight.ir import Operand, Value
from rushlight.ir.complex import join, parts
from rushlight.ir.leaves import Complex
from rushlight.ops import linear
from rushlight.ops.registry import COMPLEX_FORMS, LOWERINGS, is_complex, lowers
from rushlight.ops.special import hypot

# Ops that treat the two parts alike, by the positions of the arguments that are values and not indices.
_PARTWISE = {
    (0,): "neg sum.dim_IntList mean mean.dim cumsum roll tril index.Tensor index_select gather embedding "
    "cat stack scalar_tensor reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d "
    "zeros_like",
    (0, 1): "add.Tensor add.Scalar sub.Tensor sub.Scalar rsub.Scalar copy slice_scatter select_scatter "
    "full_like fill.Scalar fill.Tensor",
    (0, 2): "constant_pad_nd masked_fill.Scalar masked_fill.Tensor index_put _unsafe_index_put",
    (1, 2): "where.self",
    (1,): "full",
    (): "zeros empty.memory_format empty_strided empty_permuted",
}


def _form(*names: str) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    def register(function: Callable[..., Value]) -> Callable[..., Value]:
        COMPLEX_FORMS.update({name if "_ops." in name else f"aten.{name}": function for name in names})
        return function

    return register


def _partwise(name: str, positions: tuple[int, ...]) -> Callable[..., Value]:
    def part(x: Any, which: int) -> Any:
        if isinstance(x, list):
            return [part(item, which) for item in x]
        return (x.real, x.imag)[which] if isinstance(x, int | float | complex) else parts(x)[which]

    def form(*arguments: Any) -> Value:
        given = (
            [part(x, which) if i in positions else x for i, x in enumerate(arguments)] for which in (0, 1)
        )
        return join(*(LOWERINGS[f"aten.{name}"](each, [DType.F32])[0] for each in given))

    return form


for _positions, _names in _PARTWISE.items():
    for _name in _names.split():
        _form(_name)(_partwise(_name, _positions))
_form("dim_order_ops._empty_dim_order")(_partwise("zeros", ()))


@lowers("aten.complex")
def from_parts(real: Value, imaginary: Value) -> Value:
    return join(real, imaginary)


@lowers("aten.polar")
def polar(radius: Value, angle: Value) -> Value:
    return join(radius * ir.apply("cos", angle), radius * ir.apply("sin", angle))


@lowers("aten.view_as_complex_copy")
def view_as_complex(x: Value) -> Value:
    ir.require_equal(x.shape[-1], 2, "the last axis and a complex number's two parts")
    return Complex(DType.C64)(ir.broadcast_to(ir.widen(x), (*x.shape[:-1], 2)))


@lowers("aten.view_as_real_copy")
def view_as_real(z: Value) -> Value:
    if not z.dtype.is_complex:
        raise ShapeError(f"{z} is not complex")
    return z.inputs[0]


@lowers("aten._conj_copy", "aten._conj_physical")
def conjugate(z: Value) -> Value:
    real, imaginary = parts(z)
    return join(real, -imaginary) if z.dtype.is_complex else z


@lowers("aten.angle")
def angle(z: Value) -> Value:
    real, imaginary = parts(z)
    if z.dtype.is_complex:
        return ir.apply("atan2", imaginary, real)
    return ir.where(ir.apply("isnan", real), real, ir.where(real < 0, math.pi, 0.0))


@_form("_to_copy", "dim_order_ops._to_dim_order_copy")
def _converted(x: Value, *_: object) -> Value:
    return x if x.dtype.is_complex else join(x, 0.0)


@_form("ones")
def _ones(shape: Any, *_: object) -> Value:
    return ir.broadcast_to(join(1.0, 0.0), shape)


@_form("ones_like")
def _ones_like(z: Value, *_: object) -> Value:
    return _ones(z.shape)


@_form("abs")
def _abs(z: Value) -> Value:
    return hypot(*parts(z))


def _product(times: Callable[[Value, Value], Value]) -> Callable[[Any, Any], Value]:
    """A real factor costs two real products, and a complex one four."""

    def form(x: Operand | complex, y: Operand | complex) -> Value:
        (a, b), (c, d) = parts(x), parts(y)
        if not is_complex(x):
            return join(times(a, c), times(a, d))
        if not is_complex(y):
            return join(times(a, c), times(b, c))
        return join(times(a, c) - times(b, d), times(a, d) + times(b, c))

    return form


_multiply = _form("mul.Tensor", "mul.Scalar")(_product(lambda a, b: a * b))
_matmul = _form("matmul", "mm", "bmm", "mv", "dot")(_product(linear.matmul))


@_form("linear")
def _linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    product = _matmul(x, ir.transpose(weight) if weight.rank > 1 else weight)
    return product if bias is None else COMPLEX_FORMS["aten.add.Tensor"](product, bias)


@_form("div.Tensor", "div.Scalar")
def _divide(x: Operand | complex, y: Operand | complex) -> Value:
    """The divisor is scaled first, since the square of its size could overflow or vanish."""
    (a, b), (c, d) = parts(x), parts(y)
    if not is_complex(y):
        return join(a / c, b / c)
    scale = ir.apply("maximum", ir.apply("abs", c), ir.apply("abs", d))
    c, d = ir.where(scale > 0, c / scale, 1), ir.where(scale > 0, d / scale, 0)
    square = (c * c + d * d) * scale
    return join((a * c + b * d) / square, (b * c - a * d) / square)


@_form("reciprocal")
def _reciprocal(z: Value) -> Value:
    return _divide(1.0, z)


@_form("exp")
def _exp(z: Value) -> Value:
    real, imaginary = parts(z)
    return polar(ir.apply("exp", real), imaginary)


@_form("log")
def _log(z: Value) -> Value:
    return join(ir.apply("log", _abs(z)), angle(z))


@_form("sqrt")
def _sqrt(z: Value) -> Value:
    return polar(ir.apply("sqrt", _abs(z)), 0.5 * angle(z))


@_form("pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar")
def _power(base: Operand | complex, exponent: Operand | complex) -> Value:
    if exponent == 2:
        return _multiply(base, base)
    z, (real, imaginary) = join(*parts(base)), parts(exponent)
    size, turn = _abs(z), angle(z)
    spin = ir.where(size > 0, imaginary * ir.apply("log", size), 0)
    return polar(ir.apply("pow", size, real) * ir.apply("exp", -imaginary * turn), real * turn + spin)


@_form("eq.Tensor", "eq.Scalar")
def _equal(x: Value, y: Operand | complex) -> Value:
    (a, b), (c, d) = parts(x), parts(y)
    return ir.apply("eq", a, c) & ir.apply("eq", b, d)


@_form("ne.Tensor", "ne.Scalar")
def _unequal(x: Value, y: Operand | complex) -> Value:
    return ir.apply("not", _equal(x, y))
