"""Reading a bundle. Nothing in it is used before it has been checked."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from rushlight.core.dtypes import Array
from rushlight.core.errors import DeviceError, FormatError
from rushlight.plan.bundle.manifest import MANIFEST, Blob, StoredPlan, chunk_path, parse_manifest, plan_path
from rushlight.plan.profile import Profile
from rushlight.plan.records import from_json
from rushlight.plan.schema import Plan, Weights
from rushlight.plan.validate import validate

# Ten times a chunk, and far more than the plan of the largest LLM.
_LARGEST_FILE = 160 << 20
_REMEDY = "copy the folder again, or bundle the model again"


class Bundle:
    def __init__(self, folder: Path) -> None:
        self._folder = folder.absolute()
        self._checked: set[Blob] = set()
        if not (folder / MANIFEST).is_file():
            raise FormatError(
                f"{folder} is not a bundle: it has no {MANIFEST}; make one with `rushlight bundle`"
            )
        with self._reading(MANIFEST) as path:
            self.manifest = parse_manifest(_contents(path))

    def best_plan(self, device: Profile) -> tuple[Plan, Weights]:
        for stored in self.manifest.plans:
            if device.meets(stored.profile):
                return self.read_plan(stored)
        raise DeviceError(
            f"the device's limits are below those of every plan in {self._folder}; "
            "raise them, or load the model that the bundle was made from"
        )

    def read_plan(self, stored: StoredPlan) -> tuple[Plan, Weights]:
        """A valid plan. Its weights are read, and checked, only when they are called for."""
        with self._reading(plan_path(stored.file)) as path:
            plan = from_json(Plan, _checked_contents(path, stored.file))
            if plan.profile != stored.profile:
                raise FormatError("it is for another profile than the manifest says")
            validate(plan)
            sizes = {
                key: sum(piece.size for piece in pieces) for key, pieces in self.manifest.weights.items()
            }
            for buffer in plan.buffers:
                if buffer.key is not None and not 0 <= sizes.get(buffer.key, -1) <= buffer.size:
                    raise FormatError("a buffer's weights are absent, or larger than the buffer")
        return plan, {key: partial(self._weight, key, size) for key, size in sizes.items()}

    def _weight(self, key: str, size: int) -> list[Array]:
        data = np.empty(size, np.uint8)
        position = 0
        for piece in self.manifest.weights[key]:
            chunk = self.manifest.chunks[piece.chunk]
            with self._reading(chunk_path(chunk)) as path:
                if chunk not in self._checked:
                    _checked_contents(path, chunk)
                    self._checked.add(chunk)
                with path.open("rb") as stream:
                    stream.seek(piece.offset)
                    if stream.readinto(data[position : position + piece.size].data) != piece.size:
                        raise FormatError(f"it was cut short while in use; {_REMEDY}")
            position += piece.size
        return [data]

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        path = self._folder / name
        try:
            if not path.is_file():
                raise FormatError(f"it is missing; {_REMEDY}")
            yield path
        except OSError as error:
            raise FormatError(f"cannot read {path}: {error.strerror}") from error
        except FormatError as error:
            raise FormatError(f"cannot read {path}: {error}") from error


def _contents(path: Path) -> bytes:
    if path.stat().st_size > _LARGEST_FILE:
        raise FormatError(f"it is over the limit of {_LARGEST_FILE >> 20} MiB for a bundle's files")
    return path.read_bytes()


def _checked_contents(path: Path, blob: Blob) -> bytes:
    data = _contents(path)
    if Blob.of(data) != blob:
        raise FormatError(f"it is damaged; {_REMEDY}")
    return data
