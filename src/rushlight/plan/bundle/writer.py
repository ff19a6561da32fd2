"""Writing a bundle: whole or not at all, and never over anything but another bundle."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from rushlight.core.dtypes import Array
from rushlight.core.errors import FormatError, InputError
from rushlight.plan.bundle.manifest import (
    FORMAT,
    MANIFEST,
    Blob,
    Manifest,
    Piece,
    StoredPlan,
    chunk_path,
    plan_path,
)
from rushlight.plan.bundle.reader import Bundle
from rushlight.plan.records import to_json
from rushlight.plan.schema import Plan, Weights
from rushlight.plan.storage import joined

# Static hosts refuse files from 25 MB.
CHUNK_BYTES = 16 << 20
_DESKTOP_LITTER = {".DS_Store", "Thumbs.db", "desktop.ini"}


def write_bundle(folder: Path, plans: Iterable[tuple[Plan, Weights]], pages: Mapping[str, bytes]) -> None:
    """`plans` come best first. `pages` are the other files, by their paths in the folder."""
    try:
        target = folder.resolve()
        _check_replaceable(target)
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".rushlight-", dir=target.parent) as beside:
            draft = Path(beside, "draft")
            _write_files(draft, plans, pages)
            _check_replaceable(target)  # Writing may have taken minutes.
            _swap(draft, target, Path(beside, "replaced"))
    except OSError as error:
        raise InputError(f"cannot write {folder}: {error.strerror}") from error


def _write_files(folder: Path, plans: Iterable[tuple[Plan, Weights]], pages: Mapping[str, bytes]) -> None:
    packer = _Packer(folder)
    stored, version = [], 1
    for plan, weights in plans:
        version = max(version, plan.format_version)
        buffers = [replace(b, key=packer.add(b.key, weights)) if b.key else b for b in plan.buffers]
        data = to_json(replace(plan, buffers=tuple(buffers)))
        stored.append(StoredPlan(plan.profile, Blob.of(data)))
        _write(folder / plan_path(stored[-1].file), data)
    packer.end_chunk()
    for name, data in pages.items():
        _write(folder / name, data)
    listed = {name: Blob.of(data) for name, data in pages.items()}
    manifest = Manifest(FORMAT, version, tuple(stored), tuple(packer.chunks), packer.pieces, listed)
    _write(folder / MANIFEST, to_json(manifest))


class _Packer:
    """Lays weights end to end in chunks, each only once."""

    def __init__(self, folder: Path) -> None:
        self.chunks: list[Blob] = []
        self.pieces: dict[str, tuple[Piece, ...]] = {}
        self._folder = folder
        self._digests: dict[str, str] = {}
        self._chunk = bytearray()

    def add(self, key: str, weights: Weights) -> str:
        """The key to store: a digest, since the compiler's may hold a path on this machine."""
        if key not in self._digests:
            data = joined(weights[key]())
            digest = self._digests[key] = hashlib.sha256(data.data).hexdigest()
            if digest not in self.pieces:
                self.pieces[digest] = self._append(data)
        return self._digests[key]

    def _append(self, data: Array) -> tuple[Piece, ...]:
        pieces = []
        while data.size:
            size = min(data.size, CHUNK_BYTES - len(self._chunk))
            pieces.append(Piece(len(self.chunks), len(self._chunk), size))
            self._chunk += data[:size].data
            data = data[size:]
            if len(self._chunk) == CHUNK_BYTES:
                self.end_chunk()
        return tuple(pieces)

    def end_chunk(self) -> None:
        if self._chunk:
            self.chunks.append(Blob.of(self._chunk))
            _write(self._folder / chunk_path(self.chunks[-1]), self._chunk)
            self._chunk = bytearray()


def _write(path: Path, data: bytes | bytearray) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(data)


def _swap(draft: Path, target: Path, aside: Path) -> None:
    try:
        if target.exists():
            target.rename(aside)
        draft.rename(target)
    finally:
        if aside.exists() and not target.exists():
            aside.rename(target)


def _check_replaceable(target: Path) -> None:
    if not target.exists():
        return
    if not target.is_dir():
        problem = "it is a file"
    elif target.samefile("."):
        problem = "it is the working directory"
    elif foreign := _foreign_file(target):
        problem = f"it holds {foreign}, which is not as a bundle left it"
    else:
        return
    raise InputError(f"will not replace {target}: {problem}; choose a new or empty folder")


def _foreign_file(folder: Path) -> str | None:
    """A file that would be lost with the folder: one that no bundle wrote, or a page that has been edited."""
    pages: Mapping[str, Blob] = {}
    generated: set[str] = set()
    try:
        manifest = Bundle(folder).manifest
        pages = manifest.pages
        generated = {
            MANIFEST,
            *map(chunk_path, manifest.chunks),
            *(plan_path(p.file) for p in manifest.plans),
        }
    except FormatError:
        pass  # Then every file is foreign.
    for path in folder.rglob("*"):
        name = path.relative_to(folder).as_posix()
        if (path.is_dir() and not path.is_symlink()) or name in generated or path.name in _DESKTOP_LITTER:
            continue
        if name not in pages or Blob.of(path.read_bytes()) != pages[name]:
            return name
    return None
