"""The folder of quantised weights: one file for each model and format, and a folder of its companions."""

from __future__ import annotations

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
    """The memos and every companion, even those whose weights are gone."""
    for folder in (cache_folder() / _MEMOS, *cache_folder().glob(f"*{_COMPANIONS}")):
        shutil.rmtree(folder, ignore_errors=True)


def cached(model: str, weights: str, fingerprint: str, make: Arrays) -> CacheFile:
    """The arrays that `make` gives. One that is stale or damaged is made again in its place."""
    about = {"model": model, "weights": weights, "fingerprint": fingerprint}
    path = _path(about)
    try:
        return _open_if_current(path, about) or _fill(path, about, make)
    except (OSError, InputError, NotImplementedError) as error:
        logging.getLogger("rushlight").warning(
            "rushlight: quantised weights cannot be cached (%s); set RUSHLIGHT_CACHE to another folder", error
        )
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
    """It only saves time, so it may fail. The oldest make way for it."""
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
            with path.open("rb") as file:
                size = os.fstat(file.fileno()).st_size
                about = CacheFile(file).about
        except FileNotFoundError:
            continue
        except FormatError as error:
            about = {"model": "(unfinished)" if path.suffix == _PARTIAL else f"(unusable: {error})"}
        with suppress(OSError):
            size += sum(map(os.path.getsize, path.with_suffix(_COMPANIONS).iterdir()))
        found.append(Entry(path, size, str(about.get("model")), str(about.get("weights", ""))))
    return sorted(found, key=lambda entry: (entry.model, entry.weights))


def remove(entry: Entry) -> bool:
    """False if another process is writing it."""
    from filelock import FileLock, Timeout

    try:
        with FileLock(entry.path.with_suffix(_LOCK), timeout=0):
            entry.path.unlink(missing_ok=True)
            shutil.rmtree(entry.path.with_suffix(_COMPANIONS), ignore_errors=True)
    except Timeout:
        return False
    return True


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
        with replacing(path, path.with_suffix(_PARTIAL)) as file:
            write_cache_file(file, about, make())
        with path.open("rb") as file:
            return CacheFile(file)
