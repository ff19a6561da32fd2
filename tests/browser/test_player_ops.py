"""The op-test manifest, through the player."""

import numpy as np
import pytest

from rushlight.api.bundle import PROFILES
from rushlight.api.load import read_model
from rushlight.plan.bundle import write_bundle
from rushlight.runtime.calls import check_inputs, choose_dispatches
from rushlight.testing.compare import mismatch
from rushlight.testing.inputs import array_of
from rushlight.testing.manifest import read_manifest
from tests.support.browser import Played, PlayerError, as_played, assert_tint_compiles
from tests.support.bundles import without_f16
from tests.support.op_cases import manifest_folder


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
        problem = mismatch(np.asarray(result).astype(expected.dtype), expected, script.atol, script.rtol)
        assert problem is None, f"{label} {problem}"
    pairs = zip(played.last_run, played.recorded(), strict=True)
    assert [(label, route, x, y) for (_, route), (label, x, y) in pairs] == list(
        native_dispatches(plan, inputs)
    )


def check_entry(page, folder, entry, profile):
    assert entry.failure is None
    script = entry.script()
    model = read_model(entry.pte, None, **{"kv_cache": "f16", "precision": "f32", **script.load_options})
    plans = {each.name: without_f16(*model.compile(each)) for each in PROFILES}
    write_bundle(folder, plans.values(), {})
    assert_tint_compiles(page, folder)
    played = Played(page, folder.name, profile=profile, cache=False)
    for call in script.calls:
        check_call(played, plans[profile][0], call, script)


# The browser's software adapter takes far longer to compile and run a GPU's kernels.
@pytest.mark.parametrize(
    "profile",
    [
        pytest.param("software", marks=pytest.mark.slow),
        pytest.param("baseline", marks=pytest.mark.heavy),
        pytest.param("fast", marks=pytest.mark.heavy),
    ],
)
def test_the_whole_manifest_passes(page, site, profile):
    entries = [entry for entry in read_manifest(manifest_folder()) if entry.required or not entry.failure]
    failures = {}
    for entry in entries:
        try:
            check_entry(page, site.root / "case", entry, profile)
        except (AssertionError, PlayerError, pytest.fail.Exception) as failure:
            failures[entry.name] = str(failure)
    assert entries and not failures, "\n".join(f"{name}: {reason}" for name, reason in failures.items())
