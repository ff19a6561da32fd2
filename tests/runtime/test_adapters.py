"""Choosing an adapter and a library, and what is learned about it.

There is no GPU here, so SwiftShader poses as one: copies of it are identical cards, which both libraries see.
"""

import json
import math
import shutil
import tomllib
from types import SimpleNamespace

import numpy as np
import pytest
from packaging.requirements import Requirement

import rushlight
from rushlight.plan.profile import Profile
from rushlight.runtime import adapters
from rushlight.runtime.adapters import Adapter
from rushlight.runtime.native.libraries import MATRIX_FEATURE, WIDTH_FEATURE, Heap, Library, MatrixShape
from rushlight.runtime.timing import time_call
from tests.support import programs
from tests.support.adapters import SWIFTSHADER, on_swiftshader
from tests.support.processes import ROOT, python

GIB = 1 << 30
PRELUDE = """
import sys, numpy, rushlight, rushlight.api.device
from rushlight.cli import main
from rushlight.runtime.adapters import Adapter, all_adapters
from tests.support import programs

Adapter.kind = "DiscreteGPU"
rushlight.api.device.tuned_profile = lambda gpu, profile: profile  # Its checks take SwiftShader ten seconds.

def refuse(*_, **__):
    raise RuntimeError("not today")

def run(*arguments, **options):
    device = rushlight.Device(*arguments, **options)
    x = programs.rows()
    y = rushlight.load(programs.layer(), device=device)(x)
    assert numpy.allclose(y, programs.layer_result(x), atol=1e-5)
    return device._gpu

def attempt(*arguments, **options):
    try:
        print(run(*arguments, **options).adapter.library.name)
    except rushlight.Error as error:
        print(error)
"""


def with_a_gpu(script, **environment):
    """The lines of the script's output, and of its warnings."""
    finished = python("-c", PRELUDE + script, **(on_swiftshader() | environment))
    assert finished.returncode == 0, finished.stderr
    return finished.stdout.splitlines(), [x for x in finished.stderr.splitlines() if "rushlight" in x]


def test_dawn_is_used_alone_where_it_finds_a_gpu_and_tells_its_memory():
    script = """
gpu = run()
print(gpu.adapter.library.name, rushlight.Device(0)._gpu.adapter.library.name, "wgpu" in sys.modules)
try:
    gpu.reserve(3 << 30)
except rushlight.Error as error:
    print(error)
"""
    (libraries, refusal), warnings = with_a_gpu(script)
    assert (libraries, warnings) == ("dawn dawn False", [])
    assert "needs 3,072.0 MiB, and there is room for 2,048.0 MiB of the 2,048.0 MiB that Swift" in refusal


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("sys.modules['wgpudawn'] = None", "not installed"),
        ("sys.modules['wgpudawn._lib'] = None", "failed to start"),
        ("import wgpudawn.backends.dawn as d; d.GPU._enumerate_all_adapters = refuse", "not today"),
        ("import wgpudawn.backends.dawn as d; d.GPU._enumerate_all_adapters = lambda _: []", "no WebGPU"),
        ("import wgpudawn.backends.dawn.extras as extras; extras.request_device_sync = refuse", "not today"),
    ],
    ids=["absent", "import", "start", "no GPU", "open"],
)
def test_wgpu_takes_over_unless_dawn_was_asked_for(fault, reason):
    script = f"""{fault}
from rushlight.runtime.native.libraries import Library, MatrixShape
Library.matrix_shape = lambda self, _: MatrixShape(16, 16, 16, 32) if self.name == "dawn" else MatrixShape()
print(rushlight.Device()._gpu.profile.matrix_size)
attempt()
attempt("swiftshader")
attempt(library="dawn")
"""
    (matrix_size, *libraries, refusal), warnings = with_a_gpu(script)
    assert (matrix_size, libraries) == ("0", ["wgpu", "wgpu"])
    assert reason in refusal
    is_a_fault = reason not in ("not installed", "no WebGPU")
    assert ["in place of Dawn" in line and reason in line for line in warnings] == [True] * is_a_fault


