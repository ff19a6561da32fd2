"""A model's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import json
import os
import re
from contextlib import suppress
from http import HTTPStatus
from pathlib import Path
from typing import Any

from rushlight.checkpoints.cache import absence_note
from rushlight.checkpoints.settings import Settings
from rushlight.core.errors import Error, FormatError, InputError

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
_REFUSALS = (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN)
_NO_SUCH_MODEL = (
    "there is no such folder, and no such model on the Hugging Face Hub; "
    "check the name, or log in with `hf auth login` if the model is private"
)


class Repository:
    """A folder."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.unreachable = False
        """Whether a file that was not found may only be beyond reach."""

    def find(self, file: str) -> Path | None:
        path = Path(self.name, file)
        return path if path.is_file() else None

    def lacks(self, what: str, remedy: str) -> Error:
        offline = "the Hugging Face Hub cannot be reached: check the network connection and HF_HUB_OFFLINE"
        return FormatError(f"{what}; {offline if self.unreachable else remedy}")

    def text(self, file: str) -> str | None:
        if (path := self.find(file)) is None:
            return None
        try:
            data = path.read_bytes()
            # Windows tools add byte-order marks and carriage returns, and some write UTF-16.
            return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
        except (OSError, UnicodeError) as error:
            raise FormatError(f"{file} cannot be read: {error}") from error

    def json(self, file: str) -> dict[str, Any] | None:
        if (text := self.text(file)) is None:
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

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._commit: str | None = None

    def find(self, file: str) -> Path | None:
        found = self._in_cache("snapshots", file)
        if found is None and self._in_cache(".no_exist", file) is None:
            found = self._download(file)
        if found is None:
            return None
        # The first file decides the commit, so that an update cannot mix two versions.
        self._commit = self._commit or Path(found).parents[file.count("/")].name
        return Path(found)

    def _in_cache(self, shelf: str, file: str) -> str | None:
        """By the cache's documented layout. The client's own look-up first imports its whole HTTP stack."""
        from huggingface_hub import constants

        model = Path(constants.HF_HUB_CACHE, f"models--{self.name.replace('/', '--')}")
        with suppress(OSError, ValueError):
            path = model / shelf / (self._commit or (model / "refs" / "main").read_text()) / file
            return str(path) if path.is_file() else None
        return None

    def _download(self, file: str) -> str | None:
        from huggingface_hub import constants

        # The Hub's client notes a missing file only from the Hub's own headers, which a mirror may omit.
        note = absence_note(f"{constants.ENDPOINT} {self.name} {self._commit} {file}")
        if self.unreachable or os.path.exists(note):  # noqa: PTH110 (Path's own raises in a forbidden folder.)
            return None
        found = self._request(file)
        if found is None and self._commit and not self.unreachable:
            with suppress(OSError):
                note.parent.mkdir(parents=True, exist_ok=True)
                note.touch()
        return found

    def _request(self, file: str) -> str | None:
        from huggingface_hub import errors, hf_hub_download

        try:
            return hf_hub_download(self.name, file, revision=self._commit)
        except errors.GatedRepoError as error:
            raise FormatError(
                f"it is gated: accept its terms at https://huggingface.co/{self.name}, "
                "then log in with `hf auth login` or set HF_TOKEN"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise FormatError(_NO_SUCH_MODEL) from error
        except errors.LocalEntryNotFoundError as error:
            status = _status(error.__cause__)
            if self._commit is None or status in _REFUSALS:
                raise _unavailable(file, error.__cause__ or error) from error
            # A complete download leaves no note of the files that a model lacks, and must work offline.
            self.unreachable = status != HTTPStatus.NOT_FOUND
            return None
        except errors.EntryNotFoundError:
            return None
        except Exception as error:  # Its HTTP client, and so that client's errors, change between versions.
            raise _unavailable(file, error) from error


def open_repository(source: str | os.PathLike[str]) -> Repository:
    if not isinstance(source, str | os.PathLike):
        raise InputError(f"expected a Hugging Face name or a path, not {type(source).__name__}")
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path's own raises for an unknown user.)
    if source and os.path.isdir(path):  # noqa: PTH112 (Path's own raises for an overlong name.)
        return Repository(str(path))
    if os.path.isfile(path):  # noqa: PTH113
        raise FormatError("it is a file; give the folder that holds it, a Hugging Face name or a .pte")
    if isinstance(source, str) and _HUB_NAME.fullmatch(source) and "--" not in source:
        return HubRepository(source)
    raise FormatError("there is no such folder; check the path")


def _status(error: BaseException | None) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _unavailable(file: str, cause: BaseException) -> Error:
    reason = " ".join(str(cause).split())[:200]
    if _status(cause) == HTTPStatus.NOT_FOUND:
        return FormatError(_NO_SUCH_MODEL)
    if _status(cause) in _REFUSALS:
        return FormatError(f"the Hugging Face Hub refused {file} ({reason}); check the name and your access")
    return FormatError(
        f"{file} is not cached, and cannot be downloaded from the Hugging Face Hub ({reason}); "
        "check the network connection, HF_HUB_OFFLINE and the free disk space"
    )
