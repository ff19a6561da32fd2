"""Large uploads, which go through a few mapped staging buffers that are reused."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

from rushlight.core.dtypes import Array
from rushlight.plan.storage import Storage
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.native.commands import Copy
from rushlight.runtime.owned import OwnedBuffers

# For a write above this size Dawn allocates afresh on each call: 27 ms for 19 MB, measured on an H100.
LARGEST_QUEUED_WRITE = 4 << 20
# Larger batches take longer to allocate than they save, and smaller ones wait more for the device.
_BATCH_BYTES = 16 << 20
_SLICE_BYTES = 2 << 20


class Write(NamedTuple):
    buffer: Any
    offset: int
    data: Array


def batches(contents: Iterable[tuple[Any, Sequence[Array]]]) -> Iterator[list[Write]]:
    """Cut each buffer's data into slices that one thread copies, in batches that fit a staging buffer."""
    batch: list[Write] = []
    used = 0
    for buffer, pieces in contents:
        for piece, offset in zip(pieces, accumulate((p.nbytes for p in pieces), initial=0), strict=False):
            for start in range(0, piece.nbytes, _SLICE_BYTES):
                write = Write(buffer, offset + start, piece[start : start + _SLICE_BYTES])
                if used + _room(write) > _BATCH_BYTES:
                    yield batch
                    batch, used = [], 0
                batch.append(write)
                used += _room(write)
    if batch:
        yield batch


class Uploader:
    """With two staging buffers, one is filled while the device drains the other. With none, it queues writes.

    `spread` is `map`, or a thread pool's: one core copies memory far more slowly than the bus takes it.
    """

    def __init__(self, gpu: Gpu, owned: OwnedBuffers, count: int, spread: Callable[..., Any] = map) -> None:
        self._gpu = gpu
        self._owned = owned
        self._spread = spread
        self._ring = deque(
            owned.create(_BATCH_BYTES, "MAP_WRITE|COPY_SRC")
            for _ in range(count)
            if gpu.has_room(_BATCH_BYTES)
        )

    def send(self, batch: Sequence[Write]) -> None:
        gpu = self._gpu
        if not self._ring:
            for buffer, offset, data in batch:
                gpu.upload(buffer, data, offset)
            return
        # If Ctrl-C cuts this short, the buffer may be left mapped, and so it is not put back.
        staging, places = self._ring.popleft(), list(accumulate(map(_room, batch[:-1]), initial=0))
        fill = gpu.wait(gpu.commands.map_to_write(staging))
        list(self._spread(fill, places, [write.data for write in batch]))
        gpu.commands.unmap(staging)
        copies = zip(batch, places, strict=True)
        gpu.submit([], [Copy(staging, w.buffer, w.data.nbytes, w.offset, place) for w, place in copies])
        self._ring.append(staging)

    def close(self) -> None:
        while self._ring:
            self._owned.destroy(self._ring.pop())


def _room(write: Write) -> int:
    return Storage.U8.nbytes(write.data.nbytes)
