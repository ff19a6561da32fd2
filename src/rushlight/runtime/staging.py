"""The buffers through which a program's results come down, and its large inputs go up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from rushlight.core.dtypes import Array
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.owned import OwnedBuffers
from rushlight.runtime.uploads import LARGEST_QUEUED_WRITE, Uploader, batches


class Staging:
    """Each is made when first needed and then reused, so a warm program creates none."""

    def __init__(self, gpu: Gpu, owned: OwnedBuffers) -> None:
        self._gpu = gpu
        self._owned = owned
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)
        self._uploader: Uploader | None = None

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
        if buffer.size > LARGEST_QUEUED_WRITE and self._uploader is None:
            self._uploader = Uploader(self._gpu, self._owned, 1)
        if self._uploader is None or data.nbytes <= LARGEST_QUEUED_WRITE:
            self._gpu.upload(buffer, data)
            return
        for batch in batches([(buffer, [data])]):
            self._uploader.send(batch)
