"""Ministral 3 and Devstral 2: Mistral whose queries grow with each original context that a text outruns."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from rushlight import ir, nn
from rushlight.checkpoints.settings import Settings
from rushlight.ir import Value
from rushlight.models.gguf import GgufSettings
from rushlight.models.mistral import Mistral

_BETA = "llama_4_scaling_beta"


class Ministral3(Mistral):
    title = "Ministral 3, Devstral 2"
    model_types = ("ministral3",)
    architectures = ("Ministral3ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 262144,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e6,
            "factor": 16.0,
            "original_max_position_embeddings": 16384,
            "attention_factor": 1.0,
            _BETA: 0.1,
        },
    }
    gguf_architectures = ("mistral3",)

    def __init__(self, config: Settings) -> None:
        given = config.section("rope_scaling") or config.section("rope_parameters")
        super().__init__(config | {"rope_scaling": given | {_BETA: None, "max_position_embeddings": None}})
        rope = Settings(given, f"{config.file}'s rope settings")
        self.beta = rope.number(_BETA) if rope.get(_BETA) else 0.0
        self.original = rope.count("original_max_position_embeddings", self.max_position_embeddings)

    def attention(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        q, k, v = self.project(w, x, bias=False)
        if self.beta and batch.context > self.original:
            growth = 1 + self.beta * np.log1p(np.arange(batch.context) // self.original, dtype=np.float32)
            factors = ir.take(ir.constant(growth), batch.positions, checked=False)
            q = q * ir.reshape(factors, (batch.size, 1, 1))
        mixed = nn.attention(batch, w.name, q, k, v, rope=self.rope, window=self.windows[number])
        return nn.linear(w["o_proj"], mixed, self.hidden_size)

    @classmethod
    def config_from_gguf(cls, gguf: GgufSettings) -> dict[str, Any]:
        config = super().config_from_gguf(gguf)
        config["rope_parameters"][_BETA] = gguf.get("attention.temperature_scale")
        return config
