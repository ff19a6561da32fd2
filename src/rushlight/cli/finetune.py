"""`rushlight finetune`."""

from __future__ import annotations

import math
import sys
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

import rushlight
from rushlight.cli import options
from rushlight.core.errors import InputError
from rushlight.tasks.finetune.settings import Settings

_MODEL = "A Hugging Face name, a folder, a .gguf or owner/repo:Q4_K_M."


def finetune(
    model: Annotated[str, typer.Argument(metavar="MODEL", help=_MODEL)],
    records: Annotated[Path, typer.Argument(metavar="DATA.jsonl", help="A chat or a text on each line.")],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", metavar="FOLDER", help="If it has a checkpoint, the job goes on."),
    ],
    rank: Annotated[int, typer.Option(metavar="N", min=1, max=1024, help="LoRA's rank.")] = Settings.rank,
    lora_alpha: Annotated[
        float | None,
        typer.Option(metavar="A", help="The update is scaled by A / rank. By default twice the rank."),
    ] = None,
    target: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME", help="A projection to adapt, such as q_proj. Repeatable. By default, all."
        ),
    ] = None,
    lr: Annotated[
        float, typer.Option(metavar="R", help="The learning rate, which falls to 0.")
    ] = Settings.lr,
    epochs: Annotated[
        int, typer.Option(metavar="N", min=1, help="Passes over the records.")
    ] = Settings.epochs,
    batch_size: Annotated[
        int, typer.Option(metavar="N", min=1, max=1024, help="Records in a step.")
    ] = Settings.batch_size,
    held_out: Annotated[
        float, typer.Option(metavar="SHARE", help="The share of the records that only measures the loss.")
    ] = Settings.held_out,
    seed: Annotated[
        int, typer.Option(metavar="N", min=0, help="For the split, the order and the adapter's start.")
    ] = Settings.seed,
    max_tokens: Annotated[
        int,
        typer.Option(metavar="N", min=2, max=1 << 16, help="The most in a record, and on the GPU at once."),
    ] = Settings.max_tokens,
    gradient_checkpointing: Annotated[
        bool, typer.Option("--gradient-checkpointing", help="Save memory by computing each layer twice.")
    ] = False,
    revision: options.Revision = None,
    weights: options.Weights = None,
    adapter: options.Adapter = None,
    profile: options.Profile = "native",
    library: options.Library = None,
) -> None:
    """Train a LoRA adapter for a language model, and write it as PEFT does."""
    from rushlight.api.device import gpu_of
    from rushlight.tasks.finetune.job import Job

    alpha = 2.0 * rank if lora_alpha is None else lora_alpha
    for name, value in {"--lr": lr, "--lora-alpha": alpha}.items():
        if not 0 < value < math.inf:
            raise InputError(f"{name} must be a positive number, not {value}")
    if not 0 <= held_out < 1:
        raise InputError(f"--held-out must be a share from 0 up to below 1, not {held_out}")
    settings = Settings(
        rank=rank,
        lora_alpha=alpha,
        targets=tuple(target or ()),
        lr=lr,
        epochs=epochs,
        batch_size=batch_size,
        held_out=held_out,
        seed=seed,
        max_tokens=max_tokens,
        gradient_checkpointing=gradient_checkpointing,
    )
    with rushlight.Device(adapter, profile=profile, library=library) as device:
        job = Job(model, records, output, settings, revision, weights)
        try:
            job.run(gpu_of(device), partial(print, flush=True))
        except KeyboardInterrupt:
            if job.path.exists():
                print(f"rushlight: stopped; the same command goes on from {job.path}", file=sys.stderr)
            raise
    print(f"wrote {output}; use it with --lora")
