"""Qwen3 with experts, as in Qwen3 30B-A3B and Qwen3-Coder. Some layers may keep a plain MLP."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import nn
from rushlight.checkpoints.gguf_tensors import GgufNames
from rushlight.checkpoints.settings import Settings
from rushlight.ir import Value
from rushlight.models.gguf import DECODER_NAMES, EXPERT_NAMES, GgufSettings
from rushlight.models.qwen3 import Qwen3


class Qwen3Moe(Qwen3):
    title = "Qwen3 with experts, Qwen3-Coder"
    model_types = ("qwen3_moe", "qwen3_vl_moe_text")
    architectures = ("Qwen3MoeForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "sliding_window": 4096,
        "num_experts": 128,
        "num_experts_per_tok": 8,
    }
    gguf_architectures = ("qwen3moe", "qwen3vlmoe")

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        count = "num_local_experts" if config.get("num_local_experts") else "num_experts"
        self.experts, self.top_k = nn.read_experts(config, count)
        self.moe_intermediate_size = config.count("moe_intermediate_size", 768)
        self.norm_topk_prob = config.flag("norm_topk_prob") or config.get("model_type") != "qwen3_moe"

    def read_windows(self, config: Settings) -> list[int | None]:
        window = config.optional_count("sliding_window") if config.flag("use_sliding_window") else None
        return [window] * self.num_hidden_layers

    def mlp(self, layer: nn.Weights, x: Value) -> Value:
        if "mlp.gate.weight" not in layer:
            return super().mlp(layer, x)
        scores = nn.router(layer["mlp.gate"], x, self.experts)
        routing = nn.route(scores, self.top_k, renormalize=self.norm_topk_prob)
        return nn.gated_experts(layer["mlp.experts"], x, routing, self.moe_intermediate_size)

    @classmethod
    def config_from_gguf(cls, gguf: GgufSettings) -> dict[str, Any]:
        settings = {"model_type": "qwen3_moe", "norm_topk_prob": True}
        return gguf.decoder_config() | gguf.experts_config() | settings

    def gguf_names(self) -> GgufNames:
        return DECODER_NAMES | EXPERT_NAMES
