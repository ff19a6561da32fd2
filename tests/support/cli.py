"""Running the `rushlight` command inside the test's own process."""

import contextlib
import io
from dataclasses import dataclass

from rushlight.cli import main


@dataclass(frozen=True)
class Outcome:
    code: int
    out: str
    err: str


def cli(*arguments) -> Outcome:
    out, err, code = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        try:
            main([str(argument) for argument in arguments])
        except SystemExit as stopped:
            code = stopped.code or 0
    return Outcome(code, out.getvalue(), err.getvalue())
