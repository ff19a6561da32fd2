import signal
from dataclasses import replace

import pytest

import rushlight
from tests.support.export_speed import quick_exports  # noqa: F401


@pytest.fixture(scope="session")
def device():
    """The best adapter, with the kernels that suit it."""
    with rushlight.Device() as opened:
        yield opened


@pytest.fixture(scope="session")
def gpu_kernels():
    """The same adapter, running a GPU's kernels even if it is a software one."""
    with rushlight.Device() as opened:
        opened._gpu.profile = replace(opened._gpu.profile, software=False)
        yield opened


@pytest.fixture(scope="session", autouse=True)
def private_weight_cache(tmp_path_factory):
    """Keeps quantised test checkpoints out of the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RUSHLIGHT_CACHE", str(tmp_path_factory.mktemp("weight-cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    """A cache folder for this test alone. It does not exist yet."""
    monkeypatch.setenv("RUSHLIGHT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="session", autouse=True)
def ctrl_c_interrupts():
    """A shell starts background jobs with the signal ignored, and their children inherit that."""
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, inherited)
