"""A run of training in one safetensors file, whose metadata has a version, the progress and a checksum."""

from __future__ import annotations

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.numpy

from rushlight.core.disk import replacing
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import FormatError, UnsupportedError
from rushlight.formats.files import blaming

VERSION = "1"
_VERSION_KEY = "rushlight_training"


class Progress(NamedTuple):
    steps: int = 0
    """The optimiser's."""
    batches: int = 0
    """Those whose gradients wait for the next step."""
    norm: float = 0.0
    """Of the sum of those gradients."""


def write_checkpoint(
    path: Path, progress: Progress, tensors: Mapping[str, Array], notes: Mapping[str, Any]
) -> None:
    """`notes` are whatever else the caller needs in order to resume, in JSON's types."""
    stored = {name: x.astype(np.float32) if x.dtype == DType.BF16.numpy else x for name, x in tensors.items()}
    run = json.dumps({"progress": progress._asdict(), "notes": notes})
    metadata = {_VERSION_KEY: VERSION, "run": run, "crc32": _checksum(run, stored)}
    with replacing(path) as stream:
        stream.write(safetensors.numpy.save(stored, metadata))


def read_checkpoint(path: Path) -> tuple[Progress, dict[str, Array], dict[str, Any]]:
    """The progress, the tensors and the notes."""
    with blaming(path):
        if not path.is_file():
            raise FormatError("there is no such file; check the path")
        try:
            with safetensors.safe_open(path, "numpy") as file:
                metadata = file.metadata() or {}
                _check_version(metadata.get(_VERSION_KEY))
                tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        except (safetensors.SafetensorError, OSError, TypeError) as error:
            raise FormatError(f"it is damaged, or is not a training checkpoint: {error}") from error
        if metadata.get("crc32") != _checksum(metadata.get("run", ""), tensors):
            raise FormatError("it is damaged: its checksum is wrong")
    run = json.loads(metadata["run"])
    return Progress(**run["progress"]), tensors, run["notes"]


def _check_version(version: str | None) -> None:
    if version is None:
        raise FormatError("it holds tensors, but is not a checkpoint that a Rushlight trainer saved")
    if version != VERSION:
        raise UnsupportedError(
            f"it has version {version[:20]}, and this Rushlight reads {VERSION}; upgrade it"
        )


def _checksum(run: str, tensors: Mapping[str, Array]) -> str:
    checksum = zlib.crc32(run.encode())
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].tobytes(), checksum)
    return str(checksum)
