"""Running Python in a process of its own, for what could end, hang or pollute the test's."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 300
"""Seconds after which a process counts as hung."""


def python(*arguments, executable=sys.executable, cwd=ROOT, **environment) -> subprocess.CompletedProcess:
    command = [executable, *map(str, arguments)]
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(
        command, cwd=cwd, env=variables, capture_output=True, encoding="utf-8", timeout=PATIENCE
    )


def output_of(*arguments, **options) -> str:
    finished = python(*arguments, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout
