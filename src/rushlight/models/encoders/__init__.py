"""The families of models that turn whole texts into hidden states, for embedding and reranking."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from rushlight.checkpoints.settings import Settings
from rushlight.core.errors import UnsupportedError
from rushlight.models.encoders import bert, mpnet, qwen3, roberta
from rushlight.models.encoders.encoder import Encoder

ENCODERS: tuple[type[Encoder], ...] = (bert.Bert, roberta.Roberta, mpnet.MPNet, qwen3.Qwen3Encoder)


def from_config(values: Mapping[str, Any]) -> Encoder:
    model_type = values.get("model_type")
    for encoder in ENCODERS:
        if model_type in encoder.model_types:
            config = Settings(encoder.defaults | dict(values), "config.json")
            config.require_fixed({"quantization_config": ()}, "; use the model's bf16, f16 or f32 checkpoint")
            return encoder(config)
    known = ", ".join(name for encoder in ENCODERS for name in encoder.model_types)
    raise UnsupportedError(
        f"the model_type {model_type!r:.60} is not implemented for embedding and reranking; "
        f"the supported ones are {known}"
    )
