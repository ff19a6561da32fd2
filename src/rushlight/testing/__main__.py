"""`python -m rushlight.testing`: try cases, export them to a manifest, and replay that."""

from __future__ import annotations

import argparse
import gc
import re
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path

from rushlight.api.compile import compile
from rushlight.api.device import Device
from rushlight.core.errors import Error
from rushlight.testing.cases import Case, collect
from rushlight.testing.driver import Outcome, play, replay
from rushlight.testing.manifest import read_manifest
from rushlight.testing.options import device_options, open_device


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        return int(not options.command(options))
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        return 1


def _parser() -> argparse.ArgumentParser:
    chosen, suites = (argparse.ArgumentParser(add_help=False) for _ in range(2))
    chosen.add_argument("-k", default="", metavar="PATTERN", help="only the cases whose names match")
    suites.add_argument("suites", nargs="+", type=Path, help="files of suites, or folders of them")
    suites.add_argument("--heavy", action="store_true", help="the heavy cases too")
    device = argparse.ArgumentParser(add_help=False, parents=[device_options()])
    device.add_argument("-q", "--quiet", action="store_true", help="list only what does not pass")

    parser = argparse.ArgumentParser(prog="python -m rushlight.testing")
    commands = parser.add_subparsers(required=True)
    run = commands.add_parser("run", parents=[suites, chosen, device], help="try cases through compile")
    run.add_argument("--pte", action="store_true", help="through the .pte that each names instead")
    run.set_defaults(command=_run)
    generate = commands.add_parser("generate", parents=[suites, chosen], help="export cases to a manifest")
    generate.add_argument("-o", "--output", type=Path, required=True, help="the manifest's folder")
    generate.set_defaults(command=_generate)
    again = commands.add_parser("replay", parents=[chosen, device], help="run a manifest, without torch")
    again.add_argument("manifest", type=Path, help="its folder")
    again.set_defaults(command=_replay)
    return parser


def _run(options: argparse.Namespace) -> bool:
    from rushlight.testing.generator import export_case
    from rushlight.testing.golden import trace_case

    def run(case: Case, device: Device) -> Outcome | None:
        if options.pte and case.via != "compile":
            with tempfile.TemporaryDirectory() as folder:
                return replay(export_case(case, Path(folder)), device, gpu_kernels=options.gpu_kernels)
        traced = trace_case(case)
        return play(traced.script, partial(compile, traced.program), device, gpu_kernels=options.gpu_kernels)

    return _report({case.name: partial(run, case) for case in _cases(options)}, options)


def _generate(options: argparse.Namespace) -> bool:
    from rushlight.testing.generator import generate

    entries = generate(_cases(options), options.output)
    failed = [entry for entry in entries if entry.failure]
    for entry in failed:
        print(f"{entry.name} was not exported: {entry.failure}")
    print(f"{len(entries) - len(failed)} of {len(entries)} cases exported to {options.output}")
    return bool(entries) and not any(entry.required for entry in failed)


def _replay(options: argparse.Namespace) -> bool:
    entries = [entry for entry in read_manifest(options.manifest) if re.search(options.k, entry.name)]
    return _report({e.name: partial(replay, e, gpu_kernels=options.gpu_kernels) for e in entries}, options)


def _cases(options: argparse.Namespace) -> list[Case]:
    cases = [case for case in collect(options.suites) if re.search(options.k, case.name)]
    gc.freeze()  # Otherwise the collector walks all of torch many times an export.
    return [case for case in cases if options.heavy or not case.heavy]


def _report(runs: Mapping[str, Callable[[Device], Outcome | None]], options: argparse.Namespace) -> bool:
    """Whether something ran, and all that ran passed."""
    verdicts: Counter[str] = Counter()
    with open_device(options) as device:
        for name, run in runs.items():
            start = time.process_time()
            try:
                outcome = run(device)
            except Exception as error:  # One broken case must not hide the rest.
                outcome = Outcome(["".join(traceback.format_exception(error, limit=-4))])
            verdict = "absent" if outcome is None else "failed" if outcome.problems else "passed"
            verdicts[verdict] += 1
            if verdict != "passed" or not options.quiet:
                heading = f"{verdict} {name} ({time.process_time() - start:.1f} s of CPU)"
                print(heading, *(outcome.problems if outcome else ()), sep="\n    ", flush=True)
        summary = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
        print(f"{device}: {summary or 'no cases'}")
    return bool(verdicts["passed"]) and not verdicts["failed"]


if __name__ == "__main__":
    sys.exit(main())
