"""LFM2: most layers are a gated short convolution, and the rest are Qwen3's attention."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import ir, nn
from rushlight.checkpoints.gguf_tensors import GgufNames
from rushlight.checkpoints.settings import Settings
from rushlight.core.errors import FormatError
from rushlight.ir import Value
from rushlight.models.gguf import DECODER_NAMES, GgufSettings
from rushlight.models.llama import Llama

_CONV, _FULL = "conv", "full_attention"

_GGUF_LAYER = {
    "operator_norm": "attn_norm",
    "self_attn.q_layernorm": "attn_q_norm",
    "self_attn.k_layernorm": "attn_k_norm",
    "self_attn.out_proj": "attn_output",
    "conv.in_proj": "shortconv.in_proj",
    "conv.conv": "shortconv.conv",
    "conv.out_proj": "shortconv.out_proj",
    "ffn_norm": "ffn_norm",
    "feed_forward.w1": "ffn_gate",
    "feed_forward.w3": "ffn_up",
    "feed_forward.w2": "ffn_down",
}


class Lfm2(Llama):
    title = "LFM2, LFM2.5"
    model_types = ("lfm2",)
    architectures = ("Lfm2ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 128000,
        "intermediate_size": 12288,
        "num_key_value_heads": 8,
        "tie_word_embeddings": True,
        "rope_theta": 1e6,
        "block_ffn_dim_multiplier": 1.0,
    }
    gguf_architectures = ("lfm2",)

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.rms_norm_eps = config.number("norm_eps", 1e-5)
        self.tie_word_embeddings = config.flag("tie_embedding", self.tie_word_embeddings)
        self.intermediate_size = self.read_intermediate_size(config)
        self.conv_width, self.conv_bias = config.count("conv_L_cache", 3), config.flag("conv_bias")
        layers = range(self.num_hidden_layers)
        if not isinstance(attending := config.get("full_attn_idxs", layers), list | range):
            raise FormatError(f"full_attn_idxs in {config.file} must be a list, not {attending!r:.80}")
        usual = [_FULL if number in attending else _CONV for number in layers]
        self.layer_types = self.read_layer_types(config, [_CONV, _FULL]) or usual

    def read_intermediate_size(self, config: Settings) -> int:
        size = config.count("block_ff_dim", self.intermediate_size)
        if not config.flag("block_auto_adjust_ff_dim", True):
            return size
        if config.get("block_ffn_dim_multiplier") is None:
            return 2 * size // 3
        multiple = config.count("block_multiple_of", 256)
        return -(-int(config.number("block_ffn_dim_multiplier") * (2 * size // 3)) // multiple) * multiple

    def read_windows(self, config: Settings) -> list[int | None]:
        config.require_fixed({"sliding_window": (0,)})
        return []

    def logits(self, w: nn.Weights, batch: nn.Batch) -> Value:
        x = self.embed(w["model.embed_tokens"], batch.tokens)
        for number, layer in enumerate(w["model.layers"].each(self.num_hidden_layers)):
            normed = self.norm(layer["operator_norm"], x)
            if self.layer_types[number] == _CONV:
                x = x + self.convolution(layer["conv"], normed, batch)
            else:
                x = x + self.attention(layer["self_attn"], normed, batch, number)
            x = x + self.feed_forward(layer["feed_forward"], self.norm(layer["ffn_norm"], x), number)
        x = self.norm(w["model.embedding_norm"], batch.wanted(x))
        tied_to = w["model.embed_tokens"] if self.tie_word_embeddings else None
        return nn.lm_head(w["lm_head"], x, self.vocab_size, tied_to)

    def convolution(self, w: nn.Weights, x: Value, batch: nn.Batch) -> Value:
        size, bias = self.hidden_size, self.conv_bias
        projected = nn.linear(w["in_proj"], x, 3 * size, bias=bias)
        before, after, x = (ir.narrow(projected, 1, part * size, size) for part in range(3))
        mixed = nn.short_convolution(w["conv"], batch, before * x, self.conv_width, bias=bias, gate=after)
        return nn.linear(w["out_proj"], mixed, size, bias=bias)

    def attention(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        q, k, v = self.project(w, x, bias=False)
        q_gain, k_gain = (nn.gain(w[name], self.head_dim) for name in ("q_layernorm", "k_layernorm"))
        qk_norm = q_gain, k_gain, self.rms_norm_eps
        mixed = nn.attention(batch, w.name, q, k, v, rope=self.rope, qk_norm=qk_norm)
        return nn.linear(w["out_proj"], mixed, self.hidden_size)

    def feed_forward(self, w: nn.Weights, x: Value, number: int) -> Value:
        gate, up = (nn.linear(w[name], x, self.intermediate_size) for name in ("w1", "w3"))
        return nn.linear(w["w2"], ir.silu(gate) * up, self.hidden_size)

    @classmethod
    def config_from_gguf(cls, gguf: GgufSettings) -> dict[str, Any]:
        config, key_heads = gguf.decoder_config(), gguf.get("attention.head_count_kv")
        types = [_FULL if count else _CONV for count in key_heads] if isinstance(key_heads, list) else None
        return config | {
            "model_type": cls.model_types[0],
            "layer_types": types,
            "norm_eps": config["rms_norm_eps"],
            "conv_L_cache": gguf.count("shortconv.l_cache"),
            "block_auto_adjust_ff_dim": False,
            "sliding_window": gguf.get("attention.sliding_window"),
        }

    def gguf_names(self) -> GgufNames:
        layer = {f"model.layers.{{}}.{ours}": f"blk.{{}}.{theirs}" for ours, theirs in _GGUF_LAYER.items()}
        return DECODER_NAMES | layer | {"model.embedding_norm": "token_embd_norm"}
