"""Granite: Llama with a factor on its embeddings, its scores, each residual branch and its logits."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import ir, nn
from rushlight.checkpoints.settings import Settings
from rushlight.core.errors import UnsupportedError
from rushlight.ir import Value
from rushlight.models.gguf import GgufSettings
from rushlight.models.llama import Llama


class Granite(Llama):
    title = "Granite 3"
    model_types = ("granite",)
    architectures = ("GraniteForCausalLM",)
    gguf_architectures: ClassVar[tuple[str, ...]] = ("granite",)

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.embedding_multiplier = config.number("embedding_multiplier", 1.0)
        self.attention_multiplier = config.number("attention_multiplier", 1.0)
        self.residual_multiplier = config.number("residual_multiplier", 1.0)
        self.logits_scaling = config.number("logits_scaling", 1.0)
        if not self.has_rope(config):
            self.rope = None

    def has_rope(self, config: Settings) -> bool:
        return config.flag("gguf_has_rope", True)

    def logits(self, w: nn.Weights, batch: nn.Batch) -> Value:
        return super().logits(w, batch) * (1 / self.logits_scaling)

    def embed(self, w: nn.Weights, tokens: Value) -> Value:
        return super().embed(w, tokens) * self.embedding_multiplier

    def layer(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        mixed = self.attention(w["self_attn"], self.norm(w["input_layernorm"], x), batch, number)
        x = x + mixed * self.residual_multiplier
        return x + self.mlp(w, self.norm(w["post_attention_layernorm"], x)) * self.residual_multiplier

    def attention(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        q, k, v = self.project(w, x, bias=self.attention_bias)
        mixed = nn.attention(batch, w.name, q, k, v, rope=self.rope, scale=self.attention_multiplier)
        return nn.linear(w["o_proj"], mixed, self.hidden_size, bias=self.attention_bias)

    @classmethod
    def config_from_gguf(cls, gguf: GgufSettings) -> dict[str, Any]:
        """Granite 4.0's files have this architecture too, when every layer is attention."""
        config = super().config_from_gguf(gguf)
        return config | {
            "embedding_multiplier": gguf.get("embedding_scale") or None,
            "attention_multiplier": gguf.get("attention.scale") or config["head_dim"] ** -0.5,
            "residual_multiplier": gguf.get("residual_scale") or None,
            "logits_scaling": gguf.get("logit_scale") or None,
            "gguf_has_rope": gguf.get("rope.scaling.finetuned"),  # llama.cpp gives the key this meaning here.
        }


class Granite4(Granite):
    """The hybrid architecture, where every layer is attention and none has experts."""

    title = "Granite 4.0, without Mamba layers or experts"
    model_types = ("granitemoehybrid",)
    architectures = ("GraniteMoeHybridForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Granite.defaults | {"num_local_experts": 8}
    gguf_architectures = ()

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        config.require_fixed({"num_local_experts": (0,)})
        self.shared_intermediate_size = config.count("shared_intermediate_size", 1024)

    def has_rope(self, config: Settings) -> bool:
        return bool(config.get("position_embedding_type") == "rope")

    def read_windows(self, config: Settings) -> list[int | None]:
        types = config.get("layer_types", config.get("layers_block_type", ["mamba"]))
        if not isinstance(types, list) or any(kind not in ("attention", "full_attention") for kind in types):
            raise UnsupportedError("its layer_types include Mamba layers, which are not implemented")
        return [None] * self.num_hidden_layers

    def mlp(self, layer: nn.Weights, x: Value) -> Value:
        gate, up = nn.linears(layer["shared_mlp.input_linear"], x, [self.shared_intermediate_size] * 2)
        return nn.linear(layer["shared_mlp.output_linear"], ir.silu(gate) * up, self.hidden_size)
