"""The routes of attention."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.ir.graph import Node
from rushlight.ir.paged_attention import AppendAndAttend
from rushlight.kernels.attention import append, decode, prefill, serial
from rushlight.kernels.attention.heads import Heads
from rushlight.kernels.attention.tensor_cores import on_tensor_cores
from rushlight.kernels.task import Declined, Launch, Route, Task, at_most, scratch

_WIDEST_HEAD = 512


def attention_routes(task: Task) -> Iterator[Route | Declined]:
    heads = Heads.of(task)
    if heads is None:
        yield Declined("attention", "the count or size of the heads is dynamic")
    elif heads.channels == 0:
        yield Declined("attention", "the keys have no channels")
    elif max(heads.channels, heads.value_channels) > _WIDEST_HEAD:
        yield Declined("attention", f"a head has more than {_WIDEST_HEAD} channels")
    elif task.profile.software and expr.upper(heads.keys) > serial.MOST_KEYS:
        yield Declined("attention", f"there may be more than {serial.MOST_KEYS} keys")
    else:
        when, most_tokens = _decoding(heads)
        if task.profile.software:
            yield Route(decode.NAME, partial(serial.serial, heads), when)
            yield Route(prefill.NAME, partial(serial.serial, heads))
            return
        yield from decode.decode(heads, when, most_tokens)
        yield on_tensor_cores(heads)
        yield prefill.prefill(heads)
        if heads.is_paged:  # It has no decomposition to fall back on.
            yield decode.any_tokens(heads)


def _decoding(heads: Heads) -> tuple[expr.Size, int]:
    """The condition under which each token reads the cache by itself, and how many there can be then."""
    if not heads.is_paged:
        return at_most(heads.queries, 1), expr.upper(heads.batch)
    if heads.segments == 0:
        return 0, expr.upper(heads.tokens)
    most = expr.maximum(heads.segments, heads.task.tuning.decode_tokens)
    return at_most(heads.tokens, most), expr.upper(expr.minimum(most, heads.tokens))


def append_and_attend_routes(task: Task) -> Iterator[Route | Declined]:
    """A step of one token a sequence appends as it attends. Any other takes the two ops in turn."""
    op = task.node.op
    assert isinstance(op, AppendAndAttend)
    first = Node(op.append, task.node.inputs[:-5])
    q = scratch("queries", first.outputs[0].shape)
    # `has_kernel` asks before any result has a buffer.
    caches = [target() for target in task.targets[1:]] or first.outputs[1:]
    second = Node(op.attend, [q(), *caches, *task.node.inputs[-5:]])
    appending = replace(task, node=first, results=first.outputs, targets=(q, *task.targets[1:]))
    attending = replace(task, node=second, results=second.outputs)
    heads = Heads.of(attending)
    if reason := append.obstacle(first, task):
        yield Declined(append.NAME, reason)
    elif task.profile.software or heads is None or caches[0].dtype is not DType.F16:
        yield Declined(decode.NAME, "it appends only on a GPU, and to an f16 cache")
    elif heads.channels != 8 * decode.lanes_of(heads):
        yield Declined(decode.NAME, "it appends only where the head size is a power of two")
    else:
        yield from decode.decode(
            heads, at_most(heads.tokens, heads.segments), expr.upper(heads.segments), first
        )
        for route in attention_routes(attending):
            yield (
                replace(route, build=partial(_after, appending, route)) if isinstance(route, Route) else route
            )


def _after(appending: Task, route: Route) -> Iterable[Launch]:
    return [append.append(appending), *route.build()]
