"""Fitting the kernels to one adapter and driver: what was found right on it, and what was found fastest.

The findings are a file in the cache folder. Only `search.py` imports the compiler, so a start that has them
does without it.
"""

from __future__ import annotations

import hashlib
import logging
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from rushlight.core.code import code_digest
from rushlight.core.disk import cache_folder, replacing
from rushlight.core.errors import Error
from rushlight.plan.profile import Profile
from rushlight.plan.records import from_json, to_json
from rushlight.runtime.adapters import Adapter
from rushlight.runtime.gpu import Gpu

Settings = Mapping[str, int]
"""Fields of `kernels.tuning.Tuning`."""

_VERSION = 1


@dataclass(frozen=True)
class _Findings:
    version: int
    checked_code: str | None
    """The digest of the kernels that were checked. Other kernels are checked again."""
    wrong: Settings
    """What turns off the routes that gave wrong results."""
    fastest: Settings


# The values that `rushlight tune` tries. A file that holds any other is not believed.
CANDIDATES: dict[str, tuple[int, ...]] = {
    "gemv_threads": (256, 512, 1024),
    "gemv_groups": (32, 64, 128, 256, 512),
    "gemv_loads": (2, 4, 8),
    "integer_planes": (0, 1),
    "shuffle_lanes": (1, 32),
    "few_rows": (4, 8, 16),
    "few_rows_with_tensor_cores": (4, 8, 16),
    "split_groups": (0, 132, 528, 1056),
    "tile_groups": (32, 128, 256),
    "tensor_products": (0, 1),
    "integer_products": (0, 1),
    "whole_head_elements": (1 << 14, 1 << 16, 1 << 17),
    "whole_head_threads": (256, 512),
    "split_head_threads": (64, 128, 256),
    "split_head_groups": (64, 132, 264, 528),
    "tensor_attention": (0, 1),
}


def tuned_profile(gpu: Gpu, profile: Profile) -> Profile:
    """With this adapter's findings. Routes that use an optional feature are checked before first use."""
    if profile.software or profile.name != "native":
        return profile
    findings = _read(gpu.adapter)
    if findings is None or findings.checked_code != code_digest():
        from rushlight.api.tuning.search import check_routes

        wrong: dict[str, int] = {}
        for check in check_routes(gpu, profile):
            if check.fault:
                message = (
                    "rushlight: %s are not used on %s, where %s; please report `rushlight tune`'s output"
                )
                logging.getLogger("rushlight").warning(message, check.routes, gpu.adapter.name, check.fault)
                wrong |= check.off
        findings = _Findings(_VERSION, code_digest(), wrong, findings.fastest if findings else {})
        with suppress(Error, OSError):  # Without the file, the next start checks again.
            keep(gpu.adapter, findings.wrong, findings.fastest)
    return with_settings(profile, {**findings.fastest, **findings.wrong})


def with_settings(profile: Profile, settings: Settings) -> Profile:
    return replace(profile, tuning=tuple(sorted({**dict(profile.tuning), **settings}.items())))


def keep(adapter: Adapter, wrong: Settings, fastest: Settings) -> Path:
    (path := _path(adapter)).parent.mkdir(parents=True, exist_ok=True)
    with replacing(path) as file:
        file.write(to_json(_Findings(_VERSION, code_digest(), wrong, fastest)))
    return path


def _read(adapter: Adapter) -> _Findings | None:
    with suppress(Error, OSError):
        found = from_json(_Findings, _path(adapter).read_bytes())
        settings = [*found.wrong.items(), *found.fastest.items()]
        if found.version == _VERSION and all(value in CANDIDATES.get(name, ()) for name, value in settings):
            return found
    return None


def _path(adapter: Adapter) -> Path:
    return cache_folder() / "tuning" / f"{hashlib.sha256(adapter.description.encode()).hexdigest()[:32]}.json"
