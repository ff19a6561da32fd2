"""The op cases in tests/ops, each traced or exported at most once a process."""

import functools
import gc
from pathlib import Path

import rushlight
from rushlight.testing.cases import collect
from rushlight.testing.manifest import write_manifest
from tests.support.export_speed import speed_up_exports

ROOT = Path(__file__).resolve().parents[2]
MANIFEST = ROOT / ".cache" / "manifest"
# Cases that go through `compile` by default, since exporting them is slow. The slow tests export them too.
ALSO_EXPORTED = [
    "control.branches",
    "control.recurrent",
    "counts.counted",
    "data_sizes.selected",
    "matrices.factored",
    "pairs.compared",
    "spectra.rotary",
    "spectra.transforms",
]


@functools.cache
def op_cases():
    cases = {case.name: case for case in collect([ROOT / "tests" / "ops"])}
    speed_up_exports()
    gc.freeze()  # Otherwise the collector walks all of torch many times an export.
    return cases


@functools.cache
def exported(name):
    from rushlight.testing.generator import export_case

    return export_case(op_cases()[name], MANIFEST, ROOT / ".cache" / "pte")


@functools.cache
def through_export_pte(name):
    """A case's file, and its script."""
    from rushlight.testing.golden import trace_case

    traced = trace_case(op_cases()[name])
    return rushlight.export_pte(traced.program), traced.script


@functools.cache
def manifest_folder():
    cases = [case for case in op_cases().values() if case.via != "compile" and not case.heavy]
    write_manifest(MANIFEST, [exported(case.name) for case in cases])
    return MANIFEST
