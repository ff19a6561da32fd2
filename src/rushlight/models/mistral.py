"""Mistral: Llama whose attention may slide. Its GGUF files call themselves Llama."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight.checkpoints.settings import Settings
from rushlight.models.llama import Llama


class Mistral(Llama):
    title = "Mistral"
    model_types: ClassVar[tuple[str, ...]] = ("mistral",)
    architectures: ClassVar[tuple[str, ...]] = ("MistralForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    }
    gguf_architectures: ClassVar[tuple[str, ...]] = ()

    def read_windows(self, config: Settings) -> list[int | None]:
        return self.windows_by_type(config, config.optional_count("sliding_window"))
