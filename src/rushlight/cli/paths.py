"""The `~` in a command's paths. A shell leaves it in `--output=~/y`, and Windows' shells leave every one."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from rushlight.core.disk import expand_home

_NAMES_OR_PATHS = ("model", "tokenizer")


def with_home_expanded(command: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(**given: Any) -> None:
        paths = {name: new for name, old in given.items() if (new := _expanded(name, old)) != old}
        if "command" in given:  # Typer's context, from which some commands read their options.
            given["command"].params.update(paths)
        command(**given | paths)

    return run


def _expanded(name: str, value: object) -> object:
    if isinstance(value, list):
        return [_expanded(name, item) for item in value]
    if isinstance(value, Path):
        return Path(expand_home(value))
    return expand_home(value) if isinstance(value, str) and name in _NAMES_OR_PATHS else value
