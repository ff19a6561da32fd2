"""What a model is for, from its settings alone."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Literal

from rushlight.checkpoints.gguf_files import holds_only_gguf, is_gguf
from rushlight.checkpoints.repository import Repository, open_repository
from rushlight.core.errors import FormatError, InputError
from rushlight.formats.files import blaming
from rushlight.models.encoders import ENCODERS
from rushlight.models.encoders.bert import Bert

Name = str | os.PathLike[str]
Kind = Literal["language", "embedder", "reranker", "transcriber"]

_USES: dict[Kind, str] = {
    "language": "a language model; use rushlight.LLM or `rushlight chat`",
    "embedder": "an embedding model; use rushlight.Embedder or `rushlight embed`",
    "reranker": "a classifier or a reranker; use rushlight.Reranker",
    "transcriber": "a speech model; use rushlight.Transcriber or `rushlight transcribe`",
}


def model_kind(model: Name, revision: str | None = None) -> Kind:
    """What is none of the others counts as a language model, whose loader says what is wrong with it."""
    if is_gguf(model) or os.path.isfile(model) or os.fspath(model).endswith(".pte"):  # noqa: PTH113
        return "language"
    with blaming(model):
        repository = open_repository(model, revision)
        config = None if holds_only_gguf(repository) else repository.json("config.json")
        return "language" if config is None else _kind(repository, config)


def open_checkpoint(model: Name, revision: str | None, wanted: Kind) -> tuple[Repository, dict[str, Any]]:
    """Its files and its `config.json`, unless it is plainly of another kind."""
    repository = open_repository(model, revision)
    if (config := repository.json("config.json")) is None:
        raise FormatError("it has no config.json; give a checkpoint as Transformers saves it")
    kind = _kind(repository, config)
    if kind != wanted and (kind != "language" or _is_a(config, "ForCausalLM")):
        raise InputError(f"it is {_USES[kind]}")
    return repository, config


def _kind(repository: Repository, config: Mapping[str, Any]) -> Kind:
    model_type = config.get("model_type")
    if model_type == "whisper":
        return "transcriber"
    if _is_a(config, "ForSequenceClassification"):
        return "reranker"
    only_encodes = any(model_type in encoder.model_types for encoder in ENCODERS if issubclass(encoder, Bert))
    return "embedder" if only_encodes or repository.find("modules.json") else "language"


def _is_a(config: Mapping[str, Any], ending: str) -> bool:
    classes = config.get("architectures")
    return isinstance(classes, list) and any(str(name).endswith(ending) for name in classes)
