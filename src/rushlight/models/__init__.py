"""The families of language models, one to a file, and finding the one that a checkpoint belongs to."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any

from rushlight.checkpoints.fp8 import is_fp8
from rushlight.checkpoints.gguf_files import Gguf
from rushlight.checkpoints.settings import Settings
from rushlight.checkpoints.tensors import ENCODER_TENSORS
from rushlight.core.errors import UnsupportedError
from rushlight.models import (
    gemma2,
    gemma3,
    gemma4,
    gpt_oss,
    granite,
    lfm2,
    lfm2_moe,
    llama,
    ministral3,
    mistral,
    mixtral,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_5_moe,
    qwen3_moe,
    qwen_vl,
    smollm3,
)
from rushlight.models.family import Family
from rushlight.models.gguf import GgufSettings
from rushlight.models.multimodal import is_multimodal, text_config

FAMILIES: tuple[type[Family], ...] = (
    llama.Llama,
    smollm3.SmolLM3,
    mistral.Mistral,
    ministral3.Ministral3,
    mixtral.Mixtral,
    qwen2.Qwen2,
    qwen_vl.Qwen2Vl,
    qwen3.Qwen3,
    qwen_vl.Qwen3Vl,
    qwen3_moe.Qwen3Moe,
    qwen3_5.Qwen3_5,
    qwen3_5_moe.Qwen3_5Moe,
    lfm2.Lfm2,
    lfm2_moe.Lfm2Moe,
    gemma2.Gemma2,
    gemma3.Gemma3,
    gemma4.Gemma4,
    gemma4.Gemma4Unified,
    phi3.Phi3,
    gpt_oss.GptOss,
    granite.Granite,
    granite.Granite4,
)

_QUANTIZED: dict[str, tuple[object, ...]] = {"quantization_config": (), "quantization": ()}


def lacks_family(values: Mapping[str, Any]) -> bool:
    """Whether `config.json` names a model type, and no family is for that or for its text model."""
    model_type = text_config(values).get("model_type")
    return isinstance(model_type, str) and not any(model_type in family.model_types for family in FAMILIES)


def from_config(values: Mapping[str, Any], file: str = "config.json") -> Family:
    family = _text_family(text_config(values, file), file)
    if is_multimodal(values):
        family.ignored_tensors += f"|{ENCODER_TENSORS}"
        logging.getLogger("rushlight").warning(
            "rushlight: only the text model of this checkpoint is loaded, so it takes no images or audio"
        )
    return family


def _text_family(values: Mapping[str, Any], file: str) -> Family:
    model_type, classes = values.get("model_type"), values.get("architectures")
    known = [name for family in FAMILIES for name in family.architectures]
    supported = f"the supported ones are {', '.join(known)}"
    family = next((family for family in FAMILIES if model_type in family.model_types), None)
    if family is None:
        raise UnsupportedError(
            f"the model_type {model_type!r} ({classes or 'no class'}) is not implemented; {supported}"
        )
    if classes and classes not in ([name] for name in known):
        raise UnsupportedError(f"the architecture {classes} is not implemented; {supported}")
    config = Settings(family.defaults | dict(values), file)
    quantization = config.section("quantization_config")
    if quantization.get("quant_method") not in family.quant_methods and not is_fp8(quantization):
        config.require_fixed(
            _QUANTIZED, "; use the model's original bf16, f16 or f32 checkpoint, or a GGUF file"
        )
    return family(config)


def from_gguf(gguf: Gguf) -> Family:
    settings = GgufSettings(gguf)
    for family in FAMILIES:
        if settings.architecture in family.gguf_architectures:
            return from_config(family.config_from_gguf(settings), "its metadata")
    known = ", ".join(name for family in FAMILIES for name in family.gguf_architectures)
    raise UnsupportedError(
        f"the architecture {settings.architecture!r:.60} is not implemented; the supported ones are {known}"
    )
