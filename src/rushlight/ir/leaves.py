"""Values that have no operands: inputs, constants, state and simple patterns."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np

from rushlight.core import expr
from rushlight.core.dtypes import Array, DType, unpack_int4
from rushlight.core.errors import UnsupportedError
from rushlight.core.expr import Expr, Shape, Size
from rushlight.ir.graph import Live, Number, Primitive, Type, Value, refuse_complex


@dataclass(frozen=True)
class Input(Primitive):
    position: int
    shape: Shape
    dtype: DType
    name: str | None = field(default=None, repr=False)
    pairs_of: DType | None = field(default=None, repr=False)
    """The complex type that the caller passes, if its last axis is the two parts of one."""

    def infer(self, *inputs: Value) -> Type:
        return Type(self.shape, self.dtype)


@dataclass(frozen=True)
class Argument(Primitive):
    """An input of a branch's or a loop's body. It lies in the buffer of the operand that it stands for."""

    shape: Shape
    dtype: DType
    identity: object = field(default_factory=object, repr=False)

    def infer(self, *inputs: Value) -> Type:
        return Type(self.shape, self.dtype)


@dataclass(frozen=True)
class Complex(Primitive):
    """The complex tensor whose real and imaginary parts are its operand's last axis.

    Every complex value is one, and no node takes one: lowerings work on the parts. So no graph holds it.
    """

    dtype: DType

    def infer(self, *inputs: Value) -> Type:
        return Type(inputs[0].shape[:-1], self.dtype)


@dataclass(frozen=True)
class Constant(Primitive):
    """Data that is read only when it is uploaded. Equal keys and types promise equal elements.

    `read` gives them in row-major order, in any shape; for int4, the packed bytes. The key of a constant
    that is made from others must spell those out whole, since a key alone says nothing of type or shape.
    """

    key: str
    shape: tuple[int, ...]
    dtype: DType
    read: Callable[[], Array] = field(compare=False, repr=False)
    parts: tuple[Constant, ...] = field(default=(), compare=False, repr=False)
    """Constants of its type that it is made of, end to end, if any. They can be uploaded without joining."""

    def infer(self, *inputs: Value) -> Type:
        return Type(self.shape, self.dtype)

    def __call__(self, *inputs: Value) -> Value:
        if not self.dtype.is_complex:
            return super().__call__()

        def read() -> Array:
            return np.ascontiguousarray(self.read()).reshape(-1).view(self.dtype.part.numpy)

        return Complex(self.dtype)(Constant(f"{self} as pairs", (*self.shape, 2), self.dtype.part, read)())

    def array(self) -> Array:
        return (unpack_int4(self.read()) if self.dtype is DType.I4 else self.read()).reshape(self.shape)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        return self.array()


@dataclass(frozen=True)
class State(Primitive):
    """A tensor that lasts between calls, shared by name between methods. It starts as zeros by default."""

    name: str
    shape: tuple[int, ...]
    dtype: DType
    initial: Callable[[], Array] | None = field(default=None, compare=False, repr=False)

    def infer(self, *inputs: Value) -> Type:
        if self.dtype.is_complex:
            raise UnsupportedError(f"{self.name} is complex and changes; keep it as view_as_real gives it")
        return Type(self.shape, self.dtype)


@dataclass(frozen=True)
class Fill(Primitive):
    """One number, or one size, everywhere."""

    inlines = True
    value: Number | Expr
    shape: Shape
    dtype: DType
    spelling: str = field(init=False, repr=False)
    """Tells -0.0 from 0.0 where `==` does not."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "spelling", repr(self.value))

    def infer(self, *inputs: Value) -> Type:
        return Type(self.shape, self.dtype)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        value = live(self.value) if isinstance(self.value, Expr) else self.value
        return np.full([live(size) for size in self.shape], value)


@dataclass(frozen=True)
class Iota(Primitive):
    """0, 1, 2 and so on."""

    inlines = True
    size: Size

    def infer(self, *inputs: Value) -> Type:
        return Type((self.size,), DType.I32)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        return np.arange(live(self.size))


def full(shape: Sequence[Size], value: Number | Expr, dtype: DType) -> Value:
    """A tensor of `value`, converted as a cast to `dtype` would convert it.

    An int64 may be beyond the device's range here. It is refused only if a kernel comes to need it.
    """
    refuse_complex(dtype)
    if not isinstance(value, Expr):
        if dtype.is_integer and not -(2**63) <= value < 2**63:
            raise UnsupportedError(f"the constant {value} does not fit {dtype}")
        with np.errstate(all="ignore"):
            value = np.array(int(value) if dtype.is_integer else float(value)).astype(dtype.numpy).item()
    return Fill(value, tuple(shape), dtype)()


def iota(size: Size) -> Value:
    return Iota(size)()


def constant(array: Array, key: str | None = None) -> Value:
    """An array as a constant, named by its content unless it is given a key."""
    dtype = DType(array.dtype.name)
    if array.size == 0:
        if dtype.is_complex:
            return Complex(dtype)(full((*array.shape, 2), 0, dtype.part))
        return full(array.shape, 0, dtype)
    if array.size == 1 and not dtype.is_complex:
        return full(array.shape, array.item(), dtype)
    key = key or hashlib.sha256(array.tobytes()).hexdigest()
    return Constant(key, array.shape, dtype, lambda: array)()


def as_pairs(x: Value) -> Value:
    """A complex tensor's parts on a last axis. Any other tensor is left as it is."""
    return x.inputs[0] if x.dtype.is_complex else x


def as_number(value: Value) -> Number | None:
    """The one number that fills a tensor, if it is known now."""
    op = value.op
    return op.value if isinstance(op, Fill) and not isinstance(op.value, Expr) else None


def is_empty(value: Value) -> bool:
    return expr.upper(value.numel) == 0
