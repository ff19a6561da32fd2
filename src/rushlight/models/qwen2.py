"""Qwen2 and Qwen2.5: Llama with biases on q, k and v, and windows that may start at a later layer."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import nn
from rushlight.checkpoints.gguf_tensors import GgufNames
from rushlight.checkpoints.settings import Settings
from rushlight.ir import Value
from rushlight.models.gguf import DECODER_NAMES
from rushlight.models.llama import Llama


class Qwen2(Llama):
    title = "Qwen2, Qwen2.5"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2",)
    architectures: ClassVar[tuple[str, ...]] = ("Qwen2ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
    }
    gguf_architectures: ClassVar[tuple[str, ...]] = ("qwen2",)

    def read_windows(self, config: Settings) -> list[int | None]:
        window = config.optional_count("sliding_window") if config.flag("use_sliding_window") else None
        return self.windows_by_type(config, window, first=config.count("max_window_layers", 28, least=0))

    def attention(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        q, k, v = self.project(w, x, bias=True)
        mixed = nn.attention(batch, w.name, q, k, v, rope=self.rope, window=self.windows[number])
        return nn.linear(w["o_proj"], mixed, self.hidden_size)

    def gguf_names(self) -> GgufNames:
        return DECODER_NAMES
