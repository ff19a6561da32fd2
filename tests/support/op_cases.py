"""The op cases in tests/ops, each traced or exported at most once a process."""

import functools
import gc
from pathlib import Path

from rushlight.testing.cases import collect
from rushlight.testing.manifest import write_manifest
from tests.support.export_speed import speed_up_exports

ROOT = Path(__file__).resolve().parents[2]
MANIFEST = ROOT / ".cache" / "manifest"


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
def manifest_folder():
    cases = [case for case in op_cases().values() if case.via != "compile" and not case.heavy]
    write_manifest(MANIFEST, [exported(case.name) for case in cases])
    return MANIFEST
