"""Views: reshaping, permuting, slicing and broadcasting, all as one strided primitive."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rushlight.core import expr
from rushlight.core.dtypes import Array
from rushlight.core.errors import ShapeError
from rushlight.core.expr import Shape, Size
from rushlight.ir.graph import Live, Primitive, Type, Value
from rushlight.ir.leaves import Complex, Fill, full
from rushlight.ir.tracing import require_equal, require_le


@dataclass(frozen=True)
class View(Primitive):
    """The element at `coordinates` is the operand's row-major element `offset + coordinates · strides`."""

    inlines = True
    shape: Shape
    strides: Shape
    offset: Size

    def infer(self, *inputs: Value) -> Type:
        return Type(self.shape, inputs[0].dtype)

    def evaluate(self, live: Live, *arrays: Array) -> Array:
        grids = np.indices([live(size) for size in self.shape], sparse=True)
        steps = (grid * live(stride) for grid, stride in zip(grids, self.strides, strict=True))
        return np.asarray(arrays[0].reshape(-1)[sum(steps, np.array(live(self.offset)))])

    def rebuild(self, *inputs: Value) -> tuple[Value, ...]:
        [x] = inputs
        if self.is_dense and self.offset == 0 and expr.product(self.shape) == x.numel:
            return (reshape(x, self.shape),)
        return (strided(x, self.shape, self.strides, self.offset),)

    @property
    def is_dense(self) -> bool:
        """Whether it reads one unbroken run of its operand, in order."""
        return self.strides == dense_strides(self.shape)


def dense_strides(shape: Sequence[Size]) -> Shape:
    """Row-major strides. An axis of size 1 always has stride 0, so that equal views compare equal."""
    return tuple(0 if size == 1 else expr.product(shape[axis + 1 :]) for axis, size in enumerate(shape))


def layout(x: Value) -> tuple[Value, View]:
    """The value that `x` is a view of, and that view. Any value is a view of itself."""
    if isinstance(x.op, View):
        return x.inputs[0], x.op
    return x, View(x.shape, dense_strides(x.shape), 0)


def is_reshape(x: Value) -> bool:
    op = x.op
    return isinstance(op, View) and op.is_dense and op.offset == 0 and x.numel == x.inputs[0].numel


def unreshaped(x: Value) -> Value:
    while is_reshape(x):
        x = x.inputs[0]
    return x


def strided(base: Value, shape: Sequence[Size], strides: Sequence[Size], offset: Size = 0) -> Value:
    """A view of `base`'s elements in row-major order. The caller keeps it within bounds."""
    shape = tuple(shape)
    if isinstance(base.op, Complex):
        return base.op(strided(base.inputs[0], (*shape, 2), (*(2 * s for s in strides), 1), 2 * offset))
    if isinstance(base.op, Fill):
        return Fill(base.op.value, shape, base.dtype)()
    if 0 in shape:
        return full(shape, 0, base.dtype)
    while isinstance(base.op, View) and base.op.is_dense:
        offset, base = offset + base.op.offset, base.inputs[0]
    steps = tuple(0 if size == 1 else stride for size, stride in zip(shape, strides, strict=True))
    view = View(shape, steps, offset)
    return base if view.is_dense and offset == 0 and shape == base.shape else view(base)


