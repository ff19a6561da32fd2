"""Gemma 4: Gemma 3 with plain gains, normed values, and wider heads in its full layers.

E2B and E4B give each layer an embedding of its own, and their later layers reuse earlier keys and values. The
larger models make keys and values with one projection, and one of them adds experts beside each MLP.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from rushlight import ir, nn
from rushlight.checkpoints.gguf_tensors import GgufNames
from rushlight.checkpoints.settings import Settings
from rushlight.core.errors import FormatError
from rushlight.ir import Value
from rushlight.models.gemma2 import GEMMA_NAMES
from rushlight.models.gemma3 import Gemma3, read_layer_rope
from rushlight.models.gguf import GgufSettings
from rushlight.models.llama import LARGEST

_NAMES = GEMMA_NAMES | {
    "model.embed_tokens_per_layer": "per_layer_token_embd",
    "model.per_layer_model_projection": "per_layer_model_proj",
    "model.per_layer_projection_norm": "per_layer_proj_norm",
    "model.layers.{}.per_layer_input_gate": "blk.{}.inp_gate",
    "model.layers.{}.per_layer_projection": "blk.{}.proj",
    "model.layers.{}.post_per_layer_input_norm": "blk.{}.post_norm",
    "model.layers.{}.layer_scalar": "blk.{}.layer_output_scale.weight",
    "model.layers.{}.router.proj": "blk.{}.ffn_gate_inp",
    "model.layers.{}.router.scale": "blk.{}.ffn_gate_inp.scale",
    "model.layers.{}.router.per_expert_scale": "blk.{}.ffn_down_exps.scale",
    "model.layers.{}.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps",
    "model.layers.{}.experts.gate_proj": "blk.{}.ffn_gate_exps",
    "model.layers.{}.experts.up_proj": "blk.{}.ffn_up_exps",
    "model.layers.{}.experts.down_proj": "blk.{}.ffn_down_exps",
    "model.layers.{}.pre_feedforward_layernorm_2": "blk.{}.pre_ffw_norm_2",
    "model.layers.{}.post_feedforward_layernorm_1": "blk.{}.post_ffw_norm_1",
    "model.layers.{}.post_feedforward_layernorm_2": "blk.{}.post_ffw_norm_2",
}


@dataclass(frozen=True)
class _Layer:
    head_dim: int
    num_key_value_heads: int
    intermediate_size: int
    rope: nn.Rope
    source: int | None
    """The earlier layer whose keys and values it reuses."""


class Gemma4(Gemma3):
    title = "Gemma 4: E2B, E4B, dense and with experts"
    model_types = ("gemma4_text",)
    architectures = ("Gemma4ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Gemma3.defaults | {
        "vocab_size": 262144,
        "sliding_window": 512,
        "global_head_dim": 512,
        "hidden_size_per_layer_input": 256,
        "vocab_size_per_layer_input": 262144,
        "rope_parameters": {"full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}},
    }
    fixed: ClassVar[dict[str, tuple[object, ...]]] = {
        name: values for name, values in Gemma3.fixed.items() if name != "per_layer_config"
    }
    gguf_architectures: ClassVar[tuple[str, ...]] = ("gemma4",)

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        layers = self.num_hidden_layers
        self.windows[-1] = None  # As in Transformers, whatever `layer_types` says.
        self.first_shared = layers - config.count("num_kv_shared_layers", 0, least=0, most=layers - 1)
        self.attention_k_eq_v = config.flag("attention_k_eq_v")
        self.layers = [self._read_layer(config, number) for number in range(layers)]
        if any(x.head_dim != self.layers[x.source].head_dim for x in self.layers if x.source is not None):
            raise FormatError("layers that share keys and values must have the same head_dim")
        # Published files hold these layers' weights for keys and values, though nothing reads them.
        for number in range(self.first_shared, layers):
            self.ignored_tensors += rf"|(model\.layers|blk)\.{number}\.(self_attn\.|attn_)[kv][._].*"
        self.per_layer_size = config.count("hidden_size_per_layer_input", 0, least=0)
        if self.per_layer_size:
            self.per_layer_rows = config.count("vocab_size_per_layer_input", least=self.vocab_size)
        self.has_experts = config.flag("enable_moe_block")
        if self.has_experts:
            self.experts, self.top_k = nn.read_experts(config, "num_experts", "top_k_experts")
            self.moe_intermediate_size = config.count("moe_intermediate_size")

    def _read_layer(self, config: Settings, number: int) -> _Layer:
        """Transformers first gave the full layers' sizes once, and now lists them for each layer."""
        slides, is_shared = bool(self.windows[number]), number >= self.first_shared
        head_dim, key_heads = self.head_dim, self.num_key_value_heads
        if not slides and config.get("per_layer_config") is None:
            head_dim = config.count("global_head_dim")
            if self.attention_k_eq_v:
                key_heads = config.count("num_global_key_value_heads", key_heads)
        own = config.of_layer(number, "head_dim", "num_key_value_heads", "intermediate_size")
        head_dim = own.count("head_dim", head_dim, most=LARGEST)
        key_heads = own.count("num_key_value_heads", key_heads)
        self.check_heads(key_heads, head_dim)
        width = own.count("intermediate_size", self.intermediate_size)
        width *= 2 if is_shared and config.flag("use_double_wide_mlp") else 1
        alike = [n for n in range(self.first_shared) if self.windows[n] == self.windows[number]]
        if not alike:
            raise FormatError(f"num_kv_shared_layers leaves layer {number} with no earlier layer of its type")
        rope = read_layer_rope(config, head_dim, slides=slides)
        return _Layer(head_dim, key_heads, width, rope, alike[-1] if is_shared else None)

    def read_rope(self, config: Settings) -> None:
        """Each layer has its own."""

    def logits(self, w: nn.Weights, batch: nn.Batch) -> Value:
        """Layers that cache nothing work only on the rows that are wanted, which saves much of a prefill."""
        x = self.embed(w["model.embed_tokens"], batch.tokens)
        inputs = self.per_layer_inputs(w["model"], batch.tokens, x) if self.per_layer_size else None
        for number, layer in enumerate(w["model.layers"].each(self.num_hidden_layers)):
            x = self.layer(layer, batch.wanted(x) if number == self.first_shared else x, batch, number)
            if inputs:
                gate = ir.gelu_tanh(nn.linear(layer["per_layer_input_gate"], x, self.per_layer_size))
                gated = gate * self.input_of_layer(inputs, batch, number)
                added = nn.linear(layer["per_layer_projection"], gated, self.hidden_size)
                x = x + self.norm(layer["post_per_layer_input_norm"], added)
            x = x * layer.array("layer_scalar", 1) if "layer_scalar" in layer else x
        return self.head(w, x if self.first_shared < self.num_hidden_layers else batch.wanted(x))

    def per_layer_inputs(self, w: nn.Weights, tokens: Value, x: Value) -> Value:
        """`[T * layers, per_layer_size]`"""
        size, width = self.per_layer_size, self.num_hidden_layers * self.per_layer_size
        own = nn.embedding(w["embed_tokens_per_layer"], tokens, self.per_layer_rows, width) * size**0.5
        projected = nn.linear(w["per_layer_model_projection"], x, width) * self.hidden_size**-0.5
        normed = self.norm(w["per_layer_projection_norm"], nn.heads(projected, size))
        return ir.as_rows((normed + nn.heads(own, size)) * math.sqrt(0.5))

    def input_of_layer(self, inputs: Value, batch: nn.Batch, number: int) -> Value:
        """Its rows are looked up, since a slice's offset would give each layer shaders of its own."""
        rows = np.arange(batch.layout.chunk, dtype=np.int32) * self.num_hidden_layers + number
        own = ir.narrow(ir.constant(rows), 0, 0, batch.size)
        return ir.take(inputs, own if number < self.first_shared else batch.wanted(own), checked=False)

    def attention(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        layer, window = self.layers[number], self.windows[number]
        size, rope = layer.head_dim, layer.rope

        def project(name: str, heads: int) -> Value:
            return nn.heads(nn.linear(w[name], x, heads * size, bias=self.attention_bias), size)

        q = project("q_proj", self.num_attention_heads)
        if layer.source is None:
            k = project("k_proj", layer.num_key_value_heads)
            v = k if self.attention_k_eq_v and not window else project("v_proj", layer.num_key_value_heads)
            norm = nn.gain(w["q_norm"], size), nn.gain(w["k_norm"], size), self.rms_norm_eps
            mixed = nn.attention(
                batch, w.name, q, k, v, rope=rope, qk_norm=norm, norms_values=True, scale=1.0, window=window
            )
        else:
            source, q = f"model.layers.{layer.source}.self_attn", self.norm(w["q_norm"], q)
            mixed = nn.shared_attention(batch, source, q, rope=rope, scale=1.0, window=window)
        return nn.linear(w["o_proj"], mixed, self.hidden_size, bias=self.attention_bias)

    def feed_forward(self, w: nn.Weights, x: Value, number: int) -> Value:
        normed = self.norm(w["pre_feedforward_layernorm"], x)
        dense = nn.gated_mlp(w["mlp"], normed, self.layers[number].intermediate_size, activation=ir.gelu_tanh)
        if not self.has_experts:
            return dense
        sparse = self.norm(w["post_feedforward_layernorm_2"], self.mixture(w, x))
        return self.norm(w["post_feedforward_layernorm_1"], dense) + sparse

    def mixture(self, w: nn.Weights, x: Value) -> Value:
        gain = w.array("router.scale", self.hidden_size) * self.hidden_size**-0.5
        scores = nn.router(w["router.proj"], ir.norm(x, gain, self.rms_norm_eps), self.experts)
        routing = nn.route(scores, self.top_k)
        scales = ir.take(w.array("router.per_expert_scale", self.experts), routing.chosen, checked=False)
        routing = replace(routing, weights=routing.weights * scales)
        normed = self.norm(w["pre_feedforward_layernorm_2"], x)
        return nn.gated_experts(w["experts"], normed, routing, self.moe_intermediate_size, "gelu_tanh")

    def norm(self, w: nn.Weights, x: Value) -> Value:
        return nn.rms_norm(w, x, self.rms_norm_eps)

    @classmethod
    def config_from_gguf(cls, gguf: GgufSettings) -> dict[str, Any]:
        """The file's divisors stand for the proportional rope, by all but stopping the channels that rest."""
        config = gguf.decoder_config(by_layer=True) | gguf.windows_config()
        local_dim, types = gguf.count("attention.key_length_swa"), config["layer_types"] or []
        gguf.require_fixed({"rope.dimension_count_swa": (local_dim,)})
        for layer, kind in zip(config["per_layer_config"].values(), types, strict=False):
            layer["head_dim"] = local_dim if kind == "sliding_attention" else config["head_dim"]
        first_full = types.index("full_attention") if "full_attention" in types else 0
        return config | {
            "model_type": "gemma4_text",
            "rope_parameters": {"full_attention": config["rope_parameters"]},
            "rope_local_base_freq": gguf.get("rope.freq_base_swa"),
            "final_logit_softcapping": gguf.get("final_logit_softcapping") or None,
            "num_kv_shared_layers": gguf.get("attention.shared_kv_layers"),
            "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in gguf.tensors,
            "hidden_size_per_layer_input": gguf.get("embedding_length_per_layer_input"),
            "vocab_size_per_layer_input": config["vocab_size"],
            "enable_moe_block": "blk.0.ffn_gate_inp.weight" in gguf.tensors,
            "num_experts": gguf.get("expert_count"),
            "top_k_experts": gguf.get("expert_used_count"),
            "moe_intermediate_size": gguf.get("expert_feed_forward_length"),
        }

    def gguf_names(self) -> GgufNames:
        return _NAMES


class Gemma4Unified(Gemma4):
    """Its text model never has embeddings for each layer. Its GGUF files call themselves Gemma 4."""

    title = "Gemma 4 Unified"
    model_types = ("gemma4_unified_text",)
    architectures = ("Gemma4UnifiedForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Gemma4.defaults | {
        "max_position_embeddings": 262144,
        "sliding_window": 1024,
        "hidden_size_per_layer_input": 0,
    }
    gguf_architectures = ()
