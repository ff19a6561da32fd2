"""Running Python in a process of its own, for what could end, hang or pollute the test's."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PATIENCE = 300
"""Seconds after which a process counts as hung."""


def python(*arguments, executable=sys.executable, cwd=ROOT, **environment) -> subprocess.CompletedProcess:
    return _run([executable, *arguments], environment, cwd=cwd, encoding="utf-8")


def piped(given: bytes, *arguments, cwd=ROOT, **environment) -> subprocess.CompletedProcess:
    """With bytes on standard input. Its output stays bytes."""
    return _run([sys.executable, *arguments], environment, cwd=cwd, input=given)


def _run(command, environment, **options):
    variables = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run(
        [*map(str, command)], env=variables, capture_output=True, timeout=PATIENCE, **options
    )


def output_of(*arguments, **options) -> str:
    finished = python(*arguments, **options)
    assert finished.returncode == 0, finished.stderr
    return finished.stdout
