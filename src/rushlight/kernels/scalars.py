"""Scalars in WGSL: literals, casts and the table of scalar ops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache

import numpy as np

from rushlight.core.dtypes import DType, fits_device
from rushlight.core.errors import UnsupportedError
from rushlight.ir.elementwise import Map
from rushlight.ir.graph import Node, Number, Value
from rushlight.ir.leaves import as_number
from rushlight.ir.movement import Take
from rushlight.ir.scalar_ops import ROUNDINGS, SCALAR_OPS
from rushlight.ir.views import layout
from rushlight.kernels.prelude import raises_fault

_ORDERINGS = ("eq", "ne", "lt", "le", "minimum", "maximum")
_ARITHMETIC = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "abs": "abs({0})"}
_DISCRETE = {"eq": "{0} == {1}", "ne": "{0} != {1}", "isnan": "false", "isinf": "false"}

# What the prelude defines as `float_<name>`, since WGSL's own is missing, inexact or undefined at the edges.
_OWN_UNARY = ("sqrt", "rsqrt", "exp", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh")
_OWN_BINARY = ("div", "pow", "fmod", "remainder", "floor_divide", "atan2", "eq", "lt", "le")

_FLOAT = {
    **_ARITHMETIC,
    **{name: name + "({0})" for name in (*ROUNDINGS, "sigmoid", "erf")},
    **{name: f"float_{name}({{0}})" for name in _OWN_UNARY},
    **{name: f"float_{name}({{0}}, {{1}})" for name in _OWN_BINARY},
    "copy_sign": "copy_sign({0}, {1})",
    "log_add_exp": "log_add_exp({0}, {1})",
    "minimum": "float_min({0}, {1})",
    "maximum": "float_max({0}, {1})",
    "ne": "!float_eq({0}, {1})",
    "isnan": "is_nan({0})",
    "isinf": "is_inf({0})",
}
_INTEGER = {
    **_ARITHMETIC,
    **_DISCRETE,
    **dict.fromkeys(ROUNDINGS, "{0}"),
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "floor_divide": "floor_divide({0}, divisor({1}))",
    "trunc_divide": "{0} / divisor({1})",
    "remainder": "{0} - floor_divide({0}, divisor({1})) * {1}",
    "fmod": "{0} - {0} / divisor({1}) * {1}",
    "pow": "int_pow({0}, {1})",
    "minimum": "min({0}, {1})",
    "maximum": "max({0}, {1})",
    "and": "{0} & {1}",
    "or": "{0} | {1}",
    "xor": "{0} ^ {1}",
    "not": "~{0}",
    "shift_left": "select(0, {0} << u32({1} & 31), u32({1}) < 32u)",
    "shift_right": "{0} >> min(u32({1}), 31u)",
    "checked_index": "checked_index({0}, {1})",
    "threefry": "threefry({0}, {1}, {2}, {3})",
    "scale_fraction": "scale_fraction({0}, {1}, {2})",
}
_INT64_ESTIMATES = {
    "add": "f32({0}) + f32({1})",
    "sub": "f32({0}) - f32({1})",
    "mul": "f32({0}) * f32({1})",
    "abs": "abs(f32({0}))",
    "floor_divide": "f32({0}) / f32({1} | i32({1} == 0))",
    "trunc_divide": "f32({0}) / f32({1} | i32({1} == 0))",
    "pow": "float_pow(f32({0}), f32(max({1}, 0)))",
    "shift_left": "select(0.0, f32({0}) * exp2(f32({1} & 63)), u32({1}) < 64u)",
}
_BOOL = {
    **_DISCRETE,
    **dict.fromkeys(("and", "mul", "minimum"), "{0} & {1}"),
    **dict.fromkeys(("or", "add", "maximum"), "{0} | {1}"),
    "xor": "{0} != {1}",
    "not": "!{0}",
    "asserted": "asserted({0})",
    "lt": "!{0} & {1}",
    "le": "!{0} | {1}",
}
# What brings an i32 or f32 back into a narrower type.
_NARROW = {
    DType.U8: "({0}) & 255",
    DType.I8: "(({0}) << 24u) >> 24u",
    DType.I16: "(({0}) << 16u) >> 16u",
    DType.F16: "round_to_f16({0})",
    DType.BF16: "round_to_bf16({0})",
}


def scalar_type(dtype: DType) -> str:
    return ("bool", "i32", "f32")[dtype.category]


def literal(value: Number, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return "true" if value else "false"
    if dtype.is_integer:
        if not fits_device(value):
            raise UnsupportedError(
                f"the int64 constant {value} is outside the device's 32-bit range; "
                "if it only stands for a limit, use int32's instead"
            )
        return f"i32({int(value)})"
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if not math.isfinite(single) or (single == 0 and math.copysign(1, single) < 0):
        return f"from_bits({int(single.view(np.uint32)):#x}u)"
    return f"f32({float(single)!r})"


def cast(source: DType, target: DType) -> str:
    """A format string that converts its one argument."""
    if target is DType.BOOL:
        return ("{0}", "{0} != 0", "!is_zero({0})")[source.category]
    if target is DType.I64 and source.is_float:
        return "float_to_int64({0})"
    return _NARROW.get(target, "{0}").replace("{0}", scalar_type(target) + "({0})")


@cache
def operation(name: str, operand: DType, result: DType) -> str:
    """A format string for a scalar op. Its arguments must be names or calls, since it may repeat them."""
    if name == "cast":
        return cast(operand, result)
    if name == "where":
        return "select({2}, {1}, {0})"
    text = (_BOOL, _INTEGER, _FLOAT)[operand.category][name]
    if result is DType.I64 and name in _INT64_ESTIMATES:
        return f"exact({text}, {_INT64_ESTIMATES[name]})"
    return _NARROW.get(result, "{0}").replace("{0}", text) if result.is_integer else text


def apply(node: Node, element: Callable[[Value], str]) -> str:
    """A `Map`'s element. `element` computes an operand's, and gives its name."""
    op, operand = node.op, node.inputs[-1].dtype
    assert isinstance(op, Map)
    numbers = [as_number(x) for x in node.inputs]
    if operand is DType.I64 and op.name in _ORDERINGS and not all(fits_device(n or 0) for n in numbers):
        return _against_limit(op.name, node.inputs, element)
    names = [element(x) for x in node.inputs]
    if operand.is_float and op.name in ("add", "sub", "mul", "div"):
        names = [
            f"opaque_float({name})" if _invites_folding(op.name, node.inputs, position) else name
            for position, name in enumerate(names)
        ]
    return operation(op.name, operand, op.dtype).format(*names)


def _invites_folding(name: str, operands: Sequence[Value], position: int) -> bool:
    """Whether a compiler that assumes finite numbers might drop the arithmetic, seeing this operand.

    It takes `x * 0` and `x - x` for 0, and finds zeros in a choice, a cast of a bool or padding too.
    """
    x = layout(operands[position])[0]
    if (number := as_number(x)) is not None:
        return number == 0
    if name in ("mul", "div"):
        return x.op.inlines
    return name == "sub" and position == 1 and operands[0] is operands[1]


def _against_limit(name: str, operands: Sequence[Value], element: Callable[[Value], str]) -> str:
    """A comparison or clamp with a constant beyond the device's range, to which all within it are alike."""
    stand_ins = [as_number(x) or 0 for x in operands]
    for x, number in zip(operands, stand_ins, strict=True):
        if fits_device(number):
            element(x)  # Computing it is what shows that it is within range.
    result = SCALAR_OPS[name].numpy(*stand_ins).item()
    return (
        literal(result, DType.BOOL)
        if isinstance(result, bool)
        else element(operands[stand_ins.index(result)])
    )


def may_fault(node: Node) -> bool:
    """Whether computing an inlined node needs the fault buffer bound."""
    if isinstance(node.op, Take):
        return node.op.checked
    return isinstance(node.op, Map) and _raises(apply(node, lambda _: "x"))


_raises = cache(raises_fault)
