"""Refusing a language model that the GPU cannot hold before it is uploaded, and saying what would fit."""

from __future__ import annotations

import math
from collections.abc import Callable

from rushlight.core.errors import DeviceError
from rushlight.llm.runner import Decoder
from rushlight.plan.schema import Role
from rushlight.runtime.gpu import Gpu

_LEAST_CONTEXT = 64
# As in a Q4_K_M file, with a fifth of the memory left for the cache and for working.
_BYTES_A_PARAMETER = 4.9 / 8 / 0.8


def require_room(gpu: Gpu, decoder: Decoder, with_context: Callable[[int], Decoder]) -> None:
    """`with_context` compiles the same model for another context."""
    if gpu.has_room(need := _bytes(decoder, *Role)):
        return
    weights, cache = _bytes(decoder, Role.CONSTANT), _bytes(decoder, Role.STATE)
    if context := _fitting_context(decoder, with_context, gpu.room):
        remedy = f"it fits with context={context} (--context)"
        remedy += ", and a lower `parallel` saves memory too" if decoder.layout.lanes > 1 else ""
    else:
        remedy = (
            f"about {gpu.room / _BYTES_A_PARAMETER / 1e9:,.3g} billion parameters would fit in 4 bits, "
            'as with weights="int4" or a Q4_K_M GGUF file'
        )
    raise DeviceError(
        f"out of GPU memory: this model needs {_size(need)}, of which {_size(weights)} is weights and "
        f"{_size(cache)} the cache for a context of {decoder.layout.context}, and there is room for "
        f"{_size(gpu.room)} on {gpu.adapter.name}; {remedy}"
    )


def _fitting_context(decoder: Decoder, with_context: Callable[[int], Decoder], room: float) -> int | None:
    """A power of two. It is tried, since rings, recurrent states and scratch do not shrink in proportion."""
    while (need := _bytes(decoder, *Role)) > room:
        weights, context = _bytes(decoder, Role.CONSTANT), decoder.layout.context
        share = (room - weights) / (need - weights)
        if share <= 0 or context <= _LEAST_CONTEXT:
            return None
        decoder = with_context(2 ** int(math.log2(max(context * share, _LEAST_CONTEXT))))
        if _bytes(decoder, *Role) >= need:  # A `.pte`'s cache keeps the size that it was exported with.
            return None
    return decoder.layout.context


def _bytes(decoder: Decoder, *roles: Role) -> int:
    return sum(buffer.size for buffer in decoder.plan.buffers if buffer.role in roles)


def _size(count: float) -> str:
    return f"{count / 2**30:,.2f} GiB" if count >= 2**30 else f"{count / 2**20:,.1f} MiB"
