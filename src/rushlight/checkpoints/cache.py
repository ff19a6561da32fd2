"""The cache of quantised weights: one file for each model and format.

Beside each is a folder of its companions: small files that were made from it, such as compiled plans.
"""

from __future__ import annotations

import gc
import hashlib
import logging
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from rushlight.checkpoints.cache_file import CacheFile, write_cache_file
from rushlight.core.disk import cache_folder, replacing
from rushlight.core.dtypes import Array
from rushlight.core.errors import FormatError, InputError

_WHOLE, _PARTIAL, _LOCK = ".rushlight-weights", ".rushlight-partial", ".rushlight-lock"
_COMPANIONS = ".rushlight-plans"
_MOST_COMPANIONS = 8
_MEMOS = "memos-1"  # Release 0.1 wrote it, and nothing reads it.
_ABSENT = "absent-downloads"
_SHARING_VIOLATION = 32  # Windows' error for removing a file that a program has open or mapped.

Arrays = Callable[[], Iterable[tuple[str, Array]]]


@dataclass(frozen=True)
class Entry:
    path: Path
    size: int
    model: str
    weights: str


def absence_note(address: str) -> Path:
    """A file whose existence records that a download found nothing at an address."""
    return cache_folder() / _ABSENT / _digest(address)


def forget_absences() -> None:
    shutil.rmtree(cache_folder() / _ABSENT, ignore_errors=True)


def forget_shortcuts() -> None:
    """Remove every companion, even those whose weights are gone, and what earlier releases left."""
    for folder in (cache_folder() / _MEMOS, *cache_folder().glob(f"*{_COMPANIONS}")):
        shutil.rmtree(folder, ignore_errors=True)


def cached(model: str, weights: str, fingerprint: str, make: Arrays) -> CacheFile:
    """A file of the arrays that `make` gives, from the cache. A stale or damaged one is made again."""
    about = {"model": model, "weights": weights, "fingerprint": fingerprint}
    path = _path(about)
    try:
        return _open_if_current(path, about) or _fill(path, about, make)
    except (OSError, InputError, NotImplementedError) as error:
        reason = f"{error}; set RUSHLIGHT_CACHE to another folder"
        if _is_in_use(error):
            reason = f"an earlier version of {model} is still loaded; close the program that uses it"
        logging.getLogger("rushlight").warning("rushlight: quantised weights cannot be cached: %s", reason)
    try:
        with tempfile.TemporaryFile() as file:
            write_cache_file(file, about, make())
            return CacheFile(file)
    except OSError as error:
        raise FormatError(
            f"there is nowhere to write its quantised weights ({error}); free some space"
        ) from error


def open_companion(weights: CacheFile, name: str, fingerprint: str) -> CacheFile | None:
    """A small file that was made from these weights, unless it is absent, stale or damaged."""
    with suppress(OSError):
        return _open_if_current(*_companion(weights, name, fingerprint))
    return None


def keep_companion(
    weights: CacheFile, name: str, fingerprint: str, arrays: Iterable[tuple[str, Array]]
) -> None:
    """Store a companion, and remove the oldest if there are too many. It only saves time, so it may fail."""
    path, about = _companion(weights, name, fingerprint)
    with suppress(OSError, InputError):
        if _path(weights.about).exists():
            path.parent.mkdir(exist_ok=True)
            with replacing(path) as file:
                write_cache_file(file, about, arrays)
            for old in sorted(path.parent.iterdir(), key=os.path.getmtime)[:-_MOST_COMPANIONS]:
                old.unlink()


def entries() -> list[Entry]:
    found = []
    for path in [*cache_folder().glob(f"*{_WHOLE}"), *cache_folder().glob(f"*{_PARTIAL}")]:
        try:
            size = path.stat().st_size
            about = _about(path)
        except FileNotFoundError:
            continue
        with suppress(OSError):
            size += sum(map(os.path.getsize, path.with_suffix(_COMPANIONS).iterdir()))
        found.append(Entry(path, size, str(about.get("model")), str(about.get("weights", ""))))
    return sorted(found, key=lambda entry: (entry.model, entry.weights))


def remove(entry: Entry) -> bool:
    """False if it is in use: another process is writing it, or on Windows a program has it loaded."""
    from filelock import FileLock, Timeout

    try:
        with FileLock(entry.path.with_suffix(_LOCK), timeout=0):
            _unlink(entry.path)
            shutil.rmtree(entry.path.with_suffix(_COMPANIONS), ignore_errors=True)
    except Timeout:
        return False
    except OSError as error:
        if _is_in_use(error):
            return False
        raise
    return True


def _about(path: Path) -> Mapping[str, str]:
    if path.suffix == _PARTIAL:  # On Windows, its writer could not rename it while we had it open.
        return {"model": "(unfinished)"}
    try:
        with path.open("rb") as file:
            return CacheFile(file).about
    except FormatError as error:
        return {"model": f"(unusable: {error})"}


def _unlink(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except PermissionError:
        gc.collect()  # On Windows, a model that this process has dropped holds its file until then.
        path.unlink(missing_ok=True)


def _is_in_use(error: Exception) -> bool:
    return getattr(error, "winerror", None) == _SHARING_VIOLATION


def _path(about: Mapping[str, str]) -> Path:
    return cache_folder() / (_digest(f"{about['model']} {about['weights']}") + _WHOLE)


def _companion(weights: CacheFile, name: str, fingerprint: str) -> tuple[Path, dict[str, str]]:
    about = {"name": name, "fingerprint": fingerprint, "weights": f"{weights.about} {weights.checksum}"}
    return _path(weights.about).with_suffix(_COMPANIONS) / _digest(name), about


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:32]


def _open_if_current(path: Path, about: Mapping[str, str]) -> CacheFile | None:
    try:
        with path.open("rb") as file:
            opened = CacheFile(file)
    except (FileNotFoundError, FormatError):
        return None
    return opened if opened.about == about and opened.is_intact() else None


def _fill(path: Path, about: Mapping[str, str], make: Arrays) -> CacheFile:
    from filelock import FileLock

    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(path.with_suffix(_LOCK)):
        if finished_meanwhile := _open_if_current(path, about):
            return finished_meanwhile
        _unlink(path)  # Where Windows refuses this, it does so before the weights are made.
        with replacing(path, path.with_suffix(_PARTIAL)) as file:
            write_cache_file(file, about, make())
        with path.open("rb") as file:
            return CacheFile(file)
