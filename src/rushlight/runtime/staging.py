"""The buffers through which a program's results come down, and its large or repeated inputs go up."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import accumulate, cycle
from typing import Any

import numpy as np

from rushlight.core.dtypes import Array
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.native.commands import Copy
from rushlight.runtime.owned import OwnedBuffers
from rushlight.runtime.uploads import LARGEST_QUEUED_WRITE, Uploader, batches


class Staging:
    """Each is made when first needed and then reused, so a warm program creates none."""

    def __init__(self, gpu: Gpu, owned: OwnedBuffers) -> None:
        self._gpu = gpu
        self._owned = owned
        self._idle: defaultdict[int, list[Any]] = defaultdict(list)
        self._uploader: Uploader | None = None
        self._held: Any = None
        """The buffer that `hold` fills."""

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

    def hold(self, rows: Mapping[Any, Array]) -> list[list[Copy]]:
        """Upload several rows of bytes for each buffer. Gives the copies that put each row in its place.

        They must be submitted before the next `hold`, which overwrites the rows.
        """
        data = np.concatenate(list(rows.values()), axis=1)
        if self._held is not None and self._held.size < data.nbytes:
            outgrown, self._held = self._held, None
            self._owned.destroy(outgrown)
        self._held = self._held or self._owned.create(data.nbytes, "COPY_SRC|COPY_DST")
        self._gpu.upload(self._held, data.ravel())
        sizes = {buffer: each.shape[1] for buffer, each in rows.items()}
        starts = accumulate(cycle(sizes.values()), initial=0)
        return [
            [Copy(self._held, buffer, size, 0, next(starts)) for buffer, size in sizes.items()]
            for _ in range(len(data))
        ]

    def write(self, buffer: Any, data: Array) -> None:
        if buffer.size > LARGEST_QUEUED_WRITE and self._uploader is None:
            self._uploader = Uploader(self._gpu, self._owned, 1)
        if self._uploader is None or data.nbytes <= LARGEST_QUEUED_WRITE:
            self._gpu.upload(buffer, data)
            return
        for batch in batches([(buffer, [data])]):
            self._uploader.send(batch)
