"""`python -m rushlight.testing`."""

from __future__ import annotations

import argparse
import re
import sys
import time
import traceback
from functools import partial
from pathlib import Path

from rushlight.api.compile import compile
from rushlight.api.device import Device
from rushlight.testing.cases import collect
from rushlight.testing.driver import play
from rushlight.testing.golden import trace_case

parser = argparse.ArgumentParser()
parser.add_argument("command", choices=["run"])
parser.add_argument("suites", nargs="+", type=Path)
parser.add_argument("-k", default="")
parser.add_argument("--gpu-kernels", action="store_true")
parser.add_argument("--library")
parser.add_argument("--profile", default="native")
options = parser.parse_args()
device = Device(library=options.library, profile=options.profile)
failed = 0
for case in collect(options.suites):
    if re.search(options.k, case.name) and not case.heavy:
        start = time.process_time()
        try:
            traced = trace_case(case)
            problems = play(
                traced.script, partial(compile, traced.program), device, gpu_kernels=options.gpu_kernels
            ).problems
        except Exception as error:
            problems = ["".join(traceback.format_exception(error, limit=-4))]
        failed += bool(problems)
        print(
            "FAIL" if problems else "ok  ",
            case.name,
            f"{time.process_time() - start:.1f}s",
            *problems,
            sep="\n    " if problems else " ",
            flush=True,
        )
sys.exit(bool(failed))
