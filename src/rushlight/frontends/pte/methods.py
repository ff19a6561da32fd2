"""Traces one method of a `.pte`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import FormatError, UnsupportedError
from rushlight.formats import vk00, xn01
from rushlight.formats.flatbuffer import pick
from rushlight.formats.jumps import Branch, Loop, every_call
from rushlight.formats.pte import DelegateCall, Instruction, Method
from rushlight.formats.records import Call, References, Tensor
from rushlight.frontends.pte.control import trace_branch, trace_loop
from rushlight.frontends.pte.names import delegated_name, outer_name
from rushlight.frontends.pte.scope import Scope
from rushlight.frontends.pte.xnnpack import call_xnnpack


def op_names(method: Method) -> Iterator[str]:
    for call in every_call(method.calls):
        if isinstance(call, Call):
            yield outer_name(call.name)[0]
        elif isinstance(call, DelegateCall) and isinstance(call.delegate, vk00.Delegate):
            yield from (delegated_name(inner.name) for inner in call.delegate.calls)


def trace_method(method: Method, cache_dtype: DType, trace: ir.Trace) -> ir.Graph:
    scope = Scope(method.name, method.values, cache_dtype, {})
    for number, position in enumerate(method.inputs):
        record = scope.record(position)
        if isinstance(record, Tensor):
            scope.set(position, _tensor_input(trace, number, record))
        else:
            scope.set(position, _scalar_input(trace, number, record, is_read=_is_read(method, position)))
    updates = _trace_calls(cache_dtype, scope, method.calls)
    outputs, literals = [], {}
    for number, result in enumerate(map(scope.get, method.outputs)):
        if isinstance(result, ir.Value | expr.Expr):
            outputs.append(result if isinstance(result, ir.Value) else ir.cast(result, DType.I64))
        elif isinstance(result, list) and any(isinstance(item, ir.Value | expr.Expr) for item in result):
            raise UnsupportedError(f"{method.name} returns a list of tensors as one value")
        else:
            literals[number] = result
    return trace.finish(outputs, updates | scope.updates, literals)


def _trace_calls(cache_dtype: DType, scope: Scope, calls: Sequence[Instruction]) -> dict[ir.Value, ir.Value]:
    """Gives the changes that delegates make to their own state."""
    updates: dict[ir.Value, ir.Value] = {}
    for call in calls:
        if isinstance(call, Call):
            _call_kernel(scope, call)
        elif isinstance(call, Branch):
            trace_branch(scope, call, partial(_trace_calls, cache_dtype))
        elif isinstance(call, Loop):
            trace_loop(scope, call, partial(_trace_calls, cache_dtype))
        elif isinstance(call.delegate, xn01.Graph):
            call_xnnpack(scope, call.delegate, call.arguments)
        else:
            updates |= _call_vulkan(scope, call.delegate, call.arguments, cache_dtype)
    return updates


def _tensor_input(trace: ir.Trace, number: int, record: Tensor) -> ir.Value:
    """A file holds only upper bounds, so each axis of a dynamic input is a symbol until an op pins it."""
    shape = [
        expr.symbol(f"in{number}_dim{axis}", 0, bound) if record.dynamic and bound > 1 else bound
        for axis, bound in enumerate(record.shape)
    ]
    return trace.input(shape, record.dtype)


def _scalar_input(trace: ir.Trace, number: int, record: object, *, is_read: bool) -> expr.Size:
    """An integer that no op reads was baked into the program, so a call must pass the same one."""
    if is_read and isinstance(record, int | None):
        return ir.host_element(trace.input((), DType.I64), 0)
    if not isinstance(record, int) or record < 0:
        raise UnsupportedError(
            f"input {number} is {str(record)[:40]}, but must be a tensor, a bool or an int from 0 up; "
            "pass it as a tensor, or make it a constant of the module"
        )
    size = ir.host_element(trace.input((), DType.BOOL if isinstance(record, bool) else DType.I64), 0)
    message = f"input {number} was {record} when the model was exported, and cannot change"
    ir.require_le(size, int(record), message)
    ir.require_le(int(record), size, message)
    return record


def _is_read(method: Method, position: int) -> bool:
    """A list of integers refers to its items, as a list of tensors does."""
    lists = [record.items for record in method.values if isinstance(record, References)]
    return any(position in read for read in (*lists, *(call.arguments for call in every_call(method.calls))))


def _call_kernel(scope: Scope, call: Call) -> None:
    name, has_outs = outer_name(call.name)
    if not call.arguments:
        raise FormatError(f"it is damaged: {name} has no result")
    *arguments, returned = call.arguments
    results = scope.members(returned)
    if has_outs:  # They come just before the returned value, which repeats them.
        one_by_one = tuple(arguments[-len(results) :]) == results
        arguments = arguments[: -len(results) if one_by_one else -1]
    scope.call(name, arguments, results)


def _check_arity(delegate: vk00.Delegate, arguments: Sequence[int]) -> None:
    extra = len(delegate.inputs) + len(delegate.outputs) - len(arguments)
    if extra > 0 and delegate.outputs:
        record = pick(delegate.values, delegate.outputs[0], "value")
        what = f" ({record.dtype}{list(record.shape)})" if isinstance(record, Tensor) else ""
        raise UnsupportedError(
            f"a delegate has a mutated buffer{what} that the file does not link to its new value; "
            "export the model with rushlight.export_pte, which keeps such buffers outside the delegate"
        )
    if extra:
        raise UnsupportedError(
            "a delegate's inputs and outputs do not match its call, as happens before ExecuTorch 1.6 when it "
            "ignores an input or repeats an output; export it again with rushlight.export_pte"
        )


def _call_vulkan(
    outer: Scope, delegate: vk00.Delegate, arguments: Sequence[int], cache_dtype: DType
) -> dict[ir.Value, ir.Value]:
    _check_arity(delegate, arguments)
    # The exporter narrows int64 to int32 and, with force_fp16, f32 to f16. Undo both, so that an overflow
    # is reported as int64's are, and sums keep their precision.
    widened = {DType.I32: DType.I64}
    if delegate.forced_fp16:
        widened[DType.F16] = DType.F32
    scope = Scope(delegate.name, delegate.values, cache_dtype, widened)
    for inner, position in zip(delegate.inputs, arguments, strict=False):
        scope.set(inner, outer.get(position))
    for op in delegate.calls:
        if not op.arguments:
            raise FormatError(f"it is damaged: {op.name} has no result")
        *operands, result = op.arguments
        scope.call(delegated_name(op.name), operands, scope.members(result))
        if delegate.forced_fp16 and _converts_floats(op, scope):
            scope.set(result, ir.cast(scope.get(result), DType.F16))
    for inner, position in zip(delegate.outputs, arguments[len(delegate.inputs) :], strict=True):
        outer.set(position, scope.get(inner))
    return scope.updates


def _converts_floats(op: Call, scope: Scope) -> bool:
    """With force_fp16 the model's own `.half()` reads as f16 to f16. The exporter drops idle conversions."""
    ends = [scope.record(position) for position in (op.arguments[0], op.arguments[-1])]
    are_halves = all(isinstance(end, Tensor) and end.dtype is DType.F16 for end in ends)
    return are_halves and delegated_name(op.name) in ("aten._to_copy", "dim_order_ops._to_dim_order_copy")
