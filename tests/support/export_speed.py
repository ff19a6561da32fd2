"""Takes the fixed cost out of exporting, which is nine tenths of the time for a small model.

It patches torch and executorch, so it is for tests alone. No result changes. As a pytest plugin, it serves
other suites too: `PYTEST_PLUGINS=tests.support.export_speed`.
"""

import functools
import sys
import typing

import pytest

_COLLECT = "_collect_all_valid_cia_ops"


@pytest.fixture(autouse=True)
def quick_exports():
    if "torch" in sys.modules:
        speed_up_exports()


@functools.cache
def speed_up_exports():
    import torch
    from torch.export import decomp_utils, exported_program

    for module in (exported_program, decomp_utils):
        setattr(module, _COLLECT, _composite_ops)
    # It evaluates one annotation with this name ten thousand times a run, and only typing's is cached.
    torch._ops.Callable = typing.Callable
    if not torch.accelerator.is_available():  # It would override each op for nine kinds of device.
        for name in ("_BACKEND_KEYS_TO_OVERRIDE", "_AUTOGRAD_ALIAS_BACKEND_KEYS_TO_OVERRIDE"):
            keys = [key for key in getattr(exported_program, name, ()) if key.name.endswith(("CPU", "Meta"))]
            setattr(exported_program, name, keys)


def _composite_ops():
    """Torch would walk every op of every namespace, in case one is new."""
    import torch

    # Every export gets here before it is partitioned, so that nothing here need import executorch.
    if registry := sys.modules.get("executorch.backends.vulkan.patterns.pattern_registry"):
        _remember_patterns(registry)
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    return set(_collect(frozenset(registered)))


@functools.lru_cache(maxsize=1)
def _collect(registered):
    from torch._export import utils

    return getattr(utils, _COLLECT)()


@functools.cache
def _remember_patterns(registry):
    """The Vulkan backend otherwise exports its RoPE patterns afresh each time that it looks for them."""
    for pattern in registry.fusable_patterns.values():
        if pattern.get_graphs_fn is not None:
            pattern.get_graphs_fn = functools.cache(pattern.get_graphs_fn)
