"""A model's files, in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import json
import os
import re
from pathlib import Path
from typing import Any

from rushlight.core.errors import Error, FormatError, InputError
from rushlight.frontends.hf.settings import Settings

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


class Repository:
    """A folder."""

    def __init__(self, name: str) -> None:
        self.name = name

    def find(self, file: str) -> Path | None:
        path = Path(self.name, file)
        return path if path.is_file() else None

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
        self._offline = False

    def find(self, file: str) -> Path | None:
        from huggingface_hub import try_to_load_from_cache

        cached = try_to_load_from_cache(self.name, file, revision=self._commit)
        found = self._download(file) if cached is None else cached
        if not isinstance(found, str):
            return None
        # The first file decides the commit, so that an update cannot mix two versions.
        self._commit = self._commit or Path(found).parents[file.count("/")].name
        return Path(found)

    def _download(self, file: str) -> str | None:
        from huggingface_hub import errors, hf_hub_download

        if self._offline:
            return None
        try:
            return hf_hub_download(self.name, file, revision=self._commit)
        except errors.GatedRepoError as error:
            raise FormatError(
                f"it is gated: accept its terms at https://huggingface.co/{self.name}, "
                "then log in with `hf auth login` or set HF_TOKEN"
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise FormatError(
                "there is no such folder, and no such model on the Hugging Face Hub; "
                "check the name, or log in with `hf auth login` if the model is private"
            ) from error
        except errors.LocalEntryNotFoundError as error:
            # A complete download leaves no note of the files that a model lacks, and must work offline.
            self._offline = self._commit is not None and not _is_refusal(error.__cause__)
            if self._offline:
                return None
            raise _unavailable(file, error.__cause__ or error) from error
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


def _is_refusal(error: BaseException | None) -> bool:
    return 400 <= getattr(getattr(error, "response", None), "status_code", 0) < 429


def _unavailable(file: str, cause: BaseException) -> Error:
    reason = " ".join(str(cause).split())[:200]
    if _is_refusal(cause):
        return FormatError(f"the Hugging Face Hub refused {file} ({reason}); check the name and your access")
    return FormatError(
        f"{file} is not cached, and cannot be downloaded from the Hugging Face Hub ({reason}); "
        "check the network connection, HF_HUB_OFFLINE and the free disk space"
    )
