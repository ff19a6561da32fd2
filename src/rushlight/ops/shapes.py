"""Views and copies, none of which moves any data here."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import ShapeError
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ir.views import from_end, layout
from rushlight.ops.registry import lowers

# Each part of a split is a value of the graph, and a small file can declare an axis of any size.
_MOST_PARTS = 1 << 14
_TOO_MANY_PARTS = "it makes {left} parts, and the limit is {right}"
_SQUEEZED = (
    "the model squeezes a dynamic axis ({}) that this call makes 1, which would change a tensor's rank; "
    "name the axes to drop, as in x.squeeze(-1)"
)


@lowers(
    "aten.alias_copy",
    "aten.clone",
    "aten.detach_copy",
    "aten.lift_fresh_copy",
    "aten._to_copy",
    "dim_order_ops._clone_dim_order",
    "dim_order_ops._to_dim_order_copy",
    "et_vk.prepack",
)
def identity(x: Value, *_: object) -> Value:
    """Values have no layout, and the registry casts the result."""
    return x


@lowers("aten._neg_view_copy")
def negated(x: Value) -> Value:
    """PyTorch leaves it behind where it takes the imaginary part of a conjugate."""
    return -x


@lowers("aten.view_copy", "executorch_prim.et_view")
def view(x: Value, size: Sequence[Size]) -> Value:
    return ir.reshape(x, size)


@lowers("aten.permute_copy")
def permute(x: Value, dims: Sequence[int]) -> Value:
    return ir.permute(x, dims)


@lowers("aten.transpose_copy.int", "aten.t_copy")
def transpose(x: Value, first: int = 0, second: int = -1) -> Value:
    a, b = ir.axis_of(x, first), ir.axis_of(x, second)
    return ir.permute(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.rank)])


@lowers("aten.unsqueeze_copy")
def unsqueeze(x: Value, dim: int) -> Value:
    return ir.unsqueeze(x, dim)


@lowers("aten.squeeze_copy.dim", "aten.squeeze_copy.dims")
def squeeze(x: Value, dims: int | Sequence[int]) -> Value:
    """The export fixed the result's rank, so a dynamic axis stays, and a call may not make it 1."""
    axes = {ir.axis_of(x, dim) for dim in (dims if isinstance(dims, Sequence) else [int(dims)])}
    for axis, size in enumerate(x.shape):
        if axis in axes and expr.upper(size) > 1:
            ir.require_le(1, expr.maximum(size - 1, 1 - size), _SQUEEZED.format(axis))
    return ir.reshape(x, [s for axis, s in enumerate(x.shape) if axis not in axes or expr.upper(s) != 1])


@lowers("aten.expand_copy")
def expand(x: Value, size: Sequence[Size], *_: object) -> Value:
    return ir.broadcast_to(x, [x.shape[axis - len(size)] if s == -1 else s for axis, s in enumerate(size)])


@lowers("aten.repeat")
def repeat(x: Value, repeats: Sequence[Size]) -> Value:
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.rank) + x.shape, strict=True))
    spaced = ir.reshape(x, [size for _, old in pairs for size in (1, old)])
    copies = ir.broadcast_to(spaced, [size for pair in pairs for size in pair])
    return ir.reshape(copies, [expr.product(pair) for pair in pairs])


@lowers("aten.flip")
def flip(x: Value, dims: Sequence[int]) -> Value:
    for dim in dims if x.rank else ():
        x = ir.flip(x, dim)
    return x


@lowers("aten.select_copy.int")
def select(x: Value, dim: int, index: Size) -> Value:
    return ir.select(x, dim, index)


@lowers("aten.slice_copy.Tensor")
def slice_(
    x: Value, dim: int = 0, start: Size | None = None, end: Size | None = None, step: int = 1
) -> Value:
    return ir.narrow(x, dim, *slice_range(x.shape[ir.axis_of(x, dim)], start, end, step), step)


def slice_range(size: Size, start: Size | None, end: Size | None, step: int) -> tuple[Size, Size]:
    """Where a slice starts and how many elements it has. Clamping last keeps the length's bounds tight."""
    if step < 1:
        raise ShapeError(f"a slice's step must be positive, not {step}")
    start = 0 if start is None else start
    is_backward = expr.upper(start) < 0
    first = size - expr.minimum(-start, size) if is_backward else expr.maximum(from_end(start, size), 0)
    span = size - first if end is None else expr.minimum(from_end(end, size) - first, size - first)
    length = expr.ceildiv(expr.maximum(span, 0), step)
    if expr.upper(length) == 1:  # The export took it for 1, and later ops broadcast it.
        ir.require_le(1, length, "a slice of one element is taken from an axis that is too short")
        return first, 1
    return first, length