@pytest.mark.parametrize(
    ("listed", "widths", "expected"),
    [
        (["f16 f32 16 16 16", "f16 f32 16 16 8", "f16 f16 16 16 16"], (32, 32), MatrixShape(16, 16, 16, 32)),
        (["f16 f32 16 8 8"], (8, 32), MatrixShape(16, 8, 8, 32, must_ask_for_lanes=True)),
        (["f32 f32 8 8 8", "f16 f16 8 8 8"], (32, 32), MatrixShape(8, 8, 8, 32, takes_floats=True)),
        (["f32 f32 8 8 8", "f16 f32 8 8 8"], (32, 32), MatrixShape(8, 8, 8, 32)),
        (["f16 f16 16 16 16", "i8 i32 32 16 16"], (32, 32), MatrixShape()),
    ],
    ids=["NVIDIA", "Intel", "Apple", "both types", "no f32 sums"],
)
def test_the_matrices_that_are_chosen_sum_in_f32(monkeypatch, listed, widths, expected):
    names = "component_type", "result_component_type", "k", "m", "n", "min_subgroup_size", "max_subgroup_size"
    configs = [dict(zip(names, [*line.split(), *widths], strict=True)) for line in listed]
    monkeypatch.setattr(Library, "_properties", lambda *_: {"subgroup_matrix_configs": configs})
    adapter = SimpleNamespace(features={MATRIX_FEATURE, WIDTH_FEATURE, "shader-f16"})
    assert Library("dawn", None, "", "").matrix_shape(adapter) == expected


def test_a_library_that_cannot_be_imported_is_named():
    [refusal], _ = with_a_gpu("sys.modules['wgpudawn'] = sys.modules['wgpu'] = None; attempt()")
    assert refusal.startswith('the WebGPU library "wgpu" failed to start')


def test_identical_cards_are_chosen_by_number(tmp_path):
    manifest = json.loads(SWIFTSHADER.read_text())
    for card in "ab":
        copy = shutil.copy(SWIFTSHADER.parent / manifest["ICD"]["library_path"], tmp_path / f"{card}.so")
        icd = {**manifest, "ICD": {**manifest["ICD"], "library_path": str(copy)}}
        (tmp_path / f"{card}.json").write_text(json.dumps(icd))
    script = """
from rushlight.runtime.native.libraries import Library

def numbered(library, listed=Library.adapters):
    handles = listed(library)
    for card, handle in enumerate(handles):
        handle.card = f"{library.name}-{card}"
    return handles

Library.adapters = numbered
print(*(adapter.handle.card for adapter in all_adapters()))
print(*(run(number).adapter.handle.card for number in (0, 1, "1", 3)))
for wrong in (4, -1, "4", "40"):
    attempt(wrong)
attempt(1, library="wgpu")
Adapter.name = "GeForce RTX 4090"
attempt("4090")
attempt("40")
main(["devices"])
"""
    lines, _ = with_a_gpu(script, VK_ICD_FILENAMES=f"{tmp_path / 'a.json'}:{tmp_path / 'b.json'}")
    assert lines[:2] == ["dawn-0 dawn-1 wgpu-0 wgpu-1", "dawn-0 dawn-1 dawn-1 wgpu-1"]
    expected = [
        "no adapter 4",
        "no adapter -1",
        "no adapter 4",
        "named '40'",
        'through "dawn"',
        "dawn",
        "dawn",
    ]
    assert [part in line for part, line in zip(expected, lines[2:], strict=False)] == [True] * 7, lines
    assert "    adapter 2: DiscreteGPU on Vulkan, through wgpu" in lines


def pretended(kind, backend="Vulkan", heaps=()):
    library = SimpleNamespace(heaps=lambda _: [Heap(int(size * GIB), own) for size, own in heaps])
    return Adapter(library, SimpleNamespace(info={"adapter_type": kind, "backend_type": backend}))


def test_discrete_cards_come_first_and_vulkan_before_direct3d(monkeypatch):
    best = [(kind, api) for kind in ("DiscreteGPU", "IntegratedGPU", "CPU") for api in ("Vulkan", "D3D12")]
    offered = [*reversed(best), ("DiscreteGPU", "D3D11"), ("DiscreteGPU", "OpenGL"), ("Unknown", "Null")]
    library = SimpleNamespace(adapters=lambda: [pretended(*each).handle for each in offered])
    monkeypatch.setattr(adapters, "library", lambda _: library)
    assert [(adapter.kind, adapter.backend) for adapter in adapters._adapters_of("dawn")] == best


