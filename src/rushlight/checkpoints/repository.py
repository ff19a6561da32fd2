"""A model's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import io
import json
import os
import re
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from rushlight.checkpoints.cache import absence_note
from rushlight.checkpoints.settings import Settings
from rushlight.core.disk import change_time_ns, replacing
from rushlight.core.errors import Error, FormatError, InputError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_REVISION = re.compile(r"(?!.*\.\.)\w[^\x00-\x20\\:]*")
_LISTING = "/"  # The subject of the note that lists a commit's files. No file has this name.
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)

Stamp = tuple[str, int, int, int]


class Repository:
    """A folder."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.unreachable = False
        """Whether a file that was not found may only be beyond reach."""

    def find(self, file: str) -> Path | None:
        path = Path(self.name, file)
        return path if path.is_file() else None

    def is_local(self, file: str) -> bool:
        return self.find(file) is not None

    def local_files(self) -> list[str]:
        """The paths of the files that are on this machine."""
        return _files_in(Path(self.name), "*", "*/*")  # No deeper, since the folder could be any at all.

    def files(self, *, refresh: bool = False) -> list[str]:
        return self.local_files()

    def lacks(self, what: str, remedy: str) -> Error:
        offline = "the Hugging Face Hub cannot be reached: check the network connection and HF_HUB_OFFLINE"
        return FormatError(f"{what}; {offline if self.unreachable else remedy}")

    def read(self, file: str) -> bytes | None:
        try:
            return None if (path := self.find(file)) is None else path.read_bytes()
        except OSError as error:
            raise FormatError(f"{file} cannot be read: {error.strerror}") from error

    def text(self, file: str) -> str | None:
        """UTF-8, with or without a byte-order mark, and with any system's line ends."""
        if (data := self.read(file)) is None:
            return None
        with suppress(UnicodeError):
            if b"\0" not in data:  # UTF-16 is full of these, and can be valid UTF-8 too.
                return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig").read()
        raise FormatError(f"{file} is not UTF-8 text; save it as UTF-8")

    def json_text(self, file: str) -> str | None:
        """Decoded as `json.loads` decodes bytes, for a parser that takes only text."""
        if (data := self.read(file)) is None:
            return None
        try:
            return data.decode(json.detect_encoding(data))
        except UnicodeError as error:
            raise FormatError(f"{file} cannot be read: {error}; save it as UTF-8") from error

    def json(self, file: str) -> dict[str, Any] | None:
        if (text := self.json_text(file)) is None:
            return None
        try:
            values = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise FormatError(f"{file} is not valid JSON: {error}") from error
        if not isinstance(values, dict):
            raise FormatError(f"{file} must hold a JSON object")
        return values

    def settings(self, file: str) -> Settings:
        """Empty if there is no such file."""
        return Settings(self.json(file) or {}, file)


