"""Lays a convolution's input out so that tensor cores read its patches in wide loads.

A patch runs through the channels, which lie a whole image apart. So the padded input is first copied as f16
with each eight channels of a pixel side by side, and the filters are put in the same order.
"""

from __future__ import annotations

from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.expr import Size
from rushlight.ir.elementwise import cast
from rushlight.ir.graph import Graph, Value, substitute
from rushlight.ir.matmul import Matmul
from rushlight.ir.movement import Copy
from rushlight.ir.views import View, broadcast_to, layout, narrow, reshape, strided, transpose, unreshaped
from rushlight.passes.fold_constants import fold_constants

_CHANNELS = 8


def block_channels(graph: Graph, half_precision: bool) -> Graph:
    replacements: dict[Value, Value] = {}
    for node in graph.nodes():
        if not isinstance(node.op, Matmul):
            continue
        filters, patches = node.inputs
        is_half = half_precision or filters.dtype is patches.dtype is DType.F16
        is_shared = layout(filters)[1].strides[0] == 0  # By the whole batch, and so not in groups.
        if is_half and is_shared and patches.dtype.is_float and (found := _blocked_patches(patches)):
            blocked, taps = found
            replacements[node.outputs[0]] = node.op(_blocked_filters(filters, taps), blocked)
    return fold_constants(substitute(graph, replacements)) if replacements else graph


def _blocked_patches(patches: Value) -> tuple[Value, Size] | None:
    """For `[B, places, K]` that is a view of images' windows: its stand-in, and the count of taps."""
    if patches.rank != 3 or not isinstance((windows := unreshaped(transpose(patches))).op, View):
        return None
    [images], view = windows.inputs, windows.op
    if images.rank < 3 or view.shape[:2] != images.shape[:2] or view.offset != 0:
        return None
    (batch, channels, *sides), spatial = images.shape, images.rank - 2
    if windows.rank != 2 + 2 * spatial or not expr.divides(_CHANNELS, channels):
        return None
    pixels, taps, places = expr.product(sides), view.shape[2 : 2 + spatial], view.shape[2 + spatial :]
    reach = sum((size - 1) * stride for size, stride in zip(view.shape[2:], view.strides[2:], strict=True))
    if (
        view.strides[:2] != layout(reshape(images, (batch, channels, pixels)))[1].strides[:2]
        or patches.shape != (batch, expr.product(places), channels * expr.product(taps))
        or not all(expr.provably_le(0, stride) for stride in view.strides)
        or not expr.provably_le(reach + 1, pixels)
    ):
        return None
    blocks = channels // _CHANNELS
    blocked = Copy()(cast(transpose(reshape(images, (batch * blocks, _CHANNELS, pixels))), DType.F16))
    steps = [_CHANNELS * stride for stride in view.strides[2:]]
    strides = [channels * pixels, *steps[spatial:], _CHANNELS * pixels, *steps[:spatial], 1]
    stand_in = strided(blocked, [batch, *places, blocks, *taps, _CHANNELS], strides)
    return reshape(stand_in, patches.shape), expr.product(taps)


def _blocked_filters(filters: Value, taps: Size) -> Value:
    shared = narrow(filters, 0, 0, 1)
    blocked = transpose(reshape(shared, (-1, _CHANNELS, taps)))
    return broadcast_to(reshape(blocked, shared.shape), filters.shape)
