"""Quantisation, and its cache on disk."""

import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from gguf import GGMLQuantizationType, quants

from rushlight.checkpoints import cache
from rushlight.checkpoints.cache_file import CacheFile
from rushlight.checkpoints.tensors import EMBEDDING
from rushlight.core.dtypes import DType, unpack_int4
from rushlight.quant import grouped
from tests.support.checkpoints import as_loaded, random_tensors, write_tensors
from tests.support.cli import cli

pytestmark = pytest.mark.usefixtures("empty_cache")


def embedding(model, weights="int8"):
    return as_loaded(model, weights)[EMBEDDING]


def round_trip(rows, dtype):
    codes, scales = grouped.quantize(rows, dtype)
    codes = unpack_int4(codes) if dtype is DType.I4 else codes
    return (codes.reshape(-1, 32) * scales.astype(np.float32)[:, None]).reshape(rows.shape)


def test_errors_are_below_q4_0s_and_within_half_a_step_of_int8():
    rows = np.random.default_rng(0).standard_t(6, (256, 256)).astype(np.float32) * 0.02
    theirs = quants.dequantize(quants.quantize(rows, GGMLQuantizationType.Q4_0), GGMLQuantizationType.Q4_0)
    assert np.linalg.norm(round_trip(rows, DType.I4) - rows) < np.linalg.norm(theirs - rows)
    steps = np.abs(rows).reshape(-1, 32).max(axis=1, keepdims=True) / 127
    assert np.all(np.abs(round_trip(rows, DType.I8) - rows).reshape(-1, 32) <= 0.51 * steps)


@pytest.mark.parametrize("dtype", [DType.I4, DType.I8])
@pytest.mark.parametrize("value", [0.0, 1e-37, 1e-4, -3.0, 30000.0])
def test_a_group_of_equal_weights_of_any_size(dtype, value):
    rows = np.full((1, 32), value, np.float32)
    np.testing.assert_allclose(round_trip(rows, dtype), rows, rtol=5e-3, atol=4e-6)


def test_a_second_load_does_not_quantise(model, monkeypatch):
    first = embedding(model)
    monkeypatch.delattr(grouped, "quantize")
    np.testing.assert_array_equal(embedding(model), first)


def test_new_weights_replace_the_entry_even_with_the_old_size_and_date(model):
    embedding(model)
    gc.collect()  # Windows holds the files of a model until it is collected.
    before, changed = (model / "model.safetensors").stat(), random_tensors(seed=1)
    write_tensors(model, changed)
    os.utime(model / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))
    np.testing.assert_allclose(embedding(model), changed[EMBEDDING], atol=0.01)
    assert len(cache.entries()) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:16],
        lambda data: data[: len(data) // 2],
        lambda data: data[:100] + bytes([data[100] ^ 1]) + data[101:],
        lambda data: data[:8] + b"\xff" + data[9:],
    ],
    ids=["empty", "header only", "cut", "one bit", "another version"],
)
def test_a_damaged_entry_is_made_again(model, damage):
    expected = embedding(model)
    [entry] = cache.entries()
    whole = entry.path.read_bytes()
    gc.collect()
    entry.path.unlink()
    entry.path.write_bytes(damage(whole))
    assert len(cache.entries()) == 1
    np.testing.assert_array_equal(embedding(model), expected)
    assert entry.path.read_bytes() == whole


def test_an_interrupted_write_leaves_no_entry():
    def interrupted():
        yield "first", np.zeros(8, np.uint8)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.cached("model", "int4", "", interrupted)
    assert cache.entries() == []


RACER = """
import sys
import numpy as np
from rushlight.checkpoints.cache import cached

def make():
    print("making", flush=True)
    sys.stdin.readline()
    yield "codes", np.arange(5, dtype=np.uint8)

print("starting", flush=True)
print(cached("model", "int4", "", make).read("codes").tolist())
"""


def test_of_two_processes_one_writes_and_both_read():
    def start():
        return subprocess.Popen(
            [sys.executable, "-c", RACER], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    with start() as first:
        assert [first.stdout.readline() for _ in range(2)] == ["starting\n", "making\n"]
        with start() as second:
            assert second.stdout.readline() == "starting\n"
            assert [cache.remove(entry) for entry in cache.entries()] == [False]
            assert [racer.communicate(timeout=60)[0] for racer in (first, second)] == [
                "[0, 1, 2, 3, 4]\n"
            ] * 2


def test_a_cache_that_cannot_be_written_only_warns(model, empty_cache, caplog):
    empty_cache.write_text("a file, where a folder should be")
    np.testing.assert_allclose(embedding(model), random_tensors()[EMBEDDING], atol=0.01)
    assert "RUSHLIGHT_CACHE" in caplog.text


def test_the_command_lists_and_clears_only_its_own_files(model, empty_cache):
    embedding(model, "int4")
    cache.cached("someone/else", "int8", "", list)
    (empty_cache / "notes.txt").write_text("mine")
    listed = cli("cache").out
    assert f"int4  {model.resolve()}" in listed
    assert "int8  someone/else" in listed
    assert cli("cache", "clear", "nobody").code == 1
    cli("cache", "clear", model)
    assert [entry.model for entry in cache.entries()] == ["someone/else"]
    cli("cache", "clear")
    assert (cache.entries(), (empty_cache / "notes.txt").exists()) == ([], True)


def test_a_stored_file_of_version_1_still_reads():
    """The sample is never made again. A new version adds a sample of its own."""
    with (Path(__file__).parent / "data" / "version-1.rushlight-weights").open("rb") as file:
        stored = CacheFile(file)
    assert stored.is_intact()
    assert stored.about == {"model": "sample", "weights": "int4", "fingerprint": "0"}
    assert unpack_int4(stored.read("w.codes")).tolist() == list(range(-8, 8)) * 2
    assert stored.read("w.scales").view(np.float16).tolist() == [0.25]
