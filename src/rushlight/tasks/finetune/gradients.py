"""The backward pass through the few primitives that a language model's layers are made of.

It works on the graph that a family builds, so the model that is trained is the very one that will be run.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import UnsupportedError
from rushlight.core.expr import Size
from rushlight.ir import Value
from rushlight.ir.attention import Rope
from rushlight.ir.attention_gradients import Attended
from rushlight.ir.elementwise import Map
from rushlight.ir.gradients import norm_gradient
from rushlight.ir.graph import Primitive, ancestors
from rushlight.ir.leaves import is_empty
from rushlight.ir.matmul import Linear
from rushlight.ir.movement import Concat, Copy, Take
from rushlight.ir.paged_attention import PagedAttention
from rushlight.ir.reductions import Norm
from rushlight.ir.views import View, around


def gradients(y: Value, dy: Value, sources: Sequence[Value], *, recompute: bool = False) -> list[Value]:
    """The f32 gradient of each source, given that of `y`.

    With `recompute`, only the inputs of norms wait for the backward pass, which computes the rest again.
    """
    varying, steps = set(sources), []
    for node in ancestors([y]):
        if not varying.isdisjoint(node.inputs):
            if type(node.op) not in _RULES:
                raise _unsupported(type(node.op).__name__)
            varying.update(node.outputs)
            steps.append(node.outputs[0])
    twins = _recomputed(steps) if recompute else {}
    found = {y: dy}
    for value in reversed(steps):
        given = _RULES[type(value.op)](value.op, twins.get(value, value), found.pop(value))
        if not varying.isdisjoint(value.inputs[len(given) :]):
            raise _unsupported(f"a learned operand of {type(value.op).__name__}")
        for x, dx in zip(value.inputs, given, strict=False):
            if x in varying:
                found[x] = found[x] + dx if x in found else dx
    return [found[source] for source in sources]


def _recomputed(steps: Sequence[Value]) -> dict[Value, Value]:
    """Each step on operands that rest on copies, so that the compiler does not take it for the original."""
    kept = {
        value.inputs[0] for value in steps if isinstance(value.op, Norm) and value.shape == steps[-1].shape
    }
    twins: dict[Value, Value] = {}
    operands: dict[Value, Value] = {}
    for value in steps:
        twins[value] = value.op(*(operands.get(x, x) for x in value.inputs))
        operands[value] = Copy()(value) if value in kept else twins[value]
    return twins


def _unsupported(what: str) -> UnsupportedError:
    return UnsupportedError(
        f"this model cannot be fine-tuned, since there is no backward pass for {what}; "
        "use one with plain attention and no experts"
    )


def _map(op: Map, y: Value, dy: Value) -> list[Value]:
    match op.name:
        case "cast":
            return [dy]
        case "add":
            return [dy, dy]
        case "mul":
            return [dy * y.inputs[1], dy * y.inputs[0]]
        case "div":
            return [dy / y.inputs[1]]
        case "sigmoid":
            return [dy * y * (1 - y)]
        case "tanh":
            return [dy * (1 - y * y)]
    raise _unsupported(op.name)


def _view(op: View, y: Value, dy: Value) -> list[Value]:
    """Seen in the order of its strides, a view is a box within its operand. The rest gets zeros."""
    [x] = y.inputs
    dy = ir.reduce("sum", dy, repeated, keep=True) if (repeated := _repeating_axes(op)) else dy
    axes = sorted((a for a in range(y.rank) if op.strides[a] != 0), key=lambda a: -expr.upper(op.strides[a]))
    box = ir.permute(dy, [*axes, *(a for a in range(y.rank) if a not in axes)])
    sizes, before, after = [*(y.shape[a] for a in axes), 1], [], []
    span, offset = x.numel, op.offset
    for size, stride in zip(sizes, [*(op.strides[a] for a in axes), 1], strict=True):
        start: Size = offset // stride
        extent = expr.exact_quotient(span, stride)
        if extent is None or not expr.provably_le(1, stride) or not expr.provably_le(start + size, extent):
            raise _unsupported("a view whose windows overlap")
        before.append(start)
        after.append(extent - start - size)
        span, offset = stride, offset - start * stride
    return [ir.reshape(ir.pad(ir.reshape(box, sizes), before, after), x.shape)]


def _repeating_axes(view: View) -> list[int]:
    return [axis for axis, size in enumerate(view.shape) if size != 1 and view.strides[axis] == 0]


def _concat(op: Concat, y: Value, dy: Value) -> list[Value]:
    sizes = [x.shape[op.axis] for x in y.inputs]
    return [ir.narrow(dy, op.axis, sum(sizes[:number]), size) for number, size in enumerate(sizes)]


def _take(op: Take, y: Value, dy: Value) -> list[Value]:
    table, positions = y.inputs
    return [ir.scatter(ir.full(table.shape, 0, dy.dtype), around(table, 0), positions, dy, "add")]


def _linear(op: Linear, y: Value, dy: Value) -> list[Value]:
    x, weight = y.inputs
    return [ir.matmul(dy, weight), ir.matmul(ir.transpose(dy), x)]


def _norm(op: Norm, y: Value, dy: Value) -> list[Value]:
    x, gain = y.inputs
    x = x - ir.mean(x, [1], keep=True) if op.center else x
    factor = ir.apply("rsqrt", ir.mean(x * x, [1], keep=True) + op.eps)
    return [norm_gradient(dy * gain, x * factor, factor, [1], center=op.center)]


def _rope(op: Rope, y: Value, dy: Value) -> list[Value]:
    _, cos, sin = y.inputs
    return [op(dy, cos, -sin)]


def _attention(op: PagedAttention, y: Value, dy: Value) -> list[Value]:
    """Each token's key must lie at the token's own place in the batch."""
    q, k, v, positions, *_, sinks = y.inputs
    if not is_empty(sinks):
        raise _unsupported("attention sinks")
    seen = positions if op.window is None else ir.apply("minimum", positions, op.window - 1)
    firsts, in_halves = ir.iota(q.shape[1]) - seen, k.dtype is DType.F16
    use = Attended(q, k, v, op.scale, causal=True, firsts=firsts, softcap=op.softcap, in_halves=in_halves)
    return use.gradients(y, dy, use.log_totals())


_RULES: dict[type[Primitive], Callable[[Any, Value, Value], list[Value]]] = {
    Map: _map,
    View: _view,
    Concat: _concat,
    Take: _take,
    Copy: lambda op, y, dy: [dy],
    Linear: _linear,
    Norm: _norm,
    Rope: _rope,
    PagedAttention: _attention,
}
"""From an op, its result and that one's gradient, to the gradients of its leading operands."""
