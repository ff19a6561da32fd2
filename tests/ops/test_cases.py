"""Runs every op case, and checks that together they leave no lowering and no route untried."""

import ast
import functools
import inspect
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import pytest

import rushlight
from rushlight import kernels
from rushlight.frontends import export
from rushlight.kernels.task import Route
from rushlight.ops import LOWERINGS, Lowering
from rushlight.testing.driver import play, replay
from rushlight.testing.golden import trace_case
from tests.support.adapters import on_swiftshader
from tests.support.op_cases import ALSO_EXPORTED, exported, manifest_folder, op_cases, through_export_pte

LIGHT = [name for name, case in op_cases().items() if not case.heavy]
# A software adapter takes nine minutes over them all, so the default tier has a sample.
QUICK = LIGHT[::6]
SLOW = [pytest.param(name, marks=pytest.mark.slow) for name in LIGHT if name not in QUICK]
HEAVY = [pytest.param(name, marks=pytest.mark.heavy) for name in op_cases() if name not in LIGHT]


@dataclass
class Trial:
    """What came of a case with the adapter's own kernels and with a GPU's, and what it reached."""

    problems: list = field(default_factory=list)
    lowerings: set = field(default_factory=set)
    offered: set = field(default_factory=set)
    """Each route that the compiler was offered: its name, and the file and line that made it."""
    taken: set = field(default_factory=set)


@functools.cache
def trial(name, device):
    found = Trial()
    lower, make_route = Lowering.__call__, Route.__init__

    def note_lowering(self, *args):
        found.lowerings.add(self.function)
        return lower(self, *args)

    def note_route(self, *args, **kwargs):
        make_route(self, *args, **kwargs)
        caller = inspect.currentframe().f_back
        found.offered.add((self.name, Path(caller.f_code.co_filename), caller.f_lineno))

    run = runner(op_cases()[name])
    with (
        mock.patch.object(Lowering, "__call__", note_lowering),
        mock.patch.object(Route, "__init__", note_route),
    ):
        for gpu_kernels in sorted({False, device._gpu.profile.software}):
            if outcome := run(device, gpu_kernels=gpu_kernels):
                found.problems += [f"a GPU's kernels: {p}" if gpu_kernels else p for p in outcome.problems]
                found.taken |= outcome.routes
    return found


def runner(case):
    if case.via != "compile":
        return functools.partial(replay, exported(case.name))
    traced = trace_case(case)
    program = export.decompose(traced.program)
    return functools.partial(play, traced.script, functools.partial(rushlight.compile, program))


def union(attribute, device):
    return set().union(*(getattr(trial(name, device), attribute) for name in LIGHT))


@pytest.mark.parametrize("name", [*QUICK, *SLOW, *HEAVY])
def test_case(name, device):
    problems = trial(name, device).problems
    assert not problems, "\n".join(problems)


@pytest.mark.slow
@pytest.mark.parametrize("name", ALSO_EXPORTED)
def test_case_through_export_pte(name, device):
    pte, script = through_export_pte(name)
    assert play(script, functools.partial(rushlight.load, pte), device).problems == []


@pytest.mark.slow
def test_every_lowering_has_a_case(device):
    reached = union("lowerings", device)
    assert sorted(name for name, lowering in LOWERINGS.items() if lowering.function not in reached) == []


@pytest.mark.slow
def test_every_route_that_is_offered_is_taken(device):
    assert sorted({name for name, *_ in union("offered", device)} - union("taken", device)) == []


@pytest.mark.slow
def test_every_route_in_the_source_is_offered(device):
    # No op reaches the routes that only language models have, and no case uses tensor cores. tests/llm and
    # tests/kernels cover those. Each is named by its folder, its file or its function.
    exempt = {
        "sampling",
        "experts",
        "recurrent",
        "integers",
        "any_tokens",
        "tensor_cores",
        "_on_tensor_cores",
    }
    if not device._gpu.profile.software:
        pytest.skip("only a software adapter is offered both kinds of kernel")
    sites = {
        (file, node.lineno)
        for file in Path(kernels.__file__).parent.rglob("*.py")
        for definition in ast.parse(file.read_text()).body
        for node in ast.walk(definition)
        if isinstance(node, ast.Call)
        and getattr(node.func, "id", "") == "Route"
        and exempt.isdisjoint({file.stem, file.parent.name, getattr(definition, "name", "")})
    }
    assert sites
    assert sorted(sites - {(file, line) for _, file, line in union("offered", device)}) == []


@pytest.mark.slow
@pytest.mark.parametrize("library", ["wgpu", "dawn"])
def test_the_manifest_passes_on_swiftshader(library):
    command = [sys.executable, "-m", "rushlight.testing", "replay", manifest_folder(), "--quiet"]
    command += ["--adapter", "swiftshader", "--library", library]
    done = subprocess.run(command, env=on_swiftshader(), capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
