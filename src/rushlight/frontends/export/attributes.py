"""A module's Python attributes: seeing which a call changes, and putting them back."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

import torch

# Objects that hold state, such as a cache and its layers, are near. Further on lies the rest of the process.
_DEEPEST_OBJECT = 3


class Snapshot:
    """The contents of each dict, list and object that a module reaches. Tensors are not copied."""

    def __init__(self, module: torch.nn.Module) -> None:
        self._saved = [(path, holder, copy.copy(holder)) for path, holder in _holders(module)]

    def changed(self) -> list[str]:
        """The paths of what has been assigned or added to since, as `self.cache.length`."""
        paths = []
        for path, holder, old in self._saved:
            if isinstance(holder, dict):
                keys = [key for key in {**old, **holder} if not _is_same(old.get(key), holder.get(key))]
                paths += [f"{path}.{key}" for key in keys]
            elif _differs(holder, old):
                paths.append(path)
        return paths

    def restore(self, *, only_buffers: bool = False) -> None:
        for path, holder, old in self._saved:
            if _differs(holder, old) and (not only_buffers or path.endswith("._buffers")):
                holder.clear()
                (holder.update if isinstance(holder, dict) else holder.extend)(old)


@contextmanager
def watching(module: torch.nn.Module) -> Iterator[list[str]]:
    """Gives the paths that calls change. It takes hooks, since `torch.export` undoes most changes itself."""
    snapshots: list[Snapshot] = []
    paths: list[str] = []
    original = Snapshot(module)
    try:
        with (
            module.register_forward_pre_hook(lambda *_: snapshots.append(Snapshot(module)), prepend=True),
            module.register_forward_hook(lambda *_: paths.extend(snapshots.pop().changed())),
        ):
            yield paths
    finally:
        original.restore()


def _holders(module: torch.nn.Module) -> Iterator[tuple[str, Any]]:
    seen: set[int] = set()
    pending: deque[tuple[str, Any, int]] = deque([("self", module, 0)])
    while pending:
        path, item, depth = pending.popleft()
        if id(item) in seen or isinstance(item, torch.Tensor | ModuleType | type):
            continue
        seen.add(id(item))
        if isinstance(item, dict):
            yield path, item
            parent = path.removesuffix("._modules")
            pending += [(f"{parent}.{key}", x, depth) for key, x in item.items() if not _is_plain(x)]
        elif isinstance(item, list | deque | tuple):
            if not isinstance(item, tuple):
                yield path, item
            pending += [(f"{path}[{i}]", x, depth) for i, x in enumerate(item) if not _is_plain(x)]
        elif isinstance(item, torch.nn.Module):
            pending.append((path, vars(item), depth))
        elif depth < _DEEPEST_OBJECT and hasattr(item, "__dict__"):
            pending.append((path, vars(item), depth + 1))


def _is_plain(item: object) -> bool:
    return isinstance(item, int | float | str | None)


def _is_same(a: object, b: object) -> bool:
    return a is b or (_is_plain(a) and _is_plain(b) and a == b)


def _differs(holder: Any, old: Any) -> bool:
    if isinstance(holder, dict):
        return list(holder) != list(old) or not all(map(_is_same, holder.values(), old.values()))
    return len(holder) != len(old) or not all(map(_is_same, holder, old))
