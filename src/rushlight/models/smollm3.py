"""SmolLM3: Llama in which every fourth layer has no rope."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import nn
from rushlight.checkpoints.settings import Settings
from rushlight.core.errors import FormatError
from rushlight.ir import Value
from rushlight.models.llama import Llama


class SmolLM3(Llama):
    title = "SmolLM3"
    model_types = ("smollm3",)
    architectures = ("SmolLM3ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
    }
    fixed: ClassVar[dict[str, tuple[object, ...]]] = Llama.fixed | {"use_sliding_window": (False,)}
    gguf_architectures = ("smollm3",)

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        layers, interval = self.num_hidden_layers, config.count("no_rope_layer_interval", 4)
        # Despite its name, the list has a 1 for each layer that does have rope.
        self.has_rope = config.get("no_rope_layers", [(layer + 1) % interval for layer in range(layers)])
        if not isinstance(self.has_rope, list) or len(self.has_rope) < layers:
            raise FormatError(f"no_rope_layers must have an entry for each of the {layers} layers")

    def attention(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        q, k, v = self.project(w, x, bias=self.attention_bias)
        mixed = nn.attention(batch, w.name, q, k, v, rope=self.rope if self.has_rope[number] else None)
        return nn.linear(w["o_proj"], mixed, self.hidden_size, bias=self.attention_bias)
