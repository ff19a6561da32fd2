"""Scalars in WGSL: literals, casts and the table of scalar ops."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from rushlight.core.dtypes import DType
from rushlight.core.errors import UnsupportedError
from rushlight.ir.elementwise import Map
from rushlight.ir.graph import Node, Number
from rushlight.ir.movement import Take
from rushlight.kernels.prelude import raises_fault

_ORDER = {"lt": "{0} < {1}", "le": "{0} <= {1}"}
_WHOLE = dict.fromkeys(("floor", "ceil", "trunc", "round"), "{0}")
_ARITHMETIC = {"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "abs": "abs({0})"}
_DISCRETE = {"eq": "{0} == {1}", "ne": "{0} != {1}", "isnan": "false", "isinf": "false", **_WHOLE}

_FLOAT = {
    **_ARITHMETIC,
    **_ORDER,
    **{name: name + "({0})" for name in (*_WHOLE, "sin", "cos", "sigmoid", "erf")},
    **{name: f"float_{name}({{0}})" for name in ("sqrt", "rsqrt", "exp", "log", "tanh")},
    **{name: f"float_{name}({{0}}, {{1}})" for name in ("pow", "fmod", "remainder", "floor_divide", "eq")},
    "div": "{0} / {1}",
    "trunc_divide": "trunc({0} / {1})",
    "minimum": "float_min({0}, {1})",
    "maximum": "float_max({0}, {1})",
    "ne": "!float_eq({0}, {1})",
    "isnan": "is_nan({0})",
    "isinf": "is_inf({0})",
}
_INTEGER = {
    **_ARITHMETIC,
    **_ORDER,
    **_DISCRETE,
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
    "checked_index": "checked_index({0}, {1})",
}
_INT64_ESTIMATES = {
    "add": "f32({0}) + f32({1})",
    "sub": "f32({0}) - f32({1})",
    "mul": "f32({0}) * f32({1})",
    "abs": "abs(f32({0}))",
    "floor_divide": "f32({0}) / f32({1} | i32({1} == 0))",
    "trunc_divide": "f32({0}) / f32({1} | i32({1} == 0))",
    "pow": "float_pow(f32({0}), f32(max({1}, 0)))",
}
_BOOL = {
    **_DISCRETE,
    **dict.fromkeys(("and", "mul", "minimum"), "{0} && {1}"),
    **dict.fromkeys(("or", "add", "maximum"), "{0} || {1}"),
    "xor": "{0} != {1}",
    "not": "!{0}",
    "abs": "{0}",
    "lt": "!{0} && {1}",
    "le": "!{0} || {1}",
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
        return f"i32({int(value)})"
    with np.errstate(over="ignore"):
        single = np.float32(value)
    if not math.isfinite(single) or (single == 0 and math.copysign(1, single) < 0):
        return f"from_bits({int(single.view(np.uint32)):#x}u)"
    return f"f32({float(single)!r})"


def cast(source: DType, target: DType) -> str:
    """A format string that converts its one argument."""
    if target is DType.BOOL:
        return ("{0}", "{0} != 0", "magnitude_bits({0}) != 0u")[source.category]
    if target is DType.I64 and source.is_float:
        return "float_to_int64({0})"
    return _NARROW.get(target, "{0}").replace("{0}", scalar_type(target) + "({0})")


@cache
def operation(name: str, operand: DType, result: DType) -> str:
    """A format string for a scalar op. Its arguments must be names, since it may repeat them."""
    if name == "cast":
        return cast(operand, result)
    if name == "where":
        return "select({2}, {1}, {0})"
    text = (_BOOL, _INTEGER, _FLOAT)[operand.category].get(name)
    if text is None:
        raise UnsupportedError(f"{name} is not defined for {operand} tensors")
    if result is DType.I64 and name in _INT64_ESTIMATES:
        return f"exact({text}, {_INT64_ESTIMATES[name]})"
    return _NARROW.get(result, "{0}").replace("{0}", text) if result.is_integer else text


def apply(node: Node, arguments: Sequence[str]) -> str:
    assert isinstance(node.op, Map)
    return operation(node.op.name, node.inputs[-1].dtype, node.op.dtype).format(*arguments)


def may_fault(node: Node) -> bool:
    """Whether computing an inlined node needs the fault buffer bound."""
    return isinstance(node.op, Take) or (isinstance(node.op, Map) and _raises(apply(node, "abc")))


_raises = cache(raises_fault)
