"""Finding a GGUF model's files: by path, or by quantisation in a folder or on the Hugging Face Hub."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any

from rushlight.checkpoints.repository import HubRepository, Repository, Stamp, open_repository, stamp
from rushlight.core.errors import Error, FormatError, InputError
from rushlight.formats.files import contents
from rushlight.formats.gguf import MAGIC, MOST_TENSORS, GgufFile, GgufTensor, read_gguf

MOST_PARTS = 1024

_CHECKPOINT = ("model.safetensors", "model.safetensors.index.json")
_PART = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})(?P<suffix>\.gguf)", re.IGNORECASE)
_QUANTISATION = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d|(?:BF|FP|F)(?:16|32)|(?:MX|NV)FP4)(?:_[A-Z0-9]+)*(?![A-Z0-9])"
)
# Published beside a model: its vision encoder, and the statistics that it was quantised with.
_NO_MODEL = re.compile(r"mmproj|(^|/)imatrix[^/]*$|\.imatrix\.gguf$", re.IGNORECASE)


@dataclass(frozen=True)
class Gguf:
    """A model, with the tensors of all its parts."""

    name: str
    """For display: the file's name, without its suffix or its part's number."""
    identity: str
    """For the cache: the first part's resolved path, or `owner/repo:file`."""
    paths: list[Path]
    stamps: list[Stamp]
    metadata: Mapping[str, Any]
    tensors: Mapping[str, GgufTensor]


def is_gguf(model: object) -> bool:
    """Whether a name or a path means GGUF. Of a bare Hub name, only `holds_only_gguf` can tell."""
    if not isinstance(model, str | os.PathLike):
        return False
    path = os.path.expanduser(model)  # noqa: PTH111 (Path's own methods raise for odd names.)
    if os.path.isdir(path):  # noqa: PTH112
        return holds_only_gguf(Repository(path))
    if os.path.isfile(path):  # noqa: PTH113
        return _has_suffix(path) or _has_magic(Path(path))
    return _has_suffix(path) or _split_name(model)[1] is not None


def holds_only_gguf(repository: Repository) -> bool:
    """Whether it has a GGUF model and no safetensors. The Hub is asked only once."""
    if any(map(repository.is_local, _CHECKPOINT)):
        return False
    try:
        files = repository.files()
    except Error:  # If it matters, loading will give the reason.
        files = repository.local_files()
    return bool(_models(files)) and set(files).isdisjoint(_CHECKPOINT)


def open_gguf(model: str | os.PathLike[str], revision: str | None = None) -> Gguf:
    """`model` is a file or any of its parts, or else a folder or a Hub name, with or without `:Q4_K_M`."""
    source, wanted = _split_name(model)
    path = os.path.expanduser(source)  # noqa: PTH111
    if wanted is None and not os.path.isdir(path) and (os.path.isfile(path) or _has_suffix(path)):  # noqa: PTH112, PTH113
        if revision is not None:
            raise InputError("revision is for a model on the Hugging Face Hub; leave it out for a file")
        return _read([Path(path).with_name(name) for name in _parts(Path(path).name)])

    repository = open_repository(source, revision)
    files = _choose(repository, wanted)
    paths = []
    for file in files:
        if (found := repository.find(file)) is None:
            raise repository.lacks(f"{file} is missing", "download it again")
        paths.append(found)
    gguf = _read(paths)
    is_hub = isinstance(repository, HubRepository)
    return replace(gguf, identity=f"{repository.name}:{files[0]}") if is_hub else gguf


def _split_name(model: str | os.PathLike[str]) -> tuple[str | os.PathLike[str], str | None]:
    """A folder or Hub name, and the quantisation after its colon. A path that exists is never split."""
    if isinstance(model, str) and not os.path.exists(os.path.expanduser(model)):  # noqa: PTH110, PTH111
        source, _, wanted = model.rpartition(":")
        with suppress(Error):
            if wanted and ("/" in source or not isinstance(open_repository(source), HubRepository)):
                return source, wanted
    return model, None


