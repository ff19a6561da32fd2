"""The op-test framework must fail when it should. Only the driver's own tests need a device."""

import json
import math
import re
import subprocess
import sys
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from rushlight import Device, Error, compile
from rushlight.core.dtypes import DType
from rushlight.testing import Call, Case, Dim, integers, randn, suite, values
from rushlight.testing.__main__ import main
from rushlight.testing.compare import mismatch
from rushlight.testing.driver import play, replay
from rushlight.testing.generator import generate
from rushlight.testing.golden import trace_case
from rushlight.testing.inputs import array_of
from rushlight.testing.manifest import Entry, Expectation, Script, read_manifest, save_entry, write_manifest


def settled(case):
    return suite()(lambda: [case]).cases()[0]


@pytest.mark.parametrize(
    ("actual", "expected", "complaint"),
    [
        (values([1000.5, 0.0005]), values([1000.0, 0.0]), None),
        (values([1.01]), values([1.0]), "1 of 1"),
        (values([math.nan, math.inf]), values([math.nan, math.inf]), None),
        (values([math.nan]), values([1.0]), "nan"),
        (values([1.0]), values([math.nan]), "nan"),
        (values([3e38]), values([math.inf]), "inf"),
        (values([-math.inf]), values([math.inf]), "inf"),
        (values([100001]), values([100000]), "100001"),
        (values(True), values(False), "True"),
        (values([1.0]), values([[1.0]]), "shape"),
        (values([1], "int32"), values([1]), "dtype"),
        (values([1.0078], "bfloat16"), values([1.0], "bfloat16"), None),
        (values([1.05], "bfloat16"), values([1.0], "bfloat16"), "1 of 1"),
    ],
)
def test_comparison(actual, expected, complaint):
    found = mismatch(actual, expected, 1e-3, 1e-3)
    assert found is None if complaint is None else complaint in found


def test_a_script_survives_the_manifest_and_a_formula_takes_no_room(tmp_path):
    outputs = {
        "half": values([[1.5, -2]], "bfloat16"),
        "none": np.zeros((0, 3), np.int8),
        "one": values(True),
    }
    call = Expectation([randn(1000, 1000), values(3)], outputs, ["gemv"], [], 2, None)
    write_manifest(tmp_path, [save_entry(tmp_path, "a/b", b"pte", Script([call], 0.1, 0.2))])
    [entry] = read_manifest(tmp_path)
    [restored] = entry.script().calls
    assert entry.pte.read_bytes() == b"pte"
    assert entry.npz.stat().st_size < 2000
    assert (restored.inputs[0], restored.routes, restored.dispatches) == (call.inputs[0], ["gemv"], 2)
    assert [mismatch(restored.outputs[label], outputs[label], 0, 0) for label in outputs] == [None] * 3
    assert restored.outputs["half"].dtype == DType.BF16.numpy


def test_formulas_never_change():
    assert array_of(integers(4, high=100)).tolist() == [44, 47, 64, 67]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        (None, "cannot read"),
        ("{", "cannot read"),
        (json.dumps({"version": 1, "cases": []}), "no cases"),
        (json.dumps({"version": 2}), "version 2"),
    ],
)
def test_a_bad_manifest_is_refused(text, complaint, tmp_path):
    if text:
        (tmp_path / "manifest.json").write_text(text)
    with pytest.raises(Error, match=complaint):
        read_manifest(tmp_path)


def test_only_a_case_that_is_not_required_may_be_absent(tmp_path):
    assert "missing" in replay(Entry(tmp_path, "gone"), None).problems[0]
    assert "not exported" in replay(Entry(tmp_path, "gone", failure="why"), None).problems[0]
    assert replay(Entry(tmp_path, "gone", required=False), None) is None


def test_a_golden_must_agree_with_eager():
    case = settled(Case("cancels", lambda x: (x + 1e8) - 1e8, [values([1.0])]))
    with pytest.raises(AssertionError, match="disagrees with float64"):
        trace_case(case)
    assert trace_case(replace(case, golden_dtype="float32")).script.calls[0].outputs["output"] == 0
    assert trace_case(replace(case, golden_fn=torch.neg)).script.calls[0].outputs["output"] == -1


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manifest")
    case = Case("double", lambda x: x * 2, [randn(Dim("n", max=6))], calls=[Call(n=2)], via="portable")
    generate([settled(case)], folder, folder / "cache")
    return folder


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"outputs": {"output": values([0.0, 0.0])}}, "wrong in 2 of 2"),
        ({"outputs": {}}, "1 outputs, not 0"),
        ({"routes": ["gemv"], "software_routes": ["gemv"]}, "gemv did not run"),
        ({"dispatches": 0}, "1 dispatches"),
        ({"error": "anything"}, "did not raise"),
        ({"inputs": [randn(7)]}, "it raised"),
        ({"inputs": [randn(7)], "error": "something else"}, "it raised"),
    ],
)
def test_the_driver_reports_each_broken_expectation(change, complaint, manifest, device, tmp_path):
    [entry] = read_manifest(manifest)
    script = entry.script()
    broken = replace(script, calls=[replace(script.calls[0], **change)])
    [problem] = replay(save_entry(tmp_path, "broken", entry.pte.read_bytes(), broken), device).problems
    assert complaint in problem


@pytest.mark.parametrize(
    ("profile", "missed"), [("native", ["f32_gemm_128x128", "f32_gemv"]), ("baseline", ["f32_gemv"])]
)
def test_only_a_browsers_profile_may_decline_a_named_route(profile, missed):
    calls = [Call(route=["f32_gemm_128x128", "f32_gemv"], m=20)]
    case = Case("narrow", torch.nn.Linear(8, 8), [randn(Dim("m", max=20), 8)], calls=calls)
    traced = trace_case(settled(case))
    with Device(profile=profile) as device:
        outcome = play(traced.script, partial(compile, traced.program), device, gpu_kernels=True)
    assert [re.search(r"route (\w+) did not run", problem)[1] for problem in outcome.problems] == missed


def test_a_replay_fails_when_nothing_runs_or_there_is_no_device(manifest):
    assert main(["replay", str(manifest), "-k", "no such case"]) == 1
    assert main(["replay", str(manifest), "--adapter", "no such adapter"]) == 1


def test_a_replay_needs_no_torch(manifest):
    code = (
        "import sys; from rushlight.testing.__main__ import main; sys.exit(main() or 'torch' in sys.modules)"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, "replay", manifest], capture_output=True, text=True, check=False
    )
    assert (done.returncode, "1 passed" in done.stdout) == (0, True)
