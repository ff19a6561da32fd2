"""The buffers through which a program's results come down, and its weights and large inputs go up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from rushlight.core.dtypes import Array
from rushlight.runtime.commands import Copy
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.owned import OwnedBuffers

# For a write above this size Dawn allocates afresh on each call: 27 ms for 19 MB, measured on an H100.
_LARGEST_QUEUED_WRITE = 4 << 20
_PIECE_BYTES = 16 << 20


class Staging:
    """Each is made when first needed and then reused, so a warm program creates none."""

    def __init__(self, gpu: Gpu, owned: OwnedBuffers) -> None:
        self._gpu = gpu
        self._owned = owned
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)
        self._upload: Any = None

    def take(self, size: int) -> Any:
        """A buffer to read through."""
        idle = self._idle[size]
        return idle.pop() if idle else self._owned.create(size, "MAP_READ|COPY_DST")

    def give_back(self, staging: Any) -> None:
        self._idle[staging.size].append(staging)

    def discard(self, taken: Iterable[Any]) -> None:
        """Free the buffers of a call that was cut short, since nobody can tell whether they are mapped."""
        for staging in taken:
            self._owned.destroy(staging)

    def write(self, buffer: Any, data: Array) -> None:
        if buffer.size > _LARGEST_QUEUED_WRITE and self._upload is None and self._gpu.has_room(_PIECE_BYTES):
            self._upload = self._owned.create(_PIECE_BYTES, "MAP_WRITE|COPY_SRC")
        # It is left mapped only if Ctrl-C cut an earlier write short.
        is_ready = self._upload is not None and self._upload.map_state == "unmapped"
        if data.nbytes <= _LARGEST_QUEUED_WRITE or not is_ready:
            self._gpu.upload(buffer, data)
            return
        for start in range(0, data.nbytes, _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            self._upload.map_sync("WRITE")
            self._upload.write_mapped(piece)
            self._upload.unmap()
            self._gpu.submit([], [Copy(self._upload, buffer, piece.nbytes, start)])

    def finish_loading(self) -> None:
        """Most programs have no large input, and so no more use for the buffer that their weights took."""
        if self._upload is not None:
            self._owned.destroy(self._upload)
            self._upload = None