@lowers("aten.narrow_copy")
def narrow(x: Value, dim: int, start: Size, length: Size) -> Value:
    size = x.shape[ir.axis_of(x, dim)]
    start = from_end(start, size)
    ir.require_le(0, expr.minimum(start, length), "a range starts before its axis, or has a negative length")
    ir.require_le(start + length, size, "a range needs {left} elements of an axis that has {right}")
    return ir.narrow(x, dim, start, length)


@lowers("aten.split_with_sizes_copy")
def split_with_sizes(x: Value, sizes: Sequence[Size], dim: int = 0) -> list[Value]:
    ir.require_equal(x.shape[ir.axis_of(x, dim)], sum(sizes), "an axis and the sum of its parts")
    starts = accumulate([0, *sizes])
    return [narrow(x, dim, start, size) for start, size in zip(starts, sizes, strict=False)]


@lowers("aten.split_copy.Tensor")
def split(x: Value, width: Size, dim: int = 0) -> list[Value]:
    size = x.shape[ir.axis_of(x, dim)]
    whole = max(expr.upper(size) - 1, 0) // max(expr.upper(width), 1)
    ir.require_le(whole + 1, _MOST_PARTS, _TOO_MANY_PARTS)
    last = size - whole * width
    ir.require_le(last, width, "the last part of a split has {left} elements, but may have only {right}")
    return split_with_sizes(x, [*[width] * whole, last], dim)


@lowers("aten.unbind_copy.int")
def unbind(x: Value, dim: int = 0) -> list[Value]:
    size = x.shape[ir.axis_of(x, dim)]
    ir.require_equal(size, expr.upper(size), "an unbound axis and the number of its parts")
    ir.require_le(expr.upper(size), _MOST_PARTS, _TOO_MANY_PARTS)
    return [ir.select(x, dim, position) for position in range(expr.upper(size))]


@lowers("aten.cat")
def cat(tensors: Sequence[Value], dim: int = 0, *, dtype: DType) -> Value:
    # PyTorch skips a tensor of shape (0,) whatever the others' rank.
    return ir.concat([ir.cast(x, dtype) for x in tensors if x.shape != (0,)] or tensors[:1], dim)


@lowers("aten.stack")
def stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    return ir.concat([ir.unsqueeze(x, dim) for x in tensors], dim)


@lowers("aten.roll")
def roll(x: Value, shifts: Sequence[Size], dims: Sequence[int] = ()) -> Value:
    if not dims:
        return ir.reshape(roll(ir.reshape(x, [x.numel]), shifts, [0]), x.shape)
    for shift, dim in zip(shifts, dims, strict=True):
        size = x.shape[ir.axis_of(x, dim)]
        x = ir.take(x, (ir.iota(size) - shift) % size, dim, checked=False)
    return x


@lowers("aten.as_strided_copy")
def as_strided(x: Value, size: Sequence[Size], stride: Sequence[Size], offset: Size | None = None) -> Value:
    """The strides count through `x` in row-major order."""
    offset = 0 if offset is None else offset
    reach = offset + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    for number in (offset, *size, *stride):
        ir.require_le(0, number, "as_strided cannot take a negative size, stride or offset")
    if 0 not in size:
        ir.require_le(reach + 1, x.numel, "as_strided reads {left} elements of a tensor that has {right}")
    return ir.strided(x, size, stride, offset)


@lowers("aten.unfold_copy")
def unfold(x: Value, dim: int, size: int, step: int) -> Value:
    if not x.rank:
        return narrow(ir.unsqueeze(x, 0), 0, 0, size)
    axis = ir.axis_of(x, dim)
    ir.require_le(size, x.shape[axis], "a window of {left} does not fit an axis of {right}")
    base, old = layout(x)
    shape, strides = [*old.shape, size], [*old.strides, old.strides[axis]]
    shape[axis], strides[axis] = (shape[axis] - size) // step + 1, strides[axis] * step
    return ir.strided(base, shape, strides, old.offset)


@lowers("aten.diagonal_copy")
def diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    a, b = ir.axis_of(x, dim1), ir.axis_of(x, dim2)
    base, old = layout(ir.permute(x, [*(axis for axis in range(x.rank) if axis not in (a, b)), a, b]))
    (*shape, rows, columns), (*strides, down, across) = old.shape, old.strides
    row, column = max(-offset, 0), max(offset, 0)
    length = expr.maximum(expr.minimum(rows - row, columns - column), 0)
    start = old.offset + row * down + column * across
    return ir.strided(base, [*shape, length], [*strides, down + across], start)
