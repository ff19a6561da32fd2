"""The results' file. It is also the only record of what has been done, so the two cannot disagree."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock, Timeout
from pydantic_core import from_json

from rushlight.core.disk import replacing
from rushlight.core.errors import InputError
from rushlight.server.batch.lines import ID_PREFIX, Result

_START = f'{{"id":"{ID_PREFIX}'.encode()


class Results:
    def __init__(self, file: BinaryIO, done: dict[str, bool]) -> None:
        self._file = file
        self.done = done
        """The ids that the file has, and whether each failed."""

    def add(self, result: Result) -> None:
        """A worker that is started again may repeat a result."""
        if result.id not in self.done:
            self._file.write(f"{result.text}\n".encode())
            self._file.flush()
            self.done[result.id] = result.has_failed


@contextmanager
def open_results(path: Path, ids: Collection[str], models: Collection[str]) -> Iterator[Results]:
    """It goes on from what an earlier run wrote for these lines' `ids`, with these `models`."""
    if (path.exists() and not path.is_file()) or not path.resolve().parent.is_dir():
        raise InputError(f"cannot keep results in {path}; name a regular file in a folder that exists")
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(f"{path.resolve()}.lock", timeout=0))
        except Timeout:
            raise InputError(f"another batch job is writing {path}; wait for it, or stop it") from None
        done = _resume(path, ids, models) if path.exists() else {}
        yield Results(stack.enter_context(path.open("ab")), done)


def _resume(path: Path, ids: Collection[str], models: Collection[str]) -> dict[str, bool]:
    """It drops a line that was cut short, and errors whose requests have since been mended."""

    def refuse(fault: str) -> InputError:
        return InputError(f"line {number} of {path} {fault}; delete it, or name another output")

    done: dict[str, bool] = {}
    dropped, is_whole = set(), True
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            is_whole = line.endswith(b"\n")
            try:
                record = from_json(line)
                identity, has_failed = str(record["id"]), record["error"] is not None
                model = None if has_failed else str(record["response"]["body"]["model"])
            except (ValueError, LookupError, TypeError):
                if line.strip() and (is_whole or not _START.startswith(line[: len(_START)].rstrip(b"\0"))):
                    raise refuse("is not a batch's result") from None
                dropped.add(number)
                continue
            if not identity.startswith(ID_PREFIX) or (identity not in ids and not has_failed):
                raise refuse("answers a request that has been changed or removed")
            if model is not None and model not in models:
                raise refuse(f"was answered by another model, {model}")
            if identity in done or identity not in ids:
                dropped.add(number)
            else:
                done[identity] = has_failed
    if dropped or not is_whole:
        with replacing(path) as new, path.open("rb") as old:
            new.writelines(
                line.rstrip() + b"\n" for number, line in enumerate(old, 1) if number not in dropped
            )
    return done