class HubRepository(Repository):
    """The network is asked only about files of which the Hub's cache knows nothing."""

    def __init__(self, name: str, revision: str | None = None) -> None:
        super().__init__(name)
        self._revision = revision
        self._commit: str | None = None

    def find(self, file: str) -> Path | None:
        if not isinstance(found := self._in_cache(file) or self._download(file), str):
            return None
        # The first file decides the commit, so that an update cannot mix two versions.
        self._commit = self._commit or Path(found).parents[file.count("/")].name
        return Path(found)

    def is_local(self, file: str) -> bool:
        return isinstance(self._in_cache(file), str)

    def local_files(self) -> list[str]:
        return _files_in(snapshot, "**/*") if (snapshot := self._snapshot()) else []

    def files(self, *, refresh: bool = False) -> list[str]:
        """All its files' paths. The Hub is asked once for each commit, or again with `refresh`."""
        from huggingface_hub import HfApi

        if not refresh and (snapshot := self._snapshot()):
            with suppress(OSError, ValueError):
                return self._note(snapshot.name, _LISTING).read_text("utf-8").splitlines()
        try:
            info = HfApi().model_info(self.name, revision=self._commit or self._revision)
        except Exception as error:
            raise self._failure("its list of files", error) from error
        files = [file.rfilename for file in info.siblings or [] if file.rfilename.isprintable()]
        _keep(self._note(info.sha, _LISTING), "\n".join(files))
        return files

    def _in_cache(self, file: str) -> object:
        """A path, a marker for a file that is known not to exist, or None."""
        from huggingface_hub import try_to_load_from_cache

        with suppress(OSError, ValueError):  # A download will give the reason.
            return try_to_load_from_cache(self.name, file, revision=self._commit or self._revision)
        return None

    def _snapshot(self) -> Path | None:
        """The cache's folder for this revision."""
        from huggingface_hub import snapshot_download

        revision = self._commit or self._revision
        with suppress(OSError, ValueError):
            return Path(
                snapshot_download(self.name, revision=revision, local_files_only=True, ignore_patterns="*")
            )
        return None

    def _note(self, commit: str | None, subject: str) -> Path:
        from huggingface_hub import constants

        return absence_note(f"{constants.ENDPOINT} {self.name} {commit} {subject}")

    def _download(self, file: str) -> str | None:
        # The Hub's client notes a missing file only from the Hub's own headers, which a mirror may omit.
        note = self._note(self._commit, file)
        if self.unreachable or os.path.exists(note):  # noqa: PTH110 (Path's own raises in a forbidden folder.)
            return None
        found = self._request(file)
        if found is None and self._commit and not self.unreachable:
            _keep(note, "")
        return found

    def _request(self, file: str) -> str | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return hf_hub_download(self.name, file, revision=self._commit or self._revision)
        except errors.LocalEntryNotFoundError as error:
            status = _status(error.__cause__)
            if self._commit is None or status in _REFUSALS:
                raise self._failure(file, error.__cause__ or error) from error
            # A complete download leaves no note of the files that a model lacks, and must work offline.
            self.unreachable = status != HTTPStatus.NOT_FOUND
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # Its HTTP client, and so that client's errors, change between versions.
            raise self._failure(file, error) from error

    def _failure(self, what: str, cause: BaseException) -> Error:
        from huggingface_hub import errors

        if isinstance(cause, errors.GatedRepoError):
            return FormatError(
                f"it is gated: accept its terms at https://huggingface.co/{self.name}, "
                "then log in with `hf auth login` or set HF_TOKEN"
            )
        if isinstance(cause, errors.RevisionNotFoundError):
            return FormatError(f"it has no revision {self._revision!r}; give a branch, a tag or a commit")
        is_unknown = isinstance(cause, errors.RepositoryNotFoundError | errors.HFValidationError)
        if is_unknown or _status(cause) == HTTPStatus.NOT_FOUND:
            return FormatError(
                f"there is no such folder, and no such model{' or revision' if self._revision else ''} on "
                "the Hugging Face Hub; check the name, or log in with `hf auth login` if the model is private"
            )
        reason = " ".join(str(cause).split())[:200]
        if _status(cause) in _REFUSALS:
            return FormatError(
                f"the Hugging Face Hub refused {what} ({reason}); check the name and your access"
            )
        return FormatError(
            f"{what} is not cached, and cannot be downloaded from the Hugging Face Hub ({reason}); "
            "check the network connection, HF_HUB_OFFLINE and the free disk space"
        )


def open_repository(source: str | os.PathLike[str], revision: str | None = None) -> Repository:
    """`revision` is a branch, a tag or a commit on the Hub."""
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a Hugging Face name or a path, not {type(source).__name__}")
    if revision is not None and not (isinstance(revision, str) and _REVISION.fullmatch(revision)):
        raise InputError(f"revision must name a branch, a tag or a commit, not {revision!r:.80}")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown user.)
    if source and os.path.isdir(path):  # noqa: PTH112 (Path's own raises for an overlong name.)
        if revision is not None:
            raise InputError("revision is for a model on the Hugging Face Hub; leave it out for a folder")
        return Repository(str(path))
    if os.path.isfile(path):  # noqa: PTH113
        raise FormatError(
            "it is a file; give the folder that holds it, a Hugging Face name, a GGUF or a .pte"
        )
    if isinstance(source, str) and _HUB_NAME.fullmatch(source) and "--" not in source:
        return HubRepository(source, revision)
    raise FormatError("there is no such folder; check the path")


def stamp(path: Path) -> Stamp:
    """What changes when a file does."""
    status = path.stat()
    return str(path.resolve()), status.st_size, status.st_mtime_ns, change_time_ns(path)


def _files_in(folder: Path, *patterns: str) -> list[str]:
    paths = (path for pattern in patterns for path in folder.glob(pattern))
    return [path.relative_to(folder).as_posix() for path in paths if os.path.isfile(path)]  # noqa: PTH113


def _keep(note: Path, text: str) -> None:
    """A note only saves a request, so writing it may fail."""
    with suppress(OSError, Error):
        note.parent.mkdir(parents=True, exist_ok=True)
        with replacing(note) as stream:
            stream.write(text.encode())


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)
