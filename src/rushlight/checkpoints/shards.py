"""A checkpoint's safetensors files, read a few rows at a time."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from rushlight.checkpoints.repository import Repository, stamp
from rushlight.checkpoints.tensors import Shape, some
from rushlight.core.dtypes import Array
from rushlight.core.errors import FormatError, UnsupportedError
from rushlight.formats.files import contents
from rushlight.quant import WeightFormat

_SINGLE = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_FLOATS = ("BF16", "F16", "F32", "F64")


class Derived(NamedTuple):
    """A tensor that is made of others as it is read."""

    shape: Shape
    read: Callable[[slice], Array]
    """Some rows of it, as f32, or as the records of its format."""
    format: WeightFormat | None = None


class Shards:
    def __init__(self, paths: Sequence[Path]) -> None:
        self.stamps = [stamp(path) for path in paths]
        """Taken before the files are opened, so that a change while they are read is seen the next time."""
        self._tensors: dict[str, Any] = {}
        self._derived: dict[str, Derived] = {}
        self._hidden: set[str] = set()
        self._homes: dict[Any, tuple[Path, str]] = {}
        self._map = cache(_map)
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
            self._homes |= {self._tensors[name]: (path, name) for name in names}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors or name in self._derived

    @property
    def names(self) -> list[str]:
        return [name for name in (*self._tensors, *self._derived) if name not in self._hidden]

    def rename(self, old: str, new: str) -> None:
        self._tensors[new] = self._tensors.pop(old)

    def derive(self, name: str, tensor: Derived, sources: Sequence[str]) -> None:
        """List `tensor` in place of its sources."""
        self._derived[name] = tensor
        self.hide(*sources)

    def hide(self, *names: str) -> None:
        self._hidden.update(names)

    def substitute(self, name: str, tensor: Any) -> None:
        """`tensor` must be like what `stored` gives."""
        self._tensors[name] = tensor

    def mapped(self, name: str) -> Array:
        """A tensor's bytes, for a type that safetensors cannot give to NumPy."""
        path, key = self._homes[self._tensors[name]]
        header, data = self._map(path)
        return data[slice(*header[key]["data_offsets"])]

    def format(self, name: str) -> WeightFormat | None:
        """Set if the tensor is stored in a format that runs as it is."""
        return self._derived[name].format if name in self._derived else None

    def shape(self, name: str) -> Shape:
        return self._derived[name].shape if name in self._derived else tuple(self._tensors[name].get_shape())

    def stored(self, name: str) -> Any:
        """The tensor as safetensors gives it, to be read by slicing."""
        if self._tensors[name].get_dtype() == "BF16":
            import ml_dtypes  # noqa: F401 (It teaches NumPy the type, and takes half a second.)
        return self._tensors[name]

    def check(self, name: str, shape: Shape) -> None:
        if name not in self:
            raise FormatError(f"it lacks {name}, which its configuration calls for")
        if name not in self._derived and (dtype := self._tensors[name].get_dtype()) not in _FLOATS:
            raise UnsupportedError(f"{name} is {dtype}; use a bf16, f16 or f32 checkpoint")
        if self.shape(name) != shape:
            raise FormatError(
                f"{name} has shape {list(self.shape(name))}, but its configuration implies {list(shape)}"
            )

    def read(self, name: str, rows: slice | None = None) -> Array:
        """As f32: the whole tensor, or some rows of the matrix whose rows are its last axis."""
        if derived := self._derived.get(name):
            return derived.read(rows or slice(0, math.prod(derived.shape[:-1])))
        tensor, shape = self.stored(name), self.shape(name)
        if rows is None or len(shape) < 2:
            return np.asarray(tensor[...], np.float32)
        inner = math.prod(shape[1:-1])
        first, count = rows.start // inner, rows.stop - rows.start
        if len(shape) == 3 and (start := rows.start - first * inner) + count <= inner:
            return np.asarray(tensor[first : first + 1, start : start + count][0], np.float32)
        matrix = tensor[first : -(-rows.stop // inner)].reshape(-1, shape[-1])
        return np.asarray(matrix[rows.start - first * inner :][:count], np.float32)


def _map(path: Path) -> tuple[dict[str, Any], Array]:
    """The header and the data of a file that safetensors has checked."""
    data = np.frombuffer(contents(path), np.uint8)
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    return json.loads(data[8:start].tobytes()), data[start:]


def are_shards_local(repository: Repository) -> bool:
    """Whether a download of them has at least begun."""
    return repository.is_local(_SINGLE) or repository.is_local(_INDEX)


def find_shards(repository: Repository) -> list[Path]:
    if single := repository.find(_SINGLE):
        return [single]
    files = repository.settings(_INDEX).section("weight_map").values()
    if not files:
        raise repository.lacks(
            f"it has neither {_SINGLE} nor {_INDEX}",
            "save it as safetensors, since pytorch_model.bin is not read",
        )
    for file in files:
        if not isinstance(file, str) or PurePosixPath(file).name != file or "\\" in file or ":" in file:
            raise FormatError(f"{_INDEX} names the shard {file!r}, which is not a file beside it")
    found = {file: repository.find(file) for file in sorted(set(files))}
    if missing := [file for file, path in found.items() if path is None]:
        raise repository.lacks(f"the shard {some(missing)} is missing", "download it again")
    return [path for path in found.values() if path]
