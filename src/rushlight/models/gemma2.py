"""Gemma 2: a norm on each side of each branch, GeGLU, capped scores, and a window in every other layer."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import ir, nn
from rushlight.checkpoints.gguf_tensors import GgufNames, plus_one
from rushlight.checkpoints.settings import Settings
from rushlight.ir import Value
from rushlight.models.gguf import DECODER_NAMES, GgufSettings
from rushlight.models.llama import Llama

GEMMA_NAMES = DECODER_NAMES | {
    "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
    "model.layers.{}.pre_feedforward_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.post_feedforward_layernorm": "blk.{}.post_ffw_norm",
}


class Gemma2(Llama):
    title = "Gemma 2"
    model_types: ClassVar[tuple[str, ...]] = ("gemma2",)
    architectures: ClassVar[tuple[str, ...]] = ("Gemma2ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 8192,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "sliding_window_pattern": 2,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    fixed: ClassVar[dict[str, tuple[object, ...]]] = {
        "hidden_activation": ("gelu_pytorch_tanh", "gelu_new"),
        "use_bidirectional_attention": (False, "vision"),
        "is_causal": (True,),
        "per_layer_config": ({},),
    }
    gguf_architectures: ClassVar[tuple[str, ...]] = ("gemma2",)
    layers_of_27b: ClassVar[int] = 46

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.scale = config.number("query_pre_attn_scalar", 256) ** -0.5
        self.attn_logit_softcapping = config.optional_number("attn_logit_softcapping")
        self.final_logit_softcapping = config.optional_number("final_logit_softcapping")

    def read_windows(self, config: Settings) -> list[int | None]:
        window = config.optional_count("sliding_window")
        if config.get("layer_types") is not None:
            return self.windows_by_type(config, window)
        period = config.count("sliding_window_pattern")
        return [window if (layer + 1) % period else None for layer in range(self.num_hidden_layers)]

    def embed(self, w: nn.Weights, tokens: Value) -> Value:
        return super().embed(w, tokens) * float(self.hidden_size**0.5)

    def head(self, w: nn.Weights, x: Value) -> Value:
        logits, cap = super().head(w, x), self.final_logit_softcapping
        return logits if cap is None else ir.apply("tanh", logits * (1 / cap)) * cap

    def layer(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        mixed = self.attention(w["self_attn"], self.norm(w["input_layernorm"], x), batch, number)
        x = x + self.norm(w["post_attention_layernorm"], mixed)
        return x + self.norm(w["post_feedforward_layernorm"], self.feed_forward(w, x, number))

    def attention(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        q, k, v = self.project(w, x, bias=self.attention_bias)
        window, cap = self.windows[number], self.attn_logit_softcapping
        mixed = nn.attention(
            batch, w.name, q, k, v, rope=self.rope, scale=self.scale, window=window, softcap=cap
        )
        return nn.linear(w["o_proj"], mixed, self.hidden_size, bias=self.attention_bias)

    def feed_forward(self, w: nn.Weights, x: Value, number: int) -> Value:
        x = self.norm(w["pre_feedforward_layernorm"], x)
        return nn.gated_mlp(w["mlp"], x, self.intermediate_size, activation=ir.gelu_tanh)

    def norm(self, w: nn.Weights, x: Value) -> Value:
        return nn.rms_norm(w, x, self.rms_norm_eps, plus_one=True)

    @classmethod
    def config_from_gguf(cls, gguf: GgufSettings) -> dict[str, Any]:
        config = super().config_from_gguf(gguf) | gguf.windows_config()
        # No key gives the scale of the scores, so the one model that differs is known by its depth.
        is_27b = config["num_hidden_layers"] == cls.layers_of_27b
        width = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
        caps = {
            name: gguf.get(name) or None for name in ("attn_logit_softcapping", "final_logit_softcapping")
        }
        return config | caps | {"query_pre_attn_scalar": width}

    def gguf_names(self) -> GgufNames:
        return {ours: plus_one(name) if ours.endswith("norm") else name for ours, name in GEMMA_NAMES.items()}
