"""The routes of attention."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

from rushlight.core import expr
from rushlight.kernels.attention import decode, prefill
from rushlight.kernels.attention.heads import Heads
from rushlight.kernels.attention.serial import serial
from rushlight.kernels.attention.tensor_cores import on_tensor_cores
from rushlight.kernels.task import Declined, Route, Task, at_most

_WIDEST_HEAD = 256
# Debian 12's lavapipe stops a thread after 65,535 loop iterations.
_MOST_SOFTWARE_KEYS = 60_000


def attention_routes(task: Task) -> Iterator[Route | Declined]:
    heads = Heads.of(task)
    if heads is None:
        yield Declined("attention", "the count or size of the heads is dynamic")
    elif heads.channels == 0:
        yield Declined("attention", "the keys have no channels")
    elif max(heads.channels, heads.value_channels) > _WIDEST_HEAD:
        yield Declined("attention", f"a head has more than {_WIDEST_HEAD} channels")
    elif not task.profile.software:
        yield decode.decode(heads)
        yield on_tensor_cores(heads)
        yield prefill.prefill(heads)
    elif expr.upper(heads.keys) > _MOST_SOFTWARE_KEYS:
        yield Declined("attention", f"there may be more than {_MOST_SOFTWARE_KEYS} keys")
    else:
        yield Route(decode.NAME, partial(serial, heads), at_most(heads.queries, 1))
        yield Route(prefill.NAME, partial(serial, heads))