def reshape(x: Value, shape: Sequence[Size]) -> Value:
    """The same elements in another shape. One size may be -1."""
    if -1 in shape:
        rest = expr.product(size for size in shape if size != -1)
        shape = [x.numel // rest if size == -1 and rest != 0 else size for size in shape]
    if any(expr.upper(size) < 0 for size in shape):
        raise ShapeError(f"cannot reshape {x} to {list(shape)}")
    if expr.product(shape) != x.numel:
        require_equal(*_cancel(x.shape, shape), f"the sizes of {x} and its reshape to {list(shape)}")
    if isinstance(x.op, Complex):
        return x.op(reshape(x.inputs[0], (*shape, 2)))
    base, view = layout(x)
    strides = _reshaped_strides(view, shape)
    if strides is None:
        return strided(x, shape, dense_strides(shape))
    return strided(base, shape, strides, view.offset)


def permute(x: Value, axes: Sequence[int]) -> Value:
    order = [axis_of(x, axis) for axis in axes]
    if sorted(order) != list(range(x.rank)):
        raise ShapeError(f"{list(axes)} is not an order of the axes of {x}")
    if isinstance(x.op, Complex):
        return x.op(permute(x.inputs[0], [*order, x.rank]))
    base, view = layout(x)
    return strided(base, [view.shape[a] for a in order], [view.strides[a] for a in order], view.offset)


def move_axis(x: Value, source: int, destination: int) -> Value:
    order = list(range(x.rank))
    if order:
        order.insert(axis_of(x, destination), order.pop(axis_of(x, source)))
    return permute(x, order)


def transpose(x: Value) -> Value:
    """Swap the last two axes."""
    return move_axis(x, -1, -2)


def broadcast_to(x: Value, shape: Sequence[Size]) -> Value:
    added = len(shape) - x.rank
    if added < 0:
        raise ShapeError(f"cannot broadcast {x} to {list(shape)}")
    for old, new in zip(x.shape, shape[added:], strict=True):
        if old != 1:
            require_equal(old, new, "broadcast sizes")
    base, view = layout(x)
    return strided(base, shape, [0] * added + list(view.strides), view.offset)


def broadcast_shapes(*shapes: Shape) -> Shape:
    """The shape to broadcast to. `broadcast_to` checks that each operand fits it."""
    rank = max(map(len, shapes), default=0)
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    # Of sizes that must be equal, the one with the shortest spelling makes the simplest kernels.
    return tuple(min((s for s in sizes if s != 1), key=_complexity, default=1) for sizes in columns)


def narrow(x: Value, axis: int, start: Size, length: Size, step: int = 1) -> Value:
    """`length` positions along an axis, `step` apart from `start`. The caller keeps them within bounds."""
    axis = axis_of(x, axis)
    base, view = layout(x)
    shape, strides = list(view.shape), list(view.strides)
    offset = view.offset + start * strides[axis]
    shape[axis], strides[axis] = length, strides[axis] * step
    return strided(base, shape, strides, offset)


def select(x: Value, axis: int, position: Size) -> Value:
    """One position along an axis, which is dropped. A negative position counts from the end."""
    axis = axis_of(x, axis)
    size = x.shape[axis]
    position = from_end(position, size)
    require_le(0, position, f"an index is before the start of axis {axis} of {x}")
    require_le(position + 1, size, f"an index needs {{left}} elements on axis {axis}, which has {{right}}")
    return reshape(narrow(x, axis, position, 1), x.shape[:axis] + x.shape[axis + 1 :])


def from_end(position: Size, size: Size) -> Size:
    """A position counted from the start, given one that counts from the end if it is negative."""
    return position + size * expr.minimum(expr.maximum(-position, 0), 1)


def flip(x: Value, axis: int) -> Value:
    size = x.shape[axis_of(x, axis)]
    return narrow(x, axis, size - 1, size, step=-1)


def unsqueeze(x: Value, axis: int) -> Value:
    if not -x.rank - 1 <= axis <= x.rank:
        raise ShapeError(f"cannot insert axis {axis} into {x}")
    axis %= x.rank + 1
    return reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def as_rows(x: Value) -> Value:
    """A matrix whose rows are `x`'s last axis."""
    return reshape(x, (expr.product(x.shape[:-1]), x.shape[-1] if x.rank else 1))


def around(x: Value, axis: int) -> Shape:
    """Three sizes: of all the axes before one, of that one, and of all those after it."""
    axis = axis_of(x, axis)
    return tuple(map(expr.product, (x.shape[:axis], x.shape[axis : axis + 1], x.shape[axis + 1 :])))


def axis_of(x: Value, axis: int) -> int:
    """An axis counted from 0. As in PyTorch, a 0-d tensor answers to 0 and -1."""
    rank = max(x.rank, 1)
    if not -rank <= axis < rank:
        raise ShapeError(f"{x} has no axis {axis}")
    return axis % rank


def _complexity(size: Size) -> int:
    return 0 if isinstance(size, int) else len(repr(size))


def _cancel(a: Sequence[Size], b: Sequence[Size]) -> tuple[Size, Size]:
    """Two products without their common symbolic factors, which lets the rest be solved."""
    left, right = list(a), list(b)
    for size in a:
        if not isinstance(size, int) and size in right:
            left.remove(size)
            right.remove(size)
    return expr.product(left), expr.product(right)


def _reshaped_strides(view: View, shape: Sequence[Size]) -> list[Size] | None:
    """Strides that give a view's elements another shape, if there are any."""
    runs: list[tuple[Size, Size]] = []  # Sizes and strides, with evenly spaced neighbours merged.
    for size, stride in zip(view.shape, view.strides, strict=True):
        if runs and runs[-1][1] == size * stride and size != 1:
            runs[-1] = runs[-1][0] * size, stride
        elif size != 1:
            runs.append((size, stride))
    strides: list[Size] = []
    for size in reversed(shape):
        if size == 1:
            strides.append(0)
            continue
        if not runs:
            return None
        length, stride = runs.pop()
        left = expr.exact_quotient(length, size)
        if left is None:
            return None
        strides.append(stride)
        if left != 1:
            runs.append((left, stride * size))
    return None if runs else strides[::-1]
