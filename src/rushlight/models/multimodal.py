"""The text model within a checkpoint that also takes images or audio."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from rushlight.checkpoints.settings import Settings
from rushlight.core.errors import UnsupportedError


class Wrapper(NamedTuple):
    architecture: str
    text_types: tuple[str, ...]
    """The `model_type`s that its text model has. The first is assumed if that does not say."""
    ties_embeddings: bool = False
    """What Transformers assumes where `config.json` is silent."""


# By `model_type`: those that, given text alone, compute just what their text model does.
WRAPPERS = {
    "gemma3": Wrapper("Gemma3ForConditionalGeneration", ("gemma3_text",), ties_embeddings=True),
    "gemma4": Wrapper("Gemma4ForConditionalGeneration", ("gemma4_text",), ties_embeddings=True),
    "gemma4_unified": Wrapper(
        "Gemma4UnifiedForConditionalGeneration", ("gemma4_unified_text",), ties_embeddings=True
    ),
    "lfm2_vl": Wrapper("Lfm2VlForConditionalGeneration", ("lfm2",), ties_embeddings=True),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", ("mistral", "ministral3"), ties_embeddings=True),
    "qwen2_vl": Wrapper("Qwen2VLForConditionalGeneration", ("qwen2_vl_text",)),
    "qwen2_5_vl": Wrapper("Qwen2_5_VLForConditionalGeneration", ("qwen2_5_vl_text",)),
    "qwen3_vl": Wrapper("Qwen3VLForConditionalGeneration", ("qwen3_vl_text",)),
    "qwen3_vl_moe": Wrapper("Qwen3VLMoeForConditionalGeneration", ("qwen3_vl_moe_text",)),
    "qwen3_5": Wrapper("Qwen3_5ForConditionalGeneration", ("qwen3_5_text",)),
    "qwen3_5_moe": Wrapper("Qwen3_5MoeForConditionalGeneration", ("qwen3_5_moe_text",)),
}


def is_multimodal(values: Mapping[str, Any]) -> bool:
    return isinstance(model_type := values.get("model_type"), str) and model_type in WRAPPERS


def text_config(values: Mapping[str, Any], file: str = "config.json") -> dict[str, Any]:
    """The `config.json` that the text model would have by itself."""
    if not is_multimodal(values):
        return dict(values)
    whole, wrapper = Settings(values, file), WRAPPERS[values["model_type"]]
    if (classes := whole.get("architectures")) and classes != [wrapper.architecture]:
        raise UnsupportedError(f"the architecture {classes} is not implemented; {wrapper.architecture} is")
    # Older checkpoints keep the text model's settings at the top.
    text = whole.section("text_config") or dict(values)
    is_named = text.get("model_type") not in (None, values["model_type"])
    is_tied = whole.flag("tie_word_embeddings", wrapper.ties_embeddings) or text.get("tie_word_embeddings")
    return text | {
        "model_type": text["model_type"] if is_named else wrapper.text_types[0],
        "architectures": None,
        "tie_word_embeddings": bool(is_tied),
        **{name: values[name] for name in ("quantization_config", "quantization") if name in values},
    }
