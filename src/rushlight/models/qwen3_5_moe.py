"""Qwen3.5 with experts, beside which every token goes through a shared expert with a gate of its own."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import ir, nn
from rushlight.checkpoints.gguf_tensors import GgufNames
from rushlight.checkpoints.settings import Settings
from rushlight.ir import Value
from rushlight.models.gguf import EXPERT_NAMES, GgufSettings
from rushlight.models.qwen3_5 import Qwen3_5

_SHARED_NAMES = {
    "model.layers.{}.mlp.shared_expert_gate": "blk.{}.ffn_gate_inp_shexp",
    "model.layers.{}.mlp.shared_expert.gate_proj": "blk.{}.ffn_gate_shexp",
    "model.layers.{}.mlp.shared_expert.up_proj": "blk.{}.ffn_up_shexp",
    "model.layers.{}.mlp.shared_expert.down_proj": "blk.{}.ffn_down_shexp",
}


class Qwen3_5Moe(Qwen3_5):
    title = "Qwen3.5 and 3.6 with experts"
    model_types = ("qwen3_5_moe_text",)
    architectures = ("Qwen3_5MoeForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Qwen3_5.defaults | {
        "num_key_value_heads": 2,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "intermediate_size": 1,  # No layer has a plain MLP.
    }
    gguf_architectures = ("qwen35moe",)

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.experts, self.top_k = nn.read_experts(config, "num_experts")
        self.moe_intermediate_size = config.count("moe_intermediate_size", 512)
        self.shared_intermediate_size = config.count("shared_expert_intermediate_size", 512)

    def mlp(self, layer: nn.Weights, x: Value) -> Value:
        w = layer["mlp"]
        routing = nn.route(nn.router(w["gate"], x, self.experts), self.top_k)
        share = ir.apply("sigmoid", nn.router(w["shared_expert_gate"], x, 1))
        shared = nn.gated_mlp(w["shared_expert"], x, self.shared_intermediate_size)
        return nn.gated_experts(w["experts"], x, routing, self.moe_intermediate_size) + shared * share

    @classmethod
    def config_from_gguf(cls, gguf: GgufSettings) -> dict[str, Any]:
        own = {
            "num_experts": gguf.count("expert_count"),
            "shared_expert_intermediate_size": gguf.count("expert_shared_feed_forward_length"),
        }
        return super().config_from_gguf(gguf) | gguf.experts_config() | own

    def gguf_names(self) -> GgufNames:
        return {**super().gguf_names(), **EXPERT_NAMES, **_SHARED_NAMES}
