"""Phi-3 and Phi-4: Mistral with its projections stored together, and a rope that may cover part of a head."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import ir, nn
from rushlight.checkpoints.gguf_tensors import GgufNames
from rushlight.checkpoints.settings import Settings
from rushlight.ir import Value
from rushlight.models.gguf import DECODER_NAMES, GgufSettings
from rushlight.models.mistral import Mistral


class Phi3(Mistral):
    title = "Phi-3, Phi-3.5, Phi-4, Phi-4-mini"
    model_types = ("phi3",)
    architectures = ("Phi3ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
    }
    gguf_architectures = ("phi3",)

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        # A longer context changes the rope for short texts too, so only the caller may choose one.
        if self.rope and self.rope.longest_context:
            self.max_position_embeddings = self.rope.longest_context

    def read_rope(self, config: Settings) -> nn.Rope:
        if (old := config.section("rope_scaling")).get("type") == "yarn":  # Its first name for longrope.
            config |= {"rope_scaling": old | {"type": "longrope"}}
        return nn.read_rope(config, self.head_dim, partial=True)

    def project(self, w: nn.Weights, x: Value, *, bias: bool) -> list[Value]:
        counts = self.num_attention_heads, self.num_key_value_heads, self.num_key_value_heads
        projections = nn.linears(w["qkv_proj"], x, [count * self.head_dim for count in counts], bias=bias)
        return [nn.heads(y, self.head_dim) for y in projections]

    def mlp(self, layer: nn.Weights, x: Value) -> Value:
        gate, up = nn.linears(layer["mlp.gate_up_proj"], x, [self.intermediate_size] * 2)
        return nn.linear(layer["mlp.down_proj"], ir.silu(gate) * up, self.hidden_size)

    @classmethod
    def config_from_gguf(cls, gguf: GgufSettings) -> dict[str, Any]:
        original = {"original_max_position_embeddings": gguf.get("rope.scaling.original_context_length")}
        return super().config_from_gguf(gguf) | gguf.windows_config() | original

    def gguf_names(self) -> GgufNames:
        return DECODER_NAMES | {
            "model.layers.{}.self_attn.qkv_proj": "blk.{}.attn_qkv",
            "model.layers.{}.mlp.gate_up_proj": "blk.{}.ffn_up",
        }
