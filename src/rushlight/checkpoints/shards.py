"""A checkpoint's safetensors files, read a block of rows at a time."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open

from rushlight.checkpoints.repository import Repository
from rushlight.core.dtypes import Array
from rushlight.core.errors import FormatError, UnsupportedError

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32", "F64")
# Small enough to stay in cache, and large enough that threads seldom queue for the interpreter.
_BLOCK_ELEMENTS = 1 << 18


class Shards:
    def __init__(self, repository: Repository) -> None:
        paths = _find_shards(repository)
        self.stamps = [_stamp(path.resolve()) for path in paths]
        """Taken before the files are opened, so that a change while they are read is seen the next time."""
        self._tensors: dict[str, Any] = {}
        for path in paths:
            try:
                file = safe_open(path, "numpy")
            except (SafetensorError, OSError) as error:
                raise FormatError(
                    f"{path.name} is damaged, incomplete or a Git LFS pointer ({error}); download it again"
                ) from error
            names = file.keys()
            if repeated := self._tensors.keys() & names:
                raise FormatError(f"the tensor {min(repeated)} is in more than one shard")
            self._tensors |= {name: file.get_slice(name) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def tie(self) -> None:
        """Tools that drop a shared tensor's second name may have kept either."""
        if EMBEDDING not in self and HEAD in self:
            self._tensors[EMBEDDING] = self._tensors.pop(HEAD)

    def check(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        """A tensor that nothing would read is refused too: the model would run, and be wrong."""
        if missing := [name for name in shapes if name not in self]:
            raise FormatError(f"the checkpoint lacks {_some(missing)}, which config.json calls for")
        spare = [name for name in self._tensors if name not in shapes and name != HEAD]
        if spare := [name for name in spare if not name.endswith("rotary_emb.inv_freq")]:
            raise UnsupportedError(f"the checkpoint holds {_some(spare)}, for which config.json has no use")
        for name, shape in shapes.items():
            tensor = self._tensors[name]
            if tensor.get_dtype() not in _FLOATS:
                raise UnsupportedError(f"{name} is {tensor.get_dtype()}; use a bf16, f16 or f32 checkpoint")
            if tuple(tensor.get_shape()) != shape:
                raise FormatError(
                    f"{name} has shape {tensor.get_shape()}, but config.json implies {list(shape)}"
                )

    def blocks(self, name: str) -> list[slice]:
        rows, *columns = self._tensors[name].get_shape()
        step = max(1, _BLOCK_ELEMENTS // max(columns, default=1))
        return [slice(start, min(start + step, rows)) for start in range(0, rows, step)]

    def read(self, name: str, rows: slice) -> Array:
        tensor = self._tensors[name]
        if tensor.get_dtype() == "BF16":
            import ml_dtypes  # noqa: F401 (It teaches NumPy the type, and takes half a second.)
        return np.asarray(tensor[rows], np.float32)

    def equal(self, a: str, b: str) -> bool:
        return all(np.array_equal(self.read(a, rows), self.read(b, rows)) for rows in self.blocks(a))


def _find_shards(repository: Repository) -> list[Path]:
    if single := repository.find(_SINGLE):
        return [single]
    files = repository.settings(_INDEX).section("weight_map").values()
    if not files:
        raise repository.lacks(
            f"it has neither {_SINGLE} nor {_INDEX}",
            "save it as safetensors, since pytorch_model.bin and GGUF files are not read",
        )
    for file in files:
        if not isinstance(file, str) or PurePosixPath(file).name != file or "\\" in file or ":" in file:
            raise FormatError(f"{_INDEX} names the shard {file!r}, which is not a file beside it")
    found = {file: repository.find(file) for file in sorted(set(files))}
    if missing := [file for file, path in found.items() if path is None]:
        raise repository.lacks(f"the shard {_some(missing)} is missing", "download it again")
    return [path for path in found.values() if path]


def _stamp(path: Path) -> tuple[str, int, int, int]:
    """A copy can keep a file's modification time, but not its change time."""
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
