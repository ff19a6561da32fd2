"""Plans kept beside a model's quantised weights, so that a start neither imports the compiler nor runs it.

A plan is used only by the very code that made it, for the same weights, architecture, settings and profile.
Its file has the form of the weights'. The array `plan` is a bundle's JSON. `pieces` is JSON too, and lists
each buffer key's bytes: an offset and a size in the weights' file, or the name of an array here.
"""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np

import rushlight
from rushlight.checkpoints.cache import keep_companion, open_companion
from rushlight.checkpoints.cache_file import CacheFile
from rushlight.core.dtypes import Array
from rushlight.frontends.hf.checkpoint import Checkpoint
from rushlight.plan.profile import Profile
from rushlight.plan.records import from_json, to_json
from rushlight.plan.schema import Plan, Planner, Weights

_Place = list[int] | str

# What a plan holds beyond the weights is mostly its rotary tables, which grow with the context.
_MOST_BYTES = 128 << 20


def kept_plan(checkpoint: Checkpoint, settings: str, make: Planner, profile: Profile) -> tuple[Plan, Weights]:
    """What `make` gives. `settings` must spell out all that it depends on besides the other arguments."""
    quantized = checkpoint.quantized
    if quantized is None or (code := _code_digest()) is None:
        return make(profile)
    name = f"{settings} {profile}"
    fingerprint = json.dumps([code, asdict(checkpoint.config)], default=sorted)
    if file := open_companion(quantized, name, fingerprint):
        return _read(file, quantized)
    plan, weights = make(profile)
    is_small = plan.weight_bytes <= quantized.size + _MOST_BYTES
    if is_small and _code_digest() == code:  # The compiler was imported after the first digest.
        keep_companion(quantized, name, fingerprint, _arrays(plan, weights, quantized))
    return plan, weights


def _arrays(plan: Plan, weights: Weights, quantized: CacheFile) -> Iterator[tuple[str, Array]]:
    places: dict[str, list[_Place]] = {key: [] for key in weights}
    for key, read in weights.items():
        for number, piece in enumerate(read()):
            place = quantized.place_of(piece) or f"{key} {number}"
            places[key].append(place)
            if isinstance(place, str):
                yield place, piece
    yield "pieces", np.frombuffer(json.dumps(places).encode(), np.uint8)
    yield "plan", np.frombuffer(to_json(plan), np.uint8)


def _read(file: CacheFile, quantized: CacheFile) -> tuple[Plan, Weights]:
    def pieces(places: list[_Place]) -> list[Array]:
        return [file.read(place) if isinstance(place, str) else quantized.at(*place) for place in places]

    weights = {key: partial(pieces, at) for key, at in json.loads(file.read("pieces").tobytes()).items()}
    return from_json(Plan, file.read("plan").tobytes()), weights


def _code_digest() -> str | None:
    """None if the files may not be what is running: after an upgrade of a live process, or in a zip."""
    digest, changed = hashlib.sha256(), []
    try:
        for path in sorted(_source_files(Path(rushlight.__file__).parent)):
            with open(path, "rb", buffering=0) as file:  # noqa: PTH123 (Path would double the time.)
                digest.update(file.read())
                status = os.fstat(file.fileno())
            changed.append(max(status.st_mtime, status.st_ctime))
    except OSError:
        return None
    return digest.hexdigest() if max(changed, default=np.inf) < rushlight._IMPORTED_AT else None


def _source_files(package: Path) -> Iterator[str]:
    for folder, inner, files in os.walk(package):
        inner[:] = set(inner) - {"__pycache__"}
        yield from (f"{folder}/{file}" for file in files)
