"""A decoder's architecture, from `config.json`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rushlight.checkpoints.settings import Settings
from rushlight.core.errors import FormatError, UnsupportedError
from rushlight.frontends.hf.rotary import Rotary, read_rotary

EMBEDDING = "model.embed_tokens.weight"
HEAD = "lm_head.weight"

_DEFAULT_CONTEXT = 4096
# Bounds what a damaged file can make us allocate before its tensors are checked.
_LARGEST = 4096
_FULL, _SLIDING = "full_attention", "sliding_attention"
_QKV = frozenset({"q_proj", "k_proj", "v_proj"})
_MLP = frozenset({"gate_proj", "up_proj", "down_proj"})

# Each family's class in Transformers, and what that assumes where config.json is silent.
_FAMILIES: dict[str, tuple[str, dict[str, Any]]] = {
    "llama": ("LlamaForCausalLM", {"max_position_embeddings": 2048}),
    "mistral": (
        "MistralForCausalLM",
        {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096},
    ),
    "qwen2": (
        "Qwen2ForCausalLM",
        {"max_position_embeddings": 32768, "num_key_value_heads": 32, "sliding_window": 4096},
    ),
    "qwen3": (
        "Qwen3ForCausalLM",
        {
            "max_position_embeddings": 32768,
            "num_key_value_heads": 32,
            "sliding_window": 4096,
            "head_dim": 128,
        },
    ),
}

# Settings that would change the model, each with the values that leave it as we build it.
_FIXED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("silu", "swish"),
    "rope_interleaved": (False,),
    "use_mrope": (False,),
    "is_causal": (True,),
    "is_encoder_decoder": (False,),
    "add_cross_attention": (False,),
    "attn_logit_softcapping": (),
    "final_logit_softcapping": (),
    "dual_chunk_attention_config": (),
    "pruned_heads": ({},),
}
_QUANTIZED: dict[str, tuple[object, ...]] = {"quantization_config": (), "quantization": ()}


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    norm_eps: float
    rotary: Rotary
    trained_context: int
    windows: tuple[int | None, ...]
    """For each layer whose attention slides, how many of the latest positions it sees."""
    tied: bool
    head_norms: bool
    biased: frozenset[str]
    """The projections that have a bias."""

    @property
    def default_context(self) -> int:
        return min(_DEFAULT_CONTEXT, self.trained_context)

    def tensors(self) -> dict[str, tuple[int, ...]]:
        """The name and shape of every tensor that the model reads."""
        width, queries, keys = self.width, self.heads * self.head_size, self.kv_heads * self.head_size
        projections = {
            "self_attn.q_proj": (queries, width),
            "self_attn.k_proj": (keys, width),
            "self_attn.v_proj": (keys, width),
            "self_attn.o_proj": (width, queries),
            "mlp.gate_proj": (self.hidden, width),
            "mlp.up_proj": (self.hidden, width),
            "mlp.down_proj": (width, self.hidden),
        }
        norms = {"input_layernorm": (width,), "post_attention_layernorm": (width,)}
        if self.head_norms:
            norms |= {"self_attn.q_norm": (self.head_size,), "self_attn.k_norm": (self.head_size,)}
        layer = {f"{name}.weight": shape for name, shape in [*projections.items(), *norms.items()]}
        layer |= {
            f"{name}.bias": s[:1] for name, s in projections.items() if name.split(".")[1] in self.biased
        }
        return {
            EMBEDDING: (self.vocabulary, width),
            **{f"model.layers.{i}.{name}": s for i in range(self.layers) for name, s in layer.items()},
            "model.norm.weight": (width,),
            **({} if self.tied else {HEAD: (self.vocabulary, width)}),
        }


def read_config(values: Mapping[str, Any]) -> Config:
    family = _family(values)
    config = Settings(_FAMILIES[family][1] | dict(values), "config.json")
    config.require_fixed(_FIXED)
    config.require_fixed(_QUANTIZED, "; use the model's original bf16, f16 or f32 checkpoint")
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, head_size = config.count("num_key_value_heads", heads), config.count("head_dim", width // heads)
    if heads % kv_heads or head_size % 2:
        raise FormatError(
            f"num_key_value_heads ({kv_heads}) must divide num_attention_heads ({heads}), "
            f"and head_dim ({head_size}) must be even"
        )
    layers, trained_context = config.count("num_hidden_layers"), config.count("max_position_embeddings")
    if max(layers, head_size) > _LARGEST:
        raise FormatError(f"num_hidden_layers ({layers}) and head_dim ({head_size}) cannot exceed {_LARGEST}")
    return Config(
        vocabulary=config.count("vocab_size"),
        width=width,
        hidden=config.count("intermediate_size"),
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        norm_eps=config.number("rms_norm_eps", 1e-6),
        rotary=read_rotary(config, head_size, trained_context),
        trained_context=trained_context,
        windows=_windows(family, config, layers),
        tied=config.flag("tie_word_embeddings"),
        head_norms=family == "qwen3",
        biased=_biased(family, config),
    )


def _family(values: Mapping[str, Any]) -> str:
    family, classes = values.get("model_type"), values.get("architectures")
    known = f"the supported ones are {', '.join(name for name, _ in _FAMILIES.values())}"
    if not isinstance(family, str) or family not in _FAMILIES:
        raise UnsupportedError(
            f"the model_type {family!r} ({classes or 'no class'}) is not implemented; {known}"
        )
    if classes and classes not in ([name] for name, _ in _FAMILIES.values()):
        raise UnsupportedError(f"the architecture {classes} is not implemented; {known}")
    return family


def _biased(family: str, config: Settings) -> frozenset[str]:
    biased = _QKV if family == "qwen2" else frozenset[str]()
    if config.flag("attention_bias") and family != "qwen2":
        biased |= _QKV | {"o_proj"}
    return biased | _MLP if config.flag("mlp_bias") else biased


def _windows(family: str, config: Settings, layers: int) -> tuple[int | None, ...]:
    enabled = config.flag("use_sliding_window") if family.startswith("qwen") else family == "mistral"
    window = config.count("sliding_window") if enabled and config.get("sliding_window") is not None else None
    if family == "llama":
        config.require_fixed({"sliding_window": ()}, " for Llama")
    first = config.count("max_window_layers", 28, least=0) if family.startswith("qwen") else 0
    kinds = config.get("layer_types", [_SLIDING if window and i >= first else _FULL for i in range(layers)])
    allowed = (_FULL, _SLIDING) if window else (_FULL,)
    if not isinstance(kinds, list) or len(kinds) != layers or any(kind not in allowed for kind in kinds):
        raise UnsupportedError(f"layer_types must give each layer one of {allowed}, not {kinds!r:.80}")
    return tuple(window if kind == _SLIDING else None for kind in kinds)
