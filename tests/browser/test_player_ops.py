"""The op-test manifest, through the player."""

from dataclasses import replace

import numpy as np
import pytest

import rushlight
from rushlight.api.bundle import PROFILES
from rushlight.api.load import read_model
from rushlight.plan.bundle import write_bundle
from rushlight.runtime.calls import check_inputs, choose_dispatches
from rushlight.testing.compare import mismatch
from rushlight.testing.inputs import array_of
from rushlight.testing.manifest import read_manifest
from tests.support.browser import Played, PlayerError, as_played, assert_tint_compiles


def native_dispatches(plan, inputs):
    """The kernel, route and grid of what the native executor would record."""
    method = plan.methods["forward"]
    registers = check_inputs(method, inputs)
    for position, route in choose_dispatches(method, registers, frozenset(range(len(method.outputs)))):
        dispatch = method.dispatches[position]
        yield plan.shaders[dispatch.shader].kernel, route, *(registers[r] for r in dispatch.grid)


def check_call(played, plan, call, script):
    inputs = [array_of(given) for given in call.inputs]
    if call.error is not None:
        with pytest.raises(PlayerError, match=call.error):
            played.execute(inputs)
        return
    for result, (label, expected) in zip(played.execute(inputs), call.outputs.items(), strict=True):
        if hasattr(result, "dtype"):
            assert result.dtype == as_played(expected).dtype
        expected = as_played(expected) if np.iscomplexobj(expected) else expected
        problem = mismatch(np.asarray(result).astype(expected.dtype), expected, script.atol, script.rtol)
        assert problem is None, f"{label} {problem}"
    if plan.methods["forward"].flow:  # Only running it tells its dispatches.
        return
    pairs = zip(played.last_run, played.recorded(), strict=True)
    assert [(label, route, x, y) for (_, route), (label, x, y) in pairs] == list(
        native_dispatches(plan, inputs)
    )


def check_model(page, folder, model, script, profile):
    subgroups = page.evaluate("async () => (await navigator.gpu.requestAdapter()).features.has('subgroups')")
    plans = {
        each.name: model.compile(replace(each, subgroups=each.subgroups and subgroups)) for each in PROFILES
    }
    write_bundle(folder, plans.values(), {})
    assert_tint_compiles(page, folder)
    played = Played(page, folder.name, profile=profile, cache=False)
    for call in script.calls:
        check_call(played, plans[profile][0], call, script)


def manifest_cases(device):
    from tests.support.op_cases import manifest_folder

    for entry in read_manifest(manifest_folder()):
        assert not (entry.required and entry.failure), f"{entry.name}: {entry.failure}"
        if not entry.failure:
            script = entry.script()
            options = {"kv_cache": "f16", "precision": "f32", **script.load_options}
            yield entry.name, read_model(entry.pte, None, **options), script


def exported_cases(device):
    from tests.support.op_cases import ALSO_EXPORTED, through_export_pte

    for name in ALSO_EXPORTED:
        pte, script = through_export_pte(name)
        yield name, read_model(pte, None, "f16", "f32"), script


def compiled_cases(device):
    """Those that have no `.pte`, and so no place in the manifest."""
    from rushlight.testing.golden import trace_case
    from tests.support.op_cases import op_cases

    for case in op_cases().values():
        if case.via == "compile" and not case.heavy:
            traced = trace_case(case)
            with rushlight.compile(traced.program, device=device, **traced.script.load_options) as program:
                yield case.name, program._to_bundle(), traced.script


# The browser's software adapter takes far longer to compile and run a GPU's kernels.
@pytest.mark.parametrize(
    ("cases", "profile"),
    [
        pytest.param(manifest_cases, "software", marks=pytest.mark.slow),
        pytest.param(exported_cases, "software", marks=pytest.mark.slow),
        pytest.param(manifest_cases, "baseline", marks=pytest.mark.heavy),
        pytest.param(manifest_cases, "fast", marks=pytest.mark.heavy),
        pytest.param(compiled_cases, "software", marks=pytest.mark.heavy),
        pytest.param(compiled_cases, "baseline", marks=pytest.mark.heavy),
    ],
)
def test_every_case_passes(page, site, device, cases, profile):
    problems = {}
    for name, model, script in cases(device):
        try:
            check_model(page, site.root / "case", model, script, profile)
            problems[name] = None
        except (AssertionError, PlayerError, rushlight.Error, pytest.fail.Exception) as failure:
            problems[name] = f"{name}: {failure}"
        print(problems[name] or name)
    assert problems and not any(problems.values()), "\n".join(filter(None, problems.values()))
