"""Bundling a model for the browser: its plans, the player and a page."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from importlib import resources
from pathlib import Path

from rushlight.core.errors import InputError
from rushlight.plan.bundle import write_bundle
from rushlight.plan.profile import BASELINE, FAST, SOFTWARE, Profile
from rushlight.plan.schema import Planner

PROFILES = (SOFTWARE, FAST, BASELINE)
"""Best first, for a device that meets several. Only a CPU meets the first."""


def bundle_plans(
    compile_for: Planner,
    folder: str | os.PathLike[str],
    page: str = "tensors",
    files: Mapping[str, bytes] = {},
    profiles: Iterable[Profile] = PROFILES,
) -> None:
    """`page` names a folder in `player/pages`, and `files` are what that page needs besides."""
    if not isinstance(folder, str | os.PathLike) or "\0" in os.fspath(folder):
        raise InputError(f"expected the path of a folder, not {folder!r:.80}")
    player = resources.files("rushlight") / "player"
    sources = [player / "rushlight.js", player / "rushlight.d.ts"]
    for part in ("shared", page):
        sources += (player / "pages" / part).iterdir()
    pages = {source.name: source.read_bytes() for source in sorted(sources, key=lambda source: source.name)}
    write_bundle(Path(folder), map(compile_for, profiles), {**pages, **files})
