"""Random ops. They have PyTorch's distributions, but not its numbers."""

from __future__ import annotations

from collections.abc import Sequence

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir import Operand, Value, randomness
from rushlight.ir.tracing import require_true
from rushlight.ops.ordering import searchsorted
from rushlight.ops.reductions import all_true
from rushlight.ops.registry import lowers

_BEYOND_THE_DEVICE = "randint's bounds must be within the device's 32-bit range"


@lowers("aten.rand")
def rand(shape: Sequence[Size], *_: object, dtype: DType) -> Value:
    return randomness.uniform(_checked(shape), dtype)


@lowers("aten.rand_like")
def rand_like(x: Value, *_: object, dtype: DType) -> Value:
    return randomness.uniform(x.shape, dtype)


@lowers("aten.uniform")
def uniform(x: Value, low: float = 0.0, high: float = 1.0, *_: object) -> Value:
    """What rounds up to `high` becomes `low`, as in PyTorch."""
    drawn = ir.cast(randomness.uniform(x.shape) * (high - low) + low, x.dtype)
    return ir.where(drawn < high, drawn, low)


@lowers("aten.randn")
def randn(shape: Sequence[Size], *_: object) -> Value:
    return randomness.normal(_checked(shape))


@lowers("aten.randn_like")
def randn_like(x: Value, *_: object) -> Value:
    return randomness.normal(x.shape)


@lowers("aten.normal.Tensor_Tensor", "aten.normal.Tensor_float", "aten.normal.float_Tensor")
def normal(mean: Operand, std: Operand, *_: object) -> Value:
    shape = ir.broadcast_shapes(*(x.shape for x in (mean, std) if isinstance(x, Value)))
    if isinstance(std, Value):
        _require_all(std >= 0)
    return randomness.normal(shape) * ir.widen(std) + ir.widen(mean)


@lowers("aten.normal.float_float")
def normal_of_shape(mean: float, std: float, shape: Sequence[Size], *_: object) -> Value:
    return randn(shape) * std + mean


@lowers("aten.normal_functional")
def normal_like(x: Value, mean: float = 0.0, std: float = 1.0, *_: object) -> Value:
    return normal_of_shape(mean, std, x.shape)


@lowers("aten.log_normal")
def log_normal(x: Value, mean: float = 1.0, std: float = 2.0, *_: object) -> Value:
    return ir.apply("exp", normal_like(x, mean, std))


@lowers("aten.exponential")
def exponential(x: Value, rate: float = 1.0, *_: object) -> Value:
    return randomness.exponential(x.shape) / rate


@lowers("aten.bernoulli.p", "aten.bernoulli.Tensor")
def bernoulli(x: Value, chance: Operand, *_: object) -> Value:
    return randomness.uniform(x.shape) < ir.widen(chance)


@lowers("aten.native_dropout")
def dropout(x: Value, chance: float, train: bool | None = None) -> list[Value]:
    if train is False or not chance:
        return [x, ir.full(x.shape, True, DType.BOOL)]
    kept = randomness.uniform(x.shape) >= chance
    return [x * ir.where(kept, 1 / (1 - chance) if chance < 1 else 0.0, 0.0), kept]


@lowers("aten.randint.low")
def randint_between(low: Size, high: Size, shape: Sequence[Size], *_: object) -> Value:
    """A fraction of 64 bits is scaled to the range, since the remainder of 32 would favour some results."""
    ir.require_le(low + 1, high, "randint's range is empty")
    ir.require_le(-(2**31), low, _BEYOND_THE_DEVICE)
    ir.require_le(high, 2**31, _BEYOND_THE_DEVICE)
    fraction = [randomness.random_bits(_checked(shape)) for _ in range(2)]
    first, last = ir.cast(low, DType.I32), ir.cast(high - 1, DType.I32)
    return ir.apply("scale_fraction", *fraction, last - first) + first


@lowers("aten.randint")
def randint(high: Size, shape: Sequence[Size], *_: object) -> Value:
    return randint_between(0, high, shape)


@lowers("aten.randint_like")
def randint_like(x: Value, high: Size, *_: object) -> Value:
    return randint_between(0, high, x.shape)


@lowers("aten.randint_like.low_dtype")
def randint_between_like(x: Value, low: Size, high: Size, *_: object) -> Value:
    return randint_between(low, high, x.shape)


@lowers("aten.randperm")
def randperm(count: Size, *_: object) -> Value:
    return ir.argsort(randomness.random_bits(_checked([count])), 0)


@lowers("aten.multinomial")
def multinomial(weights: Value, count: Size, replacement: bool = False, *_: object) -> Value:
    weights = ir.widen(weights)
    _require_all((weights >= 0) & ir.apply("not", ir.apply("isinf", weights)))
    _require_all(ir.reduce("max", weights, [-1]) > 0)
    if replacement and count != 1:
        # The running maximum makes sure that rounding leaves no step at a weight of 0.
        ends = ir.scan("maximum", ir.where(weights > 0, ir.scan("add", weights, -1), 0), -1)
        total = ir.narrow(ends, -1, ends.shape[-1] - 1, 1)
        return searchsorted(ends, (1.0 - randomness.uniform(_checked([*ends.shape[:-1], count]))) * total)
    # Each category waits for a time that is exponential with its weight as the rate, and the first win.
    speeds = ir.apply("log", weights) - ir.apply("log", randomness.exponential(weights.shape))
    if count == 1:
        return ir.reduce("argmax", speeds, [-1], keep=True)
    return ir.argsort(speeds, -1, descending=True, count=count)


def _checked(shape: Sequence[Size]) -> list[Size]:
    for size in shape:
        ir.require_le(0, size, "a tensor cannot have a size of {right}")
    return [expr.maximum(size, 0) for size in shape]


def _require_all(holds: Value) -> None:
    require_true(all_true(holds))
