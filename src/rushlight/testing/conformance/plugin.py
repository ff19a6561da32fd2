"""The pytest plugin that gives the suite our flow.

pytest -p rushlight.testing.conformance.plugin --pyargs executorch.backends.test.suite.operators
"""

from __future__ import annotations

import gc
import random
import unittest
import zlib
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest
import torch
from executorch.backends.test.suite import flow

from rushlight.testing.conformance.flow import FLOW
from rushlight.testing.conformance.recorder import Recorder
from rushlight.testing.manifest import Entry, read_manifest, write_manifest

flow.all_flows = lambda: {FLOW.name: FLOW}  # The suite has no hook for this.


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--record", type=Path, help="add the cases to this manifest instead of running them")
    parser.addoption("--delegate", default="vulkan", help="what the recorded cases are exported for")
    parser.addoption("--sample", type=int, help="take only this many cases, always the same")


def pytest_configure(config: pytest.Config) -> None:
    for marker in (f"flow_{FLOW.name}", f"backend_{FLOW.backend}", "timeout"):
        config.addinivalue_line("markers", f"{marker}: set by ExecuTorch's suite")


@pytest.hookimpl(wrapper=True)
def pytest_collection() -> Generator[None, object, object]:
    """The suite excuses every backend from NaNs, infinities and in-place ops. We want those cases."""
    skip = unittest.skip
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(unittest, "skip", lambda why: skip(why) if "times out" in why else lambda test: test)
        return (yield)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    if count := config.getoption("sample"):
        items[:] = random.Random(0).sample(sorted(items, key=_name), count)
    if folder := config.getoption("record"):
        done = {entry.name.rpartition(".")[0] for entry in _recorded(folder)}
        items[:] = [item for item in items if _name(item) not in done]
    gc.freeze()  # Otherwise the collector walks all of torch many times an export.


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item: Any) -> Generator[None, None, None]:
    torch.manual_seed(zlib.crc32(_name(item).encode()))
    if (folder := item.config.getoption("record")) is None:
        return (yield)
    is_model, delegate = item.path.parent.name == "models", item.config.getoption("delegate")
    recorder = item.funcargs["test_runner"] = Recorder(folder, _name(item), is_model, delegate)
    yield
    write_manifest(folder, [*_recorded(folder), *recorder.entries])
    return None


def _name(item: pytest.Item) -> str:
    name = f"{item.path.stem.removeprefix('test_')}.{item.name.removeprefix('test_')}"
    return name.replace(f"[{FLOW.name}]", "").replace(f"{FLOW.name}-", "")


def _recorded(folder: Path) -> list[Entry]:
    return read_manifest(folder) if (folder / "manifest.json").exists() else []
