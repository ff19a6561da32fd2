"""Where Rushlight keeps files between runs, how it writes a file, and how it tells that one has changed."""

from __future__ import annotations

import ctypes
import io
import os
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from rushlight.core.errors import InputError

_WINDOWS_EPOCH = 11_644_473_600 * 10**7  # From 1601 to 1970, in 100 ns.


def expand_home(path: str | os.PathLike[str]) -> str:
    """A path whose first part is `~`, from the home folder. Any other comes back as it is."""
    text = os.fspath(path)
    return os.path.expanduser(text) if text[:2] in ("~", "~/", f"~{os.sep}") else text  # noqa: PTH111


def cache_folder() -> Path:
    if chosen := os.environ.get("RUSHLIGHT_CACHE"):
        return Path(expand_home(chosen))
    return Path(expand_home(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"), "rushlight")


def change_time_ns(path: Path) -> int:
    """When a file was last changed. A copy can keep a file's modification time, but not this one."""
    if sys.platform == "win32":  # There, `st_ctime` is when the file was created.
        import msvcrt

        # FILE_BASIC_INFO: the times of creation, access, write and change, in 100 ns since 1601.
        times = (ctypes.c_int64 * 5)()
        with path.open("rb") as file:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(file.fileno()))
            if ctypes.windll.kernel32.GetFileInformationByHandleEx(handle, 0, times, ctypes.sizeof(times)):
                return int(times[3] - _WINDOWS_EPOCH) * 100
    return path.stat().st_ctime_ns


@contextmanager
def replacing(path: Path, draft: Path | None = None) -> Iterator[BinaryIO]:
    """Write a file that appears whole or not at all. It is written as a draft, and then renamed.

    A symbolic link, a FIFO or a device is written through, and stays what it is. A caller that names the
    draft must be its only writer, and then no link is followed, since a rename cannot cross file systems.
    """
    try:
        target = path if draft else Path(os.path.realpath(path))
        if _exists(path) and not target.is_file():
            yield (whole := io.BytesIO())  # Writers may seek, which a FIFO or a device cannot.
            path.write_bytes(whole.getbuffer())
        else:
            yield from _through_draft(draft or target.parent / f".{os.urandom(16).hex()}.partial", target)
    except OSError as error:
        is_shared = os.name == "nt" and isinstance(error, PermissionError)
        remedy = "; close any program that has it open" if is_shared else ""
        raise InputError(f"cannot write {path}: {error.strerror}{remedy}") from error


def _exists(path: Path) -> bool:
    """Unlike `Path.exists`, it raises for a loop of links."""
    with suppress(FileNotFoundError):
        return bool(path.stat())
    return False


def _through_draft(draft: Path, target: Path) -> Iterator[BinaryIO]:
    try:
        with draft.open("wb") as stream:
            if os.name == "posix" and target.exists():
                shutil.copymode(target, draft)
            yield stream
        draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()
