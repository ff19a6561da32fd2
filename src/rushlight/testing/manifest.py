"""The manifest: a folder of exported cases as plain data, which replay without torch.

`manifest.json` lists the cases. Each has a `.pte`, and an `.npz` with the bytes of its goldens and of
those inputs that have no formula.
"""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from rushlight.core.disk import replacing
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import FormatError
from rushlight.testing.inputs import Formula

VERSION = 1


@dataclass(frozen=True)
class Expectation:
    """One call, and what must come of it."""

    inputs: Sequence[Formula | Array]
    outputs: Mapping[str, Array]
    """In order, by label."""
    routes: Sequence[str] = ()
    software_routes: Sequence[str] = ()
    dispatches: int | None = None
    error: str | None = None


@dataclass(frozen=True)
class Script:
    """The calls to make on one loaded program, in order."""

    calls: Sequence[Expectation]
    atol: float
    rtol: float
    load_options: Mapping[str, str] = field(default_factory=dict)
    limits: Mapping[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Entry:
    folder: Path
    name: str
    required: bool = True
    failure: str | None = None
    """Why it could not be exported, if so. It then has no files."""
    stored: Mapping[str, Any] = field(default_factory=dict)
    """The script, with references in place of its arrays."""

    @property
    def pte(self) -> Path:
        return self.folder / f"{re.sub(r'[^A-Za-z0-9_.-]', '_', self.name)}.pte"

    @property
    def npz(self) -> Path:
        return self.pte.with_suffix(".npz")

    def script(self) -> Script:
        def restore(item: Mapping[str, Any]) -> Any:
            if "kind" in item:
                return Formula(**{**item, "shape": tuple(item["shape"])})
            return arrays[item["array"]].view(DType(item["dtype"]).numpy).reshape(item["shape"])

        def call(stored: Mapping[str, Any]) -> Expectation:
            outputs = {label: restore(item) for label, item in stored["outputs"].items()}
            return Expectation(
                **{**stored, "inputs": list(map(restore, stored["inputs"])), "outputs": outputs}
            )

        with np.load(self.npz) as arrays:
            return Script(**{**self.stored, "calls": list(map(call, self.stored["calls"]))})


def save_entry(folder: Path, name: str, pte: bytes, script: Script, *, required: bool = True) -> Entry:
    arrays: dict[str, Any] = {}

    def store(item: Formula | Array) -> dict[str, Any]:
        if isinstance(item, Formula):
            return asdict(item)
        key = str(len(arrays))
        arrays[key] = np.frombuffer(item.tobytes(), np.uint8)  # NumPy's format has no bfloat16.
        return {"array": key, "dtype": item.dtype.name, "shape": item.shape}

    def call(expected: Expectation) -> dict[str, Any]:
        outputs = {label: store(array) for label, array in expected.outputs.items()}
        return {**vars(expected), "inputs": list(map(store, expected.inputs)), "outputs": outputs}

    entry = Entry(folder, name, required, stored={**vars(script), "calls": list(map(call, script.calls))})
    folder.mkdir(parents=True, exist_ok=True)
    entry.pte.write_bytes(pte)
    np.savez_compressed(entry.npz, **arrays)
    return entry


def write_manifest(folder: Path, entries: Iterable[Entry]) -> None:
    cases = [
        {f.name: getattr(entry, f.name) for f in fields(entry) if f.name != "folder"} for entry in entries
    ]
    folder.mkdir(parents=True, exist_ok=True)
    with replacing(folder / "manifest.json") as stream:
        stream.write(json.dumps({"version": VERSION, "cases": cases}).encode())


def read_manifest(folder: Path) -> list[Entry]:
    path = folder / "manifest.json"
    try:
        manifest = json.loads(path.read_text())
        if manifest["version"] != VERSION:
            raise FormatError(f"{path} is of version {manifest['version']}, not {VERSION}; generate it again")
        entries = [Entry(folder, **case) for case in manifest["cases"]]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FormatError(f"cannot read {path}: {error}; generate it again") from error
    if not entries:
        raise FormatError(f"{path} lists no cases")
    return entries
