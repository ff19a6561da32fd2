"""Files where Windows differs: it keeps no `st_ctime`, and forbids replacing or removing an open file.

Elsewhere that refusal is imitated, so that the same tests run on every system.
"""

import os
import time
import weakref
from pathlib import Path

import numpy as np
import pytest

import rushlight
from rushlight.checkpoints import cache
from rushlight.core.disk import change_time_ns, replacing
from tests.support.cli import cli

pytestmark = pytest.mark.usefixtures("empty_cache")


def weights(model, version, made=None):
    def make():
        if made is not None:
            made.append(version)
        yield "codes", np.full(8, version, np.uint8)

    return cache.cached(model, "int4", str(version), make)


@pytest.fixture
def loaded(monkeypatch):
    """A list that holds a model's weights. Windows lets go of their file when it is emptied."""
    held = [weights("loaded", 1)]
    [entry], unlink, mapped = cache.entries(), Path.unlink, weakref.ref(held[0])

    def refuse(path, **options):
        if mapped() and path == entry.path:
            error = PermissionError(13, "The file is being used by another process")
            error.winerror = 32
            raise error
        unlink(path, **options)

    if os.name != "nt":
        monkeypatch.setattr(Path, "unlink", refuse)
    return held


def test_clearing_takes_what_it_can_and_says_what_is_in_use(loaded):
    weights("idle", 1)
    outcome = cli("cache", "clear")
    assert (outcome.code, "idle" in outcome.out, "loaded" in outcome.out) == (1, True, False)
    assert "a running program is using the weights of loaded; close it" in outcome.err
    assert [entry.model for entry in cache.entries()] == ["loaded"]
    loaded.clear()
    assert (cli("cache", "clear").code, cache.entries()) == (0, [])


def test_new_weights_load_beside_the_old_and_are_cached_once_those_are_closed(loaded, caplog):
    made = []
    assert (weights("loaded", 2, made).read("codes")[0], loaded[0].read("codes")[0], made) == (2, 1, [2])
    assert "an earlier version of loaded is still loaded; close the program" in caplog.text
    assert "RUSHLIGHT_CACHE" not in caplog.text
    loaded.clear()
    assert [weights("loaded", 2, made).read("codes")[0] for _ in range(2)] == made == [2, 2]


def test_weights_that_this_process_has_dropped_are_not_in_use(loaded):
    loaded[0].graph = [loaded[0]]  # A model's objects refer to each other.
    loaded.clear()
    assert (cli("cache", "clear").code, cache.entries()) == (0, [])


def test_the_change_time_moves_though_the_modification_time_is_put_back(tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(b"old")
    status, before = path.stat(), change_time_ns(path)
    time.sleep(0.05)  # A file system's clock is coarse.
    path.write_bytes(b"new")
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert before < change_time_ns(path) < time.time_ns() + 10**9


def test_an_output_that_is_open_is_replaced_or_the_reason_is_given(tmp_path):
    path = tmp_path / "y.npz"
    path.write_bytes(b"old")

    def write():
        with replacing(path) as stream:
            stream.write(b"new")

    with path.open("rb") as reader:
        if os.name == "nt":
            with pytest.raises(rushlight.Error, match="close any program that has it open"):
                write()
        else:
            write()
        assert reader.read() == b"old"
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (b"old" if os.name == "nt" else b"new", [path])
