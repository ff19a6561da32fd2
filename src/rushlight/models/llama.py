"""Llama, and the many models that are published with its architecture, such as SmolLM2."""

from __future__ import annotations

import logging
from typing import Any, ClassVar

from rushlight import nn
from rushlight.checkpoints.gguf_tensors import GgufNames, interleaved
from rushlight.checkpoints.settings import Settings
from rushlight.core.errors import FormatError, UnsupportedError
from rushlight.ir import Value
from rushlight.models.family import Family
from rushlight.models.gguf import DECODER_NAMES, GgufSettings

# It bounds what a damaged file can make us allocate before its tensors are checked.
LARGEST = 4096


class Llama(Family):
    title = "Llama 2 and 3, SmolLM2"
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    architectures: ClassVar[tuple[str, ...]] = ("LlamaForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048}
    fixed: ClassVar[dict[str, tuple[object, ...]]] = {
        "hidden_act": ("silu", "swish"),
        "is_causal": (True,),
        "pruned_heads": ({},),
        "per_layer_config": ({},),
        **dict.fromkeys(
            ("rope_interleaved", "use_mrope", "is_encoder_decoder", "add_cross_attention"), (False,)
        ),
        **dict.fromkeys(
            ("attn_logit_softcapping", "final_logit_softcapping", "dual_chunk_attention_config"), ()
        ),
    }
    """Settings that would change the model, each with the values that leave it as it is built here."""
    gguf_architectures: ClassVar[tuple[str, ...]] = ("llama",)

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        config.require_fixed(self.fixed)
        self.hidden_size = config.count("hidden_size")
        self.intermediate_size = config.count("intermediate_size")
        self.num_hidden_layers = config.count("num_hidden_layers", most=LARGEST)
        self.num_attention_heads = heads = config.count("num_attention_heads")
        self.num_key_value_heads = config.count("num_key_value_heads", heads)
        self.head_dim = config.count("head_dim", self.hidden_size // heads, most=LARGEST)
        self.check_heads(self.num_key_value_heads, self.head_dim)
        self.rms_norm_eps = config.number("rms_norm_eps", 1e-6)
        self.attention_bias = config.flag("attention_bias")
        self.mlp_bias = config.flag("mlp_bias")
        self.rope = self.read_rope(config)
        self.windows = self.read_windows(config)

    def check_heads(self, key_heads: int, head_dim: int) -> None:
        if self.num_attention_heads % key_heads or head_dim % 2:
            raise FormatError(
                f"num_key_value_heads ({key_heads}) must divide num_attention_heads "
                f"({self.num_attention_heads}), and head_dim ({head_dim}) must be even"
            )

    def read_rope(self, config: Settings) -> nn.Rope | None:
        return nn.read_rope(config, self.head_dim)

    def read_windows(self, config: Settings) -> list[int | None]:
        """For each layer whose attention slides, how many of the latest positions it sees."""
        if config.get("sliding_window") is not None:
            logging.getLogger("rushlight").warning(
                "rushlight: this architecture ignores sliding_window, as it does in Transformers"
            )
        return self.windows_by_type(config, None)

    def windows_by_type(self, config: Settings, window: int | None, first: int = 0) -> list[int | None]:
        """Without `layer_types`, the layers from `first` on slide."""
        known = {"full_attention": None} | ({"sliding_attention": window} if window else {})
        if (types := self.read_layer_types(config, list(known))) is None:
            return [window if layer >= first else None for layer in range(self.num_hidden_layers)]
        return [known[kind] for kind in types]

    def read_layer_types(self, config: Settings, known: list[str]) -> list[str] | None:
        types: list[str] | None = config.get("layer_types")
        if types is not None and (
            not isinstance(types, list)
            or len(types) != self.num_hidden_layers
            or any(kind not in known for kind in types)
        ):
            raise UnsupportedError(f"layer_types must give each layer one of {known}, not {types!r:.80}")
        return types

    def logits(self, w: nn.Weights, batch: nn.Batch) -> Value:
        x = self.embed(w["model.embed_tokens"], batch.tokens)
        for number, layer in enumerate(w["model.layers"].each(self.num_hidden_layers)):
            x = self.layer(layer, x, batch, number)
        return self.head(w, batch.wanted(x))

    def head(self, w: nn.Weights, x: Value) -> Value:
        tied_to = w["model.embed_tokens"] if self.tie_word_embeddings else None
        return nn.lm_head(w["lm_head"], self.norm(w["model.norm"], x), self.vocab_size, tied_to)

    def embed(self, w: nn.Weights, tokens: Value) -> Value:
        return nn.embedding(w, tokens, self.vocab_size, self.hidden_size)

    def layer(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        x = x + self.attention(w["self_attn"], self.norm(w["input_layernorm"], x), batch, number)
        return x + self.mlp(w, self.norm(w["post_attention_layernorm"], x))

    def attention(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        q, k, v = self.project(w, x, bias=self.attention_bias)
        mixed = nn.attention(batch, w.name, q, k, v, rope=self.rope, window=self.windows[number])
        return nn.linear(w["o_proj"], mixed, self.hidden_size, bias=self.attention_bias)

    def project(self, w: nn.Weights, x: Value, *, bias: bool) -> list[Value]:
        """q, k and v, each `[T, heads, head_dim]`."""
        key_heads = self.num_key_value_heads
        counts = {"q_proj": self.num_attention_heads, "k_proj": key_heads, "v_proj": key_heads}
        return [
            nn.heads(nn.linear(w[name], x, count * self.head_dim, bias=bias), self.head_dim)
            for name, count in counts.items()
        ]

    def mlp(self, layer: nn.Weights, x: Value) -> Value:
        return nn.gated_mlp(layer["mlp"], x, self.intermediate_size, bias=self.mlp_bias)

    def norm(self, w: nn.Weights, x: Value) -> Value:
        return nn.rms_norm(w, x, self.rms_norm_eps)

    @classmethod
    def config_from_gguf(cls, gguf: GgufSettings) -> dict[str, Any]:
        if gguf.architecture == "llama" and gguf.get("expert_count"):
            return gguf.decoder_config() | gguf.experts_config() | {"model_type": "mixtral"}
        gguf.require_fixed({"expert_count": (0,)})
        return gguf.decoder_config() | {"model_type": cls.model_types[0]}

    def gguf_names(self) -> GgufNames:
        return {
            **DECODER_NAMES,
            "model.layers.{}.self_attn.q_proj": interleaved("blk.{}.attn_q", self.num_attention_heads),
            "model.layers.{}.self_attn.k_proj": interleaved("blk.{}.attn_k", self.num_key_value_heads),
        }
