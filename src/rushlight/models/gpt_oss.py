"""gpt-oss: experts with biases and a clamped SwiGLU, attention sinks, and a window in every other layer."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import ir, nn
from rushlight.checkpoints.gguf_tensors import GgufNames
from rushlight.checkpoints.settings import Settings
from rushlight.ir import Value
from rushlight.models.gguf import DECODER_NAMES, EXPERT_NAMES, GgufSettings
from rushlight.models.llama import Llama


class GptOss(Llama):
    title = "gpt-oss"
    model_types = ("gpt_oss",)
    architectures = ("GptOssForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "head_dim": 64,
        "attention_bias": True,
        "rms_norm_eps": 1e-5,
        "sliding_window": 128,
        "rope_theta": 150000.0,
        "rope_parameters": {
            "rope_type": "yarn",
            "factor": 32.0,
            "truncate": False,
            "original_max_position_embeddings": 4096,
        },
        "num_local_experts": 128,
        "num_experts_per_tok": 4,
    }
    gguf_architectures = ("gpt-oss",)
    quant_methods = ("mxfp4",)

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.experts, self.top_k = nn.read_experts(config, "num_local_experts")
        self.alpha, self.limit = config.number("swiglu_alpha", 1.702), config.number("swiglu_limit", 7.0)

    def read_windows(self, config: Settings) -> list[int | None]:
        window = config.optional_count("sliding_window")
        if config.get("layer_types") is None:
            return [None if layer % 2 else window for layer in range(self.num_hidden_layers)]
        return self.windows_by_type(config, window)

    def attention(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        q, k, v = self.project(w, x, bias=self.attention_bias)
        sinks = w.array("sinks", self.num_attention_heads)
        mixed = nn.attention(batch, w.name, q, k, v, rope=self.rope, window=self.windows[number], sinks=sinks)
        return nn.linear(w["o_proj"], mixed, self.hidden_size, bias=self.attention_bias)

    def mlp(self, layer: nn.Weights, x: Value) -> Value:
        routing = nn.route(nn.router(layer["mlp.router"], x, self.experts, bias=True), self.top_k)
        w, rows = layer["mlp.experts"], routing.dispatch(x)

        def capped(name: str) -> Value:
            y = nn.expert_linear(w[name], rows, routing, self.intermediate_size, bias=True)
            return ir.apply("minimum", y, self.limit)

        gate, up = capped("gate_proj"), capped("up_proj")
        hidden = gate * ir.apply("sigmoid", gate * self.alpha) * (ir.apply("maximum", up, -self.limit) + 1)
        return routing.combine(nn.expert_linear(w["down_proj"], hidden, routing, self.hidden_size, bias=True))

    @classmethod
    def config_from_gguf(cls, gguf: GgufSettings) -> dict[str, Any]:
        config = gguf.decoder_config() | gguf.experts_config()
        if config["rope_parameters"].get("rope_type") == "yarn":  # GGUF has no key for this.
            config["rope_parameters"]["truncate"] = False
        return config | {
            "model_type": "gpt_oss",
            "intermediate_size": config["moe_intermediate_size"],
            "sliding_window": gguf.count("attention.sliding_window"),
        }

    def gguf_names(self) -> GgufNames:
        return {
            **DECODER_NAMES,
            **EXPERT_NAMES,
            "model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm",
            "model.layers.{}.self_attn.sinks": "blk.{}.attn_sinks.weight",
            "model.layers.{}.mlp.router": "blk.{}.ffn_gate_inp",
        }
