"""`python -m rushlight.testing.conformance`: export the suite's cases once, run them, and sum up."""

from __future__ import annotations

import argparse
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib.metadata import version
from pathlib import Path

from rushlight.api.device import Device
from rushlight.core.errors import Error
from rushlight.testing.driver import replay
from rushlight.testing.manifest import Entry, read_manifest
from rushlight.testing.options import device_options, open_device

_VERDICTS = ("failed", "not exportable", "passed")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m rushlight.testing.conformance", parents=[device_options()]
    )
    parser.add_argument("suite", nargs="?", default="operators", choices=["operators", "models"])
    parser.add_argument("--delegate", default="vulkan", choices=["vulkan", "xnnpack"])
    parser.add_argument("--sample", type=int, help="only this many cases, always the same")
    parser.add_argument("--folder", type=Path, help="where the exports are kept")
    parser.add_argument("--no-export", action="store_true", help="only the cases that are there already")
    options = parser.parse_args(argv)
    name = f"{options.suite}-{options.delegate}-{options.sample or 'all'}-{version('executorch')}"
    folder = options.folder or Path(".cache", "conformance", name)
    try:
        with open_device(options) as device:
            if not (options.no_export or _export(options.suite, options.delegate, folder, options.sample)):
                return 1
            return int(not _run(read_manifest(folder), device, gpu_kernels=options.gpu_kernels))
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def _export(suite: str, delegate: str, folder: Path, sample: int | None) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "--disable-warnings", "-p", "no:cacheprovider"]
    command += ["-p", "no:logging"]  # Its handler would turn on torch's tracing logs.
    command += ["-p", f"{__package__}.plugin", "--pyargs", f"executorch.backends.test.suite.{suite}"]
    command += [f"--record={folder}", f"--delegate={delegate}", *([f"--sample={sample}"] if sample else [])]
    return subprocess.run(command, check=False).returncode in (0, 5)  # 5: all were exported before.


def _run(entries: Sequence[Entry], device: Device, *, gpu_kernels: bool) -> bool:
    """A case may hold several programs, and takes the worst of their verdicts."""
    cases: defaultdict[str, list[str]] = defaultdict(list)
    for entry in entries:
        outcome = replay(entry, device, gpu_kernels=gpu_kernels)
        cause = (entry.failure or "") if outcome is None else "; ".join(outcome.problems)
        verdict = "not exportable" if outcome is None else "failed" if cause else "passed"
        if cause:
            print(f"{verdict}: {entry.name}: {' '.join(cause.split())[:300]}", flush=True)
        cases[entry.name.rpartition(".")[0]].append(verdict)
    programs = [verdict for verdicts in cases.values() for verdict in verdicts]
    worst = [min(verdicts, key=_VERDICTS.index) for verdicts in cases.values()]
    print(device)
    for unit, verdicts in (("cases", worst), ("programs", programs)):
        print(f"{len(verdicts)} {unit}:", ", ".join(f"{verdicts.count(v)} {v}" for v in reversed(_VERDICTS)))
    return "passed" in programs and "failed" not in programs


if __name__ == "__main__":
    sys.exit(main())
