"""Takes the fixed cost out of `run_decompositions`, which is most of the time to export a small model."""

from __future__ import annotations

import functools
import threading
import typing
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch
from torch._export import utils
from torch.export import decomp_utils, exported_program

_COLLECT = "_collect_all_valid_cia_ops"
_patching = threading.RLock()


@contextmanager
def quick_decompositions() -> Iterator[None]:
    """No result changes. Where a version of torch lacks one of these names, it is only slower."""
    replacements: list[tuple[Any, str, Any]] = [
        (exported_program, _COLLECT, _composite_ops),
        (decomp_utils, _COLLECT, _composite_ops),
        # It evaluates one annotation with this name ten thousand times a run, and only typing's is cached.
        (torch._ops, "Callable", typing.Callable),
    ]
    if not torch.accelerator.is_available():  # It would override each op for nine kinds of device.
        for name in ("_BACKEND_KEYS_TO_OVERRIDE", "_AUTOGRAD_ALIAS_BACKEND_KEYS_TO_OVERRIDE"):
            keys = [key for key in getattr(exported_program, name, ()) if key.name.endswith(("CPU", "Meta"))]
            replacements.append((exported_program, name, keys))
    with _patching, ExitStack() as patches:
        for module, name, replacement in replacements:
            if hasattr(module, name):
                patches.enter_context(mock.patch.object(module, name, replacement))
        yield


def _composite_ops() -> set[Any]:
    """Torch would walk every op of every namespace, in case one is new."""
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    return set(_collect(frozenset(registered)))


@functools.lru_cache(maxsize=1)
def _collect(registered: frozenset[str]) -> Any:
    return getattr(utils, _COLLECT)()
