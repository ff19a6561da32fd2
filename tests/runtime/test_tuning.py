"""Checking an adapter's fast routes before their first use, and keeping what `rushlight tune` finds."""

from dataclasses import fields, replace
from functools import partial

import pytest

import rushlight
from rushlight.api import tuning
from rushlight.api.tuning import probes, search
from rushlight.kernels.builder import Kernel
from rushlight.kernels.tuning import Tuning
from tests.support.cli import cli
from tests.support.graphs import has_tensor_cores, open_device


@pytest.fixture
def gpu(empty_cache):
    return open_device("gpu")._gpu


def with_only(gpu, **features):
    return replace(gpu.profile, **{"subgroups": False, "integer_dots": False} | features)


def test_every_candidate_is_a_setting_and_each_default_a_candidate():
    defaults = {field.name: field.default for field in fields(Tuning)}
    assert all(defaults[name] in values for name, values in tuning.CANDIDATES.items())
    assert {name for workload in search.WORKLOADS for name in workload.settings} == set(tuning.CANDIDATES)


@pytest.mark.slow
def test_a_wrong_route_is_dropped_with_a_warning_and_stays_dropped(gpu, monkeypatch, caplog):
    launch = Kernel.launch

    def miscompiled(kernel, template, **options):
        made = launch(kernel, template, **options)
        return replace(
            made, shader=replace(made.shader, source=made.shader.source.replace("/ 127.0", "/ 100.0"))
        )

    monkeypatch.setattr(Kernel, "launch", miscompiled)
    profile = with_only(gpu, integer_dots=True)
    assert tuning.tuned_profile(gpu, profile).tuning == (("integer_products", 0),)
    assert "integer products are not used" in caplog.text

    submissions = gpu.stats.submissions
    assert tuning.tuned_profile(gpu, profile).tuning == (("integer_products", 0),)
    assert gpu.stats.submissions == submissions

    monkeypatch.setattr(Kernel, "launch", launch)
    monkeypatch.setattr(tuning, "code_digest", lambda: "a later release")
    assert tuning.tuned_profile(gpu, profile).tuning == ()


def test_a_device_asks_for_its_findings_once(monkeypatch):
    asked = []

    def tuned(_, profile):
        asked.append(profile)
        return replace(profile, tuning=(("gemv_loads", 2),))

    monkeypatch.setattr("rushlight.api.device.tuned_profile", tuned)
    with rushlight.Device() as device:
        assert device._gpu.profile.tuning == device._gpu.profile.tuning == (("gemv_loads", 2),)
    assert len(asked) == 1


def test_kept_settings_reach_the_native_profile_alone(gpu):
    tuning.keep(gpu.adapter, {"tensor_products": 0}, {"gemv_loads": 2, "tensor_products": 1})
    assert dict(tuning.tuned_profile(gpu, gpu.profile).tuning) == {"gemv_loads": 2, "tensor_products": 0}
    assert tuning.tuned_profile(gpu, replace(gpu.profile, name="baseline")).tuning == ()


@pytest.mark.parametrize("damage", [(b":2", b":0"), (b"gemv_loads", b"gone"), (b":1,", b":9,"), (b"}", b"")])
def test_findings_that_cannot_be_believed_are_made_again(gpu, damage):
    path = tuning.keep(gpu.adapter, {}, {"gemv_loads": 2})
    path.write_bytes(path.read_bytes().replace(*damage))
    assert tuning.tuned_profile(gpu, with_only(gpu)).tuning == ()
    assert b"gemv_loads" not in path.read_bytes()


@pytest.mark.slow
def test_the_search_times_only_settings_that_change_the_plan(gpu):
    """The layer is large enough to give a thread 8 blocks to load at once. One row never splits K."""
    workload = search.Workload("decode", partial(probes.mlp, 4096, 4096, [1]), ["gemv_loads", "split_groups"])
    trials = list(search.search(gpu, gpu.profile, [workload]))
    assert sorted((trial.setting, trial.value) for trial in trials) == [("gemv_loads", 2), ("gemv_loads", 8)]
    assert all(trial.speed > 0 for trial in trials)


@pytest.mark.slow
def test_the_command_reports_each_check(empty_cache):
    result = cli("tune", "--adapter", "llvmpipe")
    assert result.code == 0, result.err
    assert "plain products           right to" in result.out and "no settings to tune" in result.out


@pytest.mark.skipif(not has_tensor_cores(), reason="the adapter has no subgroup matrices")
def test_a_square_of_narrower_matrices_at_a_width_that_is_asked_for():
    """As on AMD's and Intel's GPUs. NVIDIA's have such matrices too."""
    gpu = open_device("tensor")._gpu
    configs = gpu.adapter.library._properties(gpu.adapter.handle)["subgroup_matrix_configs"]
    shapes = {
        (x["m"], x["n"])
        for x in configs
        if (x["result_component_type"], x["k"]) == ("f32", gpu.profile.matrix_size)
    }
    rows, columns = min(shapes)
    profile = replace(gpu.profile, matrix_rows=rows, matrix_columns=columns, pins_matrix_lanes=True)
    faults = {check.routes: check.fault for check in search.check_routes(gpu, profile)}
    assert faults["tensor-core products"] is faults["tensor-core attention"] is None
