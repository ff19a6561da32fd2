"""The `rushlight` command. Each subcommand is the function of its own name in the file of its own name.

Those files import the engine inside their functions, so that `--help` and a usage error come at once.
"""

from __future__ import annotations

import os
import sys
from importlib import import_module
from typing import Annotated

import typer

import rushlight
from rushlight.cli.paths import with_home_expanded
from rushlight.cli.streams import set_up_streams

_COMMANDS = (
    "generate",
    "chat",
    "embed",
    "transcribe",
    "serve",
    "batch",
    "finetune",
    "run",
    "inspect",
    "profile",
    "bench",
    "bundle",
    "cache",
    "devices",
    "tune",
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rushlight {rushlight.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Run PyTorch models and LLMs on any GPU through WebGPU."""


def application() -> typer.Typer:
    app = typer.Typer(
        callback=_root,
        no_args_is_help=True,
        add_completion=False,
        rich_markup_mode=None,
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"]},
    )
    for name in _COMMANDS:
        app.command(name)(with_home_expanded(getattr(import_module(f"{__name__}.{name}"), name)))
    return app


def main(arguments: list[str] | None = None) -> None:
    """Run a command and exit. An error takes one line, or a traceback if RUSHLIGHT_DEBUG is set."""
    set_up_streams()
    try:
        # On Windows, Typer would otherwise expand wildcards and variables in every argument, even a prompt.
        application()(arguments, prog_name="rushlight", windows_expand_args=False)
    except (rushlight.Error, OSError) as error:
        if os.environ.get("RUSHLIGHT_DEBUG"):
            raise
        print(f"rushlight: error: {error}", file=sys.stderr)
        sys.exit(1)
