"""Loading a model onto a device, with the context that was asked for or as long a one as suits it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress

from rushlight.core.errors import DeviceError, UnsupportedError
from rushlight.llm.engine import Engine
from rushlight.llm.memory import require_room
from rushlight.llm.source import DEFAULT_CONTEXT, Source
from rushlight.runtime.gpu import Gpu

# Tool lists and thinking take many thousands of tokens. A CPU would need hours for the longer one.
_GPU_CONTEXT = 32_768
_SOFTWARE_CONTEXT = 8192
# What the desktop and other programs hold of the GPU's memory is not known.
_SHARE_OF_MEMORY = 0.75


def load(
    gpu: Gpu, read: Callable[..., Source], lanes: int | None, source: Source | None = None
) -> tuple[Source, Engine]:
    """If it does not fit, `read` is asked for shorter contexts, so that the error can name one that does."""
    source = source or read()
    decoder = source.compile(gpu.profile, lanes)
    require_room(gpu, decoder, lambda context: read(context=context).compile(gpu.profile, lanes))
    return source, Engine(gpu, decoder)


def load_with_long_context(gpu: Gpu, read: Callable[..., Source], lanes: int | None) -> tuple[Source, Engine]:
    """The context is halved until the model fits with room to spare, but not below the usual default."""
    context = _SOFTWARE_CONTEXT if gpu.adapter.is_software else _GPU_CONTEXT
    source = read(default_context=context)
    while DEFAULT_CONTEXT < source.context <= context:
        with suppress(DeviceError, UnsupportedError):
            decoder = source.compile(gpu.profile, lanes)
            if decoder.plan.nbytes <= _SHARE_OF_MEMORY * gpu.room:
                return source, Engine(gpu, decoder)
        context = max(DEFAULT_CONTEXT, source.context // 2)
        source = read(default_context=context)
    return load(gpu, read, lanes, source)
