"""`rushlight cache`."""

from __future__ import annotations

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import rushlight


class Action(StrEnum):
    LIST = "list"
    CLEAR = "clear"


def cache(
    action: Annotated[Action, typer.Argument(metavar="[list|clear]", show_default=False)] = Action.LIST,
    model: Annotated[
        str | None, typer.Argument(help="A Hugging Face name or a folder. By default, all.")
    ] = None,
) -> None:
    """List or clear the quantised weights kept on disk. Downloads are Hugging Face's: see `hf cache`."""
    from rushlight.checkpoints.cache import entries, forget_absences, forget_shortcuts, remove
    from rushlight.core.disk import cache_folder

    chosen = [e for e in entries() if model is None or e.model in (model, str(Path(model).resolve()))]
    if model is not None and not chosen:
        raise rushlight.Error(f"nothing is cached for {model}; `rushlight cache list` shows what is")
    in_use = []
    if action is Action.CLEAR:
        forget_absences()
        if model is None:
            forget_shortcuts()
        in_use = [entry for entry in chosen if not remove(entry)]
        chosen = [entry for entry in chosen if entry not in in_use]
    for entry in chosen:
        print(f"{entry.size / 1e6:8,.1f} MB  {entry.weights:4}  {entry.model}")
    verb = "cleared from" if action is Action.CLEAR else "in"
    print(f"{sum(entry.size for entry in chosen) / 1e6:8,.1f} MB {verb} {cache_folder()}")
    if in_use:
        names = ", ".join(dict.fromkeys(entry.model for entry in in_use))
        raise rushlight.Error(f"a running program is using the weights of {names}; close it, and clear again")
