"""Bundling an embedder with its search page, and Whisper with its page for transcribing."""

from __future__ import annotations

import json
import os
from functools import partial
from typing import Any

from tokenizers import Tokenizer

from rushlight.api.bundle import bundle_plans
from rushlight.llm.npm import library_files
from rushlight.nn.log_mel import SAMPLE_RATE
from rushlight.nn.texts import SHORTEST
from rushlight.plan.schema import Planner
from rushlight.tasks import transcribe
from rushlight.tasks.embed import read_embedder
from rushlight.tasks.kinds import Name
from rushlight.tasks.speech_model import TICK, SpeechModel
from rushlight.tasks.speech_tokens import Rule

Folder = str | os.PathLike[str]

# It halves the download.
_WEIGHTS = "f16"
# A phone has little memory to spare for a batch.
_TOKENS_IN_A_BATCH = 2048


def bundle_embedder(
    name: Name,
    folder: Folder,
    *,
    revision: str | None,
    weights: str | None,
    precision: str,
    max_seq_length: int | None,
) -> None:
    model, modules, prompts = read_embedder(name, revision, weights or _WEIGHTS, precision, max_seq_length)
    settings = {
        "name": model.name,
        "max_seq_length": model.max_seq_length,
        "shortest": SHORTEST,
        "before": model.tokenizer.before,
        "after": model.tokenizer.after,
        "prompts": prompts.by_name,
        "default_prompt_name": prompts.default_name,
        "include_prompt": modules.include_prompt,
        "truncate_dim": modules.truncate_dim,
        "normalizes": modules.normalizes,
    }
    _bundle(
        partial(model.compile, tokens=_TOKENS_IN_A_BATCH), folder, "embed", settings, model.tokenizer.backend
    )


def bundle_transcriber(
    name: Name, folder: Folder, *, revision: str | None, weights: str | None, precision: str
) -> None:
    model = SpeechModel(name, revision, weights or _WEIGHTS, precision)
    settings = {
        "name": model.name,
        "sample_rate": SAMPLE_RATE,
        "tick": TICK,
        "window": model.window,
        "context": model.context,
        "tokens": {name: value for name, value in vars(model.tokens).items() if not name.startswith("_")},
        "rules": {rule.name.lower(): rule.value for rule in Rule},
        "silence": transcribe.SILENCE,
        "no_speech_prob": transcribe.NO_SPEECH_PROB,
        "low_logprob": transcribe.LOW_LOGPROB,
    }
    _bundle(model.compile, folder, "transcribe", settings, model.tokenizer.backend)


def _bundle(
    compile_for: Planner, folder: Folder, page: str, settings: dict[str, Any], tokenizer: Tokenizer
) -> None:
    """A page's settings travel with the script that reads them, so they need no version."""
    files = {
        f"{page}.json": json.dumps(settings, indent=2).encode(),
        "tokenizer.json": tokenizer.to_str().encode(),
        **{path: data for path, data in library_files().items() if "tokenizers" in path},
    }
    bundle_plans(compile_for, folder, page, files)