@pytest.mark.parametrize(
    ("kind", "heaps", "expected"),
    [
        ("DiscreteGPU", [(7.75, True), (16, False), (0.25, True)], 8),
        ("IntegratedGPU", [(0.5, True)], 32),
        ("IntegratedGPU", [(96, True), (16, False)], 112),
        ("CPU", [(2, True)], 32),
        ("DiscreteGPU", [], math.inf),
        ("IntegratedGPU", [], math.inf),
        ("Unknown", [(1, True)], math.inf),
    ],
)
def test_memory_with_32_gib_on_the_host(monkeypatch, kind, heaps, expected):
    monkeypatch.setattr(adapters, "_host_memory", lambda: 32 * GIB)
    assert pretended(kind, heaps=heaps).memory == expected * GIB


def test_a_model_that_the_adapter_cannot_hold_is_refused_before_upload(monkeypatch):
    monkeypatch.setattr(Adapter, "memory", 1 << 20)
    with rushlight.Device() as small, pytest.raises(rushlight.Error) as refusal:
        programs.from_ir(lambda x: x + 1, small, (1 << 18,))
    assert f"needs 2.0 MiB, and there is room for 1.0 MiB of the 1.0 MiB that {small.name}" in str(
        refusal.value
    )
    assert small.stats.buffers_created == 0
    with rushlight.Device(memory_limit=4 << 20) as allowed:
        assert programs.from_ir(lambda x: x + 1, allowed, (1 << 18,))(np.ones(1 << 18, "f"))[-1] == 2


def test_the_fast_profile_needs_subgroups_but_no_f16(device, monkeypatch):
    def fast(**features):
        monkeypatch.setattr(Adapter, "_native_profile", lambda _: Profile("native", **features))
        return device._gpu.adapter.profile("fast", {})

    assert (fast(subgroups=True).subgroups, fast(subgroups=True).f16) == (True, False)
    with pytest.raises(rushlight.Error, match="lacks subgroups"):
        fast(f16=True)


def test_timestamps_are_scaled_by_the_queues_period(monkeypatch):
    with rushlight.Device(library="wgpu") as device, monkeypatch.context() as patch:
        gpu = device._gpu
        call = rushlight.load(programs.layer(), device=device)._executable.submit(
            "forward", [programs.rows()]
        )
        call.result()
        assert gpu.adapter.library.timestamp_period(gpu.handle) > 0
        intel = SimpleNamespace(wgpuQueueGetTimestampPeriod=lambda _: 80.0)
        patch.setattr(gpu.adapter.library.part("_ffi"), "lib", intel)
        patch.setattr(gpu.handle.queue, "read_buffer", lambda stamps: np.arange(stamps.size // 8) * 1000)
        assert time_call(call)[0].seconds == pytest.approx(80e-6)


@pytest.mark.parametrize(
    ("system", "machine", "version", "has_wheel"),
    [
        ("linux", "x86_64", "#1 SMP Debian 6.1.0", True),
        ("linux", "aarch64", "#1 SMP", True),
        ("linux", "riscv64", "#1 SMP", False),
        ("darwin", "arm64", "Darwin Kernel Version 24.1.0: Thu Oct 10", True),
        ("darwin", "x86_64", "Darwin Kernel Version 20.6.0: Thu Jul 6", True),
        ("darwin", "x86_64", "Darwin Kernel Version 19.6.0: Tue Jun 21", False),
        ("win32", "AMD64", "10.0.22631", True),
        ("win32", "ARM64", "10.0.26100", True),
        ("win32", "x86", "10.0.19045", False),
        ("freebsd14", "amd64", "FreeBSD 14.1", False),
    ],
)
def test_dawn_is_installed_wherever_it_has_a_wheel(system, machine, version, has_wheel):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    dawns = [Requirement(line) for line in project["dependencies"] if line.startswith("wgpudawn")]
    [extra] = map(Requirement, project["optional-dependencies"]["dawn"])
    assert {dawn.specifier for dawn in dawns} == {extra.specifier}
    there = {"sys_platform": system, "platform_machine": machine, "platform_version": version}
    assert any(dawn.marker.evaluate(there) for dawn in dawns) == has_wheel
    pypy = there | {"platform_python_implementation": "PyPy"}
    assert not any(dawn.marker.evaluate(pypy) for dawn in dawns)
