"""Checks an adapter's fast routes against the NumPy interpreter, and times other settings for them."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from rushlight.api.model import Model
from rushlight.api.tuning import CANDIDATES, Settings, probes, with_settings
from rushlight.core.dtypes import Array
from rushlight.core.errors import DeviceError
from rushlight.ir.reference import interpret
from rushlight.kernels.tuning import tuning_of
from rushlight.plan.profile import Profile
from rushlight.plan.schema import Plan, Weights
from rushlight.runtime.executor import Executable
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.timing import time_call

# As shares of the largest result: several times what rounding to each type gives.
_F32, _INT16, _F16, _INT8 = 1e-4, 1e-3, 1e-2, 5e-2
# A smaller gain than this may be noise.
_LEAST_GAIN = 0.03


@dataclass(frozen=True)
class Check:
    routes: str
    off: Settings
    """What turns them off."""
    error: float
    """The largest, as a share of the largest result."""
    fault: str | None


@dataclass(frozen=True)
class Trial:
    workload: str
    setting: str
    value: int
    speed: float
    """Relative to the best so far. 0 if its results were wrong."""

    @property
    def is_kept(self) -> bool:
        return self.speed > 1 + _LEAST_GAIN


@dataclass(frozen=True)
class Workload:
    name: str
    probe: Callable[[], probes.Probe]
    settings: Sequence[str]
    timed: Sequence[int] = ()
    """Which of the probe's calls, if not all."""


# Two layers of these sizes hold 85 MB, more than a GPU's cache.
_mlp = partial(probes.mlp, 3072, 8192, layers=2)
WORKLOADS = (
    Workload(
        "decode",
        partial(_mlp, [1]),
        [name for name in CANDIDATES if name.startswith(("gemv", "shuffle", "integer_planes"))],
    ),
    Workload(
        "few rows",
        partial(_mlp, [4, 8, 16, 32, 96]),
        ["few_rows", "few_rows_with_tensor_cores", "split_groups"],
    ),
    Workload("prefill", partial(_mlp, [192, 1024]), ["tensor_products", "integer_products", "tile_groups"]),
    Workload(
        "decode attention",
        partial(probes.attention, 32, 8, 128, [400, 1, 600, 1, 3000, 1]),
        [name for name in CANDIDATES if "_head_" in name],
        timed=(1, 3, 5),
    ),
    Workload("prefill attention", partial(probes.attention, 32, 8, 128, [1024]), ["tensor_attention"]),
)


def check_routes(gpu: Gpu, profile: Profile, *, every: bool = False) -> Iterator[Check]:
    """Those that use an optional feature, or `every` one. Each is checked apart from the others."""
    # So few workgroups let a small product take each size of tile.
    plain = with_settings(
        profile,
        {
            "shuffle_lanes": 1,
            "tensor_products": 0,
            "integer_products": 0,
            "integer_planes": 0,
            "tile_groups": 16,
        },
    )

    def check(routes: str, probe: probes.Probe, tolerance: float, *settings: str) -> Check:
        """The `settings` turn the routes on. The first is the one to turn off if they are wrong."""
        state: dict[str, Array] = {}
        expected = [interpret(probe.graph, inputs, state)[0] for inputs in probe.calls]
        try:
            chosen = with_settings(plain, {name: max(CANDIDATES[name]) for name in settings})
            error = _error(_run(gpu, probe, _compile(probe, chosen))[0], expected)
            fault = None if error <= tolerance else f"their results are off by {error:.1e}"
        except DeviceError as failure:
            if gpu.lost or "out of GPU memory" in str(failure):
                raise
            error, fault = np.nan, f"they fail ({str(failure)[:200]})"
        return Check(routes, {name: min(CANDIDATES[name]) for name in settings[:1]}, error, fault)

    mlp, attention = partial(probes.mlp, 512, 416), partial(probes.attention, 8, 2, 64)
    if every:
        yield check("plain products", mlp([1, 7, 70, 600]), _F32)
        yield check("decoding attention", attention([3, 1]), _F16)
    if profile.subgroups:
        yield check("subgroup sums", mlp([1, 2, 3]), _F32, "shuffle_lanes")
        yield check("subgroup sums in attention", attention([3, 1]), _F16, "shuffle_lanes")
    if profile.matrix_size:
        yield check("tensor-core products", mlp([20, 50, 70, 150, 300, 600]), _F16, "tensor_products")
    if profile.half_matrices:
        yield check("tensor-core attention", attention([70, 45]), _F16, "tensor_attention")
    if profile.integer_dots:
        yield check("integer products", mlp([20, 600]), _INT8, "integer_products")
    if profile.integer_dots and profile.subgroups:
        # So wide that one of its products takes the rows of x in fours, while the other takes them in twos.
        wide = probes.mlp(512, 2080, [1, 2, 3, 6])
        yield check("integer decoding", wide, _INT16, "integer_planes", "shuffle_lanes")


def search(gpu: Gpu, profile: Profile, workloads: Sequence[Workload] = WORKLOADS) -> Iterator[Trial]:
    """One setting at a time, each on top of those that were kept. The profile's own are left as they are."""
    fixed = dict(profile.tuning)
    for workload in workloads:
        probe = workload.probe()
        timed = workload.timed or range(len(probe.calls))
        compiled = _compile(probe, profile)
        (expected, best), tried = _run(gpu, probe, compiled, timed), {_code(compiled[0])}
        for name in (name for name in workload.settings if name not in fixed):
            for value in set(CANDIDATES[name]) - {getattr(tuning_of(profile), name)}:
                candidate = with_settings(profile, {name: value})
                compiled = _compile(probe, candidate)
                if (code := _code(compiled[0])) in tried:  # It changes nothing on this adapter.
                    continue
                tried.add(code)
                results, seconds = _run(gpu, probe, compiled, timed)
                is_right = _error(results, expected) <= _INT8
                trial = Trial(workload.name, name, value, best / seconds if is_right else 0)
                if trial.is_kept:
                    profile, best = candidate, seconds
                yield trial


def _compile(probe: probes.Probe, profile: Profile) -> tuple[Plan, Weights]:
    return Model({"probe": probe.graph}, rounds_activations=True).compile(profile)


def _code(plan: Plan) -> str:
    """All of it that decides how it runs."""
    return repr(replace(plan, profile=Profile()))


def _run(
    gpu: Gpu, probe: probes.Probe, compiled: tuple[Plan, Weights], timed: Sequence[int] = ()
) -> tuple[list[Array], float]:
    """Each call's result, and the geometric mean of the timed calls' seconds on the GPU."""
    results, seconds = [], []
    with closing(Executable(gpu, *compiled)) as executable:
        for number, inputs in enumerate(probe.calls):
            call = executable.submit("probe", inputs)
            results.append(call.result()[0])
            if number in timed:
                time_call(call, repeats=10)  # An idle GPU has lowered its clocks.
                seconds.append(sum(timing.seconds for timing in time_call(call, repeats=15)))
    return results, statistics.geometric_mean([max(each, 1e-9) for each in seconds or [1]])


def _error(results: Sequence[Array], expected: Sequence[Array]) -> float:
    """NaN if any result is."""
    pairs = zip(results, expected, strict=True)
    return float(np.max([abs(got - wanted).max() / abs(wanted).max() for got, wanted in pairs]))
