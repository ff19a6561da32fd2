"""`rushlight batch --ray`. The heavy test needs the `[ray]` extra."""

import re
import subprocess
import sys
from types import SimpleNamespace

import pytest

from rushlight.core.errors import DeviceError
from rushlight.server.batch import cluster
from tests.support.batches import SMALL, chat_line, read_results, texts_of, write_lines
from tests.support.cli import cli
from tests.support.processes import PATIENCE, python
from tests.support.serving import eventually


def test_identical_cards_are_told_apart_by_number(monkeypatch):
    def adapter(library, kind, backend="Vulkan"):
        return SimpleNamespace(name="Card", library=SimpleNamespace(name=library), kind=kind, backend=backend)

    adapters = [
        *[adapter("dawn", "DiscreteGPU")] * 2,
        *[adapter("dawn", "DiscreteGPU", "D3D12")] * 2,
        adapter("dawn", "IntegratedGPU"),
        *[adapter("wgpu", "DiscreteGPU")] * 2,
        adapter("wgpu", "CPU"),
    ]
    monkeypatch.setattr(cluster, "all_adapters", lambda: adapters)
    monkeypatch.setattr(cluster, "choose_adapter", lambda _, library: adapters[5 if library else 0])
    assert [cluster.adapter_of_gpu(gpu, name) for name in (None, "wgpu") for gpu in "01"] == [0, 1, 5, 6]
    for gpu in ("2", "GPU-5f3c"):
        with pytest.raises(DeviceError, match=f"Ray gave it GPU {gpu}, but WebGPU finds 2"):
            cluster.adapter_of_gpu(gpu, None)


@pytest.fixture
def ray_address(tmp_path, monkeypatch):
    """A cluster on 127.0.0.1 that claims two GPUs, and talks to nothing else."""
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # On any system, it means loopback only.
    # Without this file in the home folder, Ray asks cloud metadata services where it is, statistics or not.
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("USERPROFILE", str(tmp_path))
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}", encoding="utf-8")
    import ray

    small = {"num_cpus": 2, "object_store_memory": 100 << 20, "include_dashboard": False}
    try:
        address = ray.init("local", num_gpus=2, **small).address_info["gcs_address"]
        assert address.startswith("127.0.0.1:")
        yield address
    finally:
        ray.shutdown()


@pytest.mark.heavy
def test_two_actors_give_a_plain_runs_results_though_one_is_killed(ray_address, served_folder, tmp_path):
    import psutil  # Ray brings it.

    def actors():
        return [x for x in psutil.Process().children(recursive=True) if x.name().startswith("ray::MapWork")]

    def written():
        return spread.read_bytes().count(b"\n") if spread.exists() else 0

    requests, plain, spread = (tmp_path / f"{name}.jsonl" for name in ("requests", "plain", "spread"))
    write_lines(requests, [b"{", *(chat_line(number, max_tokens=6) for number in range(96))])
    assert cli("batch", served_folder, requests, "-o", plain, *SMALL).code == 0
    options = [requests, "-o", spread, *SMALL, "--ray", ray_address]
    command = [
        sys.executable,
        "-m",
        "rushlight",
        "batch",
        *map(str, [served_folder, *options, "--adapter", 0]),
    ]

    with subprocess.Popen(command) as process:
        try:
            eventually(lambda: written() > 1 and len(actors()) == 2, PATIENCE)
            actors()[0].kill()
            assert written() < 97
            assert process.wait(PATIENCE) == 0
        finally:
            process.kill()
    assert texts_of(read_results(spread)) == texts_of(read_results(plain))
    assert {x["id"] for x in read_results(spread)} == {x["id"] for x in read_results(plain)}

    spread.unlink()
    failed = python(*command[1:4], "./absent", *options)
    assert (failed.returncode, "Traceback" in failed.stderr) == (1, False), failed.stderr
    # On a machine with one card, the second actor may be the first to fail.
    assert re.search(r"error: a Ray actor failed: (cannot load \./absent|Ray gave it GPU 1)", failed.stderr)
