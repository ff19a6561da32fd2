"""A seeded slice of ExecuTorch's own operator suite. `make conformance` runs all of it."""

import subprocess
import sys

import pytest

from tests.support.adapters import on_swiftshader


@pytest.fixture(autouse=True)
def quick_exports_in_children(monkeypatch):
    monkeypatch.setenv("PYTEST_PLUGINS", "tests.support.export_speed")


@pytest.mark.slow
@pytest.mark.parametrize(("delegate", "cases"), [("vulkan", 24), ("xnnpack", 4)])
def test_a_slice_of_the_suite_passes_on_swiftshader(delegate, cases):
    command = [sys.executable, "-m", "rushlight.testing.conformance", "--adapter=swiftshader"]
    command += [f"--delegate={delegate}", f"--sample={cases}"]
    done = subprocess.run(command, env=on_swiftshader(), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"{cases} cases" in done.stdout


@pytest.mark.slow
def test_the_suites_own_runner_can_use_the_flow():
    command = [sys.executable, "-m", "pytest", "-p", "rushlight.testing.conformance.plugin"]
    command += ["--pyargs", "executorch.backends.test.suite.operators.test_cat", "-k", "dtype"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "1 passed" in done.stdout
