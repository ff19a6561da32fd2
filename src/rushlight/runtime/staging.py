"""The buffers through which a program's results come down, and its large inputs go up."""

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


class Staging:
    """Each is made when first needed and then reused, so a warm program creates none."""

    def __init__(self, gpu: Gpu, owned: OwnedBuffers) -> None:
        self._gpu = gpu
        self._owned = owned
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)
        self._uploads: dict[int, Any] = {}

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
        if buffer.size > _LARGEST_QUEUED_WRITE and buffer.size not in self._uploads:
            self._uploads[buffer.size] = self._owned.create(buffer.size, "MAP_WRITE|COPY_SRC")
        staging = self._uploads.get(buffer.size)
        # It is left mapped only if Ctrl-C cut an earlier write short.
        if staging is None or data.nbytes <= _LARGEST_QUEUED_WRITE or staging.map_state != "unmapped":
            self._gpu.upload(buffer, data)
            return
        staging.map_sync("WRITE")
        staging.write_mapped(data)
        staging.unmap()
        self._gpu.submit([], [Copy(staging, buffer, data.nbytes)])