def _choose(repository: Repository, wanted: str | None) -> list[str]:
    """The parts of the model that is wanted. The Hub is asked only if they are not all cached."""
    local = repository.local_files()
    cached = [parts for parts in _matching(_models(local), wanted) if set(parts) <= set(local)]
    if wanted is not None and len(cached) == 1:
        return cached[0]
    try:
        models = _models(repository.files(refresh=not cached))
    except Error as error:
        if len(cached) == 1:
            return cached[0]
        if others := _models(local):
            raise type(error)(f"{error}. These are cached: {_listed(others)}") from error.__cause__
        raise
    if not models:
        raise FormatError("it holds no GGUF model; give a repository that does, or leave out the colon")
    matches = _matching(models, wanted)
    if len(matches) == 1:
        return matches[0]
    trouble = f"it has no quantisation {wanted!r}" if not matches else "it holds several GGUF models"
    raise InputError(f"{trouble}; name one as {repository.name}:NAME, from {_listed(matches or models)}")


def _models(files: Iterable[str]) -> list[list[str]]:
    """Each model among these files, as all the parts that it should have."""
    wholes = {_whole(file): file for file in files if _has_suffix(file) and not _NO_MODEL.search(file)}
    return [_parts(file) for _, file in sorted(wholes.items()) if file.isprintable()]


def _matching(models: list[list[str]], wanted: str | None) -> list[list[str]]:
    """By quantisation, or by file name for where two share one."""

    def names(parts: list[str]) -> set[str]:
        return {name.upper() for name in (_quantisation(parts[0]), _whole(parts[0]), *parts)}

    return [parts for parts in models if wanted is None or wanted.upper() in names(parts)]


def _listed(models: list[list[str]]) -> str:
    names = [_quantisation(parts[0]) for parts in models]
    unique = (name if names.count(name) == 1 else _whole(m[0]) for name, m in zip(names, models, strict=True))
    return ", ".join(sorted(unique))


def _quantisation(file: str) -> str:
    """The last one that a file's path names, or else the path itself."""
    found: list[str] = _QUANTISATION.findall(_whole(file).upper())
    return found[-1] if found else _whole(file)


def _whole(file: str) -> str:
    """The name that a split file would have in one piece."""
    return part["stem"] + part["suffix"] if (part := _PART.fullmatch(file)) else file


def _parts(file: str) -> list[str]:
    if (part := _PART.fullmatch(file)) is None:
        return [file]
    if not 1 <= (count := int(part["count"])) <= MOST_PARTS:
        raise FormatError(f"{file!r} claims {count:,} parts, and a model may have from 1 to {MOST_PARTS:,}")
    return [f"{part['stem']}-{n:05}-of-{count:05}{part['suffix']}" for n in range(1, count + 1)]


def _read(paths: list[Path]) -> Gguf:
    stamps, files, tensors = [], [], dict[str, GgufTensor]()
    for number, path in enumerate(paths):
        try:
            with suppress(OSError, ValueError):  # `contents` gives the reason.
                stamps.append(stamp(path))
            files.append(file := read_gguf(contents(path)))
        except Error as error:
            if len(paths) == 1:
                raise
            raise type(error)(f"in its part {path.name}, {error}") from error.__cause__
        _check_part(file, number, paths)
        if repeated := tensors.keys() & file.tensors.keys():
            raise FormatError(f"the tensor {min(repeated)} is in more than one part; download them again")
        tensors |= file.tensors
        if len(tensors) > MOST_TENSORS:
            raise FormatError(f"its parts hold more tensors than the limit of {MOST_TENSORS:,}")
    metadata = files[0].metadata
    if len(paths) > 1 and metadata.get("split.tensors.count") != len(tensors):
        raise FormatError("its parts do not hold the tensors that the first one counts; download them again")
    name = PurePosixPath(_whole(paths[0].name))
    display = name.stem if _has_suffix(name.name) else name.name
    return Gguf(display, str(paths[0].resolve()), paths, stamps, metadata, tensors)


def _check_part(file: GgufFile, number: int, paths: Sequence[Path]) -> None:
    """A file that was merged from parts counts none."""
    stated = file.metadata.get("split.no", 0), file.metadata.get("split.count") or 1
    if not all(type(value) is int for value in stated):
        raise FormatError("it is damaged: split.no or split.count is not an integer; download it again")
    if stated != (number, len(paths)):
        raise FormatError(
            f"{paths[number].name} is part {stated[0] + 1} of {stated[1]}; keep the parts in one folder, "
            "under the names that they came with, such as model-00001-of-00003.gguf"
        )


def _has_suffix(file: str) -> bool:
    return file.lower().endswith(".gguf")


def _has_magic(path: Path) -> bool:
    """Ollama keeps its models under their digests, with no suffix."""
    with suppress(OSError), path.open("rb") as stream:
        return stream.read(len(MAGIC)) == MAGIC
    return False
