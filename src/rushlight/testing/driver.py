"""Makes a script's calls on a device and checks what comes back. It needs neither torch nor executorch."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from rushlight.api.device import Device, gpu_of
from rushlight.api.load import load
from rushlight.api.program import Method, Program
from rushlight.core.errors import Error
from rushlight.plan.profile import Profile
from rushlight.testing.compare import mismatch
from rushlight.testing.inputs import array_of
from rushlight.testing.manifest import Entry, Expectation, Script


@dataclass
class Outcome:
    problems: list[str] = field(default_factory=list)
    routes: set[str] = field(default_factory=set)
    """Those that ran."""


def replay(entry: Entry, device: Device, *, gpu_kernels: bool = False) -> Outcome | None:
    """Run one case of a manifest. None means that it is absent, and may be."""
    lacking = [f"{path} is missing" for path in (entry.pte, entry.npz) if not path.exists()]
    if absences := [f"it was not exported: {entry.failure}"] if entry.failure else lacking:
        return Outcome(absences) if entry.required else None
    return play(entry.script(), partial(load, entry.pte), device, gpu_kernels=gpu_kernels)


def play(
    script: Script, open_program: Callable[..., Program], device: Device, *, gpu_kernels: bool = False
) -> Outcome:
    """`open_program` takes the keywords of `load`. With `gpu_kernels`, a software adapter runs a GPU's."""
    outcome = Outcome()
    with _compiling_for(device, script, gpu_kernels):
        try:
            program = open_program(device=device, **script.load_options)
        except Error as error:
            return Outcome([f"it does not load: {error}"])
        profile = gpu_of(device).profile
    with program:
        method = program.load_method("forward")
        for number, call in enumerate(script.calls):
            program._executable.poison_scratch()
            routes = _due_routes(program, call, profile)
            outcome.problems += [f"call {number}: {fault}" for fault in _check(method, call, script, routes)]
            outcome.routes |= {dispatch.route for dispatch in method.last_run.dispatches}
    return outcome


def check_outputs(results: list[Any], call: Expectation, script: Script) -> Iterator[str]:
    """What is wrong with a call's results, wherever they were computed."""
    if len(results) != len(call.outputs):
        yield f"it gave {len(results)} outputs, not {len(call.outputs)}"
        return
    for result, (label, expected) in zip(results, call.outputs.items(), strict=True):
        if problem := mismatch(np.asarray(result), expected, script.atol, script.rtol):
            yield f"{label} {problem}"


def _due_routes(program: Program, call: Expectation, profile: Profile) -> Sequence[str]:
    """A case names the native profile's routes. A browser's has no room for some, and declines them."""
    named = call.software_routes if profile.software else call.routes
    if profile.name == "native":
        return named
    steps = program._executable.plan.methods["forward"].steps
    declined = {route for step in steps for route, _ in step.declined}
    return [route for route in named if route not in declined]


def _check(method: Method, call: Expectation, script: Script, routes: Sequence[str]) -> Iterator[str]:
    try:
        results = method.execute([array_of(given) for given in call.inputs])
    except Error as error:
        if call.error is None or not re.search(call.error, str(error)):
            yield f"it raised: {error}"
        return
    if call.error is not None:
        yield f"it did not raise an error that matches {call.error!r}"
        return
    yield from check_outputs(results, call, script)
    ran = [dispatch.route for dispatch in method.last_run.dispatches]
    for route in routes:
        if route not in ran:
            yield f"the route {route} did not run, only {', '.join(sorted(set(ran)))}"
    if call.dispatches is not None and len(ran) > call.dispatches:
        yield f"it took {len(ran)} dispatches, not {call.dispatches} at most: {', '.join(ran)}"


@contextmanager
def _compiling_for(device: Device, script: Script, gpu_kernels: bool) -> Iterator[None]:
    """Tensor cores stay out: they would take the routes that a case names, with operands rounded to f16."""
    gpu = gpu_of(device)
    profile, software = gpu.profile, gpu.profile.software and not gpu_kernels
    gpu.profile = replace(profile.with_limits(script.limits), software=software, matrix_size=0)
    try:
        yield
    finally:
        gpu.profile = profile
