"""What GGUF says the same way for most families: sizes, rope, and the names of a decoder's tensors."""

from __future__ import annotations

import math
from typing import Any

from rushlight.checkpoints.gguf_files import Gguf
from rushlight.checkpoints.gguf_tensors import LONGROPE_DIVISORS, ROPE_DIVISORS, floats
from rushlight.checkpoints.settings import Settings
from rushlight.core.errors import FormatError, UnsupportedError
from rushlight.formats.gguf import MOST_TENSORS

DECODER_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "model.layers.{}.input_layernorm": "blk.{}.attn_norm",
    "model.layers.{}.self_attn.q_proj": "blk.{}.attn_q",
    "model.layers.{}.self_attn.k_proj": "blk.{}.attn_k",
    "model.layers.{}.self_attn.v_proj": "blk.{}.attn_v",
    "model.layers.{}.self_attn.o_proj": "blk.{}.attn_output",
    "model.layers.{}.self_attn.q_norm": "blk.{}.attn_q_norm",
    "model.layers.{}.self_attn.k_norm": "blk.{}.attn_k_norm",
    "model.layers.{}.post_attention_layernorm": "blk.{}.ffn_norm",
    "model.layers.{}.mlp.gate_proj": "blk.{}.ffn_gate",
    "model.layers.{}.mlp.up_proj": "blk.{}.ffn_up",
    "model.layers.{}.mlp.down_proj": "blk.{}.ffn_down",
}
EXPERT_NAMES = {
    "model.layers.{}.mlp.gate": "blk.{}.ffn_gate_inp",
    "model.layers.{}.mlp.experts.gate_proj": "blk.{}.ffn_gate_exps",
    "model.layers.{}.mlp.experts.up_proj": "blk.{}.ffn_up_exps",
    "model.layers.{}.mlp.experts.gate_up_proj": "blk.{}.ffn_gate_up_exps",
    "model.layers.{}.mlp.experts.down_proj": "blk.{}.ffn_down_exps",
}


class GgufSettings(Settings):
    """The metadata of the file's own architecture, without that prefix."""

    def __init__(self, gguf: Gguf) -> None:
        self.tensors = gguf.tensors
        self.architecture = gguf.metadata.get("general.architecture")
        if gguf.metadata.get("general.type") == "adapter":
            raise UnsupportedError("it is an adapter, not a model; give lora= a folder that PEFT saved")
        prefix = f"{self.architecture}."
        own = {
            key.removeprefix(prefix): gguf.metadata[key] for key in gguf.metadata if key.startswith(prefix)
        }
        super().__init__(own, f"its metadata for {self.architecture!s:.40}")

    def uniform_count(self, name: str, default: int | None = None) -> int:
        """A count that a file may also give as a list, with an entry for each layer: 0 if it has none."""
        value = self.get(name, default)
        value = [entry for entry in value if entry != 0] if isinstance(value, list) else value
        if isinstance(value, list) and any(entry != value[0] for entry in value):
            raise UnsupportedError(f"{name} differs between layers, which is not implemented for this family")
        first = value[0] if isinstance(value, list) and value else value
        return Settings({name: first}, self.file).count(name)

    def layer_counts(self, name: str, default: int | None = None) -> list[int]:
        value, layers = self.get(name, default), self.count("block_count", most=MOST_TENSORS)
        values = value if isinstance(value, list) else [value] * layers
        if len(values) != layers:
            raise FormatError(f"{name} in {self.file} must have an entry for each of its {layers} layers")
        return [Settings({name: entry}, self.file).count(name) for entry in values]

    def decoder_config(self, *, by_layer: bool = False) -> dict[str, Any]:
        """With `by_layer`, layers may differ in their MLP's width and their count of key heads."""
        self.require_fixed(
            {"attention.causal": (True,), "pooling_type": (0,)}, ", since it generates no text"
        )
        if (embedding := self.tensors.get("token_embd.weight")) is None or len(embedding.shape) != 2:
            raise FormatError("it has no token_embd.weight, so it is not a language model with its weights")
        hidden_size, heads = self.count("embedding_length"), self.uniform_count("attention.head_count")
        head_dim = self.count("attention.key_length", hidden_size // heads)
        return {
            "vocab_size": embedding.shape[0],
            "hidden_size": hidden_size,
            **(self._sizes_by_layer(heads) if by_layer else self._uniform_sizes(heads)),
            "num_hidden_layers": self.count("block_count"),
            "num_attention_heads": heads,
            "head_dim": head_dim,
            "rms_norm_eps": self.number("attention.layer_norm_rms_epsilon"),
            "max_position_embeddings": self.count("context_length"),
            "partial_rotary_factor": self.count("rope.dimension_count", head_dim) / head_dim,
            "rope_parameters": self._rope_parameters(),
            "tie_word_embeddings": "output.weight" not in self.tensors,
            "attention_bias": "blk.0.attn_output.bias" in self.tensors,
            "mlp_bias": "blk.0.ffn_down.bias" in self.tensors,
        }

    def experts_config(self) -> dict[str, Any]:
        width = self.get("expert_feed_forward_length") or self.get("feed_forward_length")
        return {
            "num_local_experts": self.count("expert_count"),
            "num_experts_per_tok": self.count("expert_used_count"),
            "moe_intermediate_size": width,
        }

    def windows_config(self) -> dict[str, Any]:
        """The pattern is a flag for each layer that slides, or else how often one does not."""
        config = {"sliding_window": self.get("attention.sliding_window") or None, "layer_types": None}
        if isinstance(pattern := self.get("attention.sliding_window_pattern"), list):
            return config | {"layer_types": ["sliding_attention" if x else "full_attention" for x in pattern]}
        return config if pattern is None else config | {"sliding_window_pattern": pattern}

    def _uniform_sizes(self, heads: int) -> dict[str, Any]:
        return {
            "intermediate_size": self.uniform_count(
                "feed_forward_length", self.get("expert_feed_forward_length")
            ),
            "num_key_value_heads": self.uniform_count("attention.head_count_kv", heads),
        }

    def _sizes_by_layer(self, heads: int) -> dict[str, Any]:
        widths = self.layer_counts("feed_forward_length")
        key_heads = self.layer_counts("attention.head_count_kv", heads)
        layers = {
            str(number): {"intermediate_size": width, "num_key_value_heads": key_heads[number]}
            for number, width in enumerate(widths)
        }
        return layers["0"] | {"per_layer_config": layers}

    def _rope_parameters(self) -> dict[str, Any]:
        rope: dict[str, Any] = {"rope_theta": self.number("rope.freq_base", 10000.0)}
        if divisors := self.tensors.get(ROPE_DIVISORS):
            rope["gguf_divisors"] = floats(divisors).reshape(-1).tolist()
        if long := {key: x for key, name in LONGROPE_DIVISORS.items() if (x := self.tensors.get(name))}:
            return rope | {
                "rope_type": "longrope",
                "attention_factor": self.number("rope.scaling.attn_factor", 1.0),
                "original_max_position_embeddings": self.count("rope.scaling.original_context_length"),
                **{key: floats(tensor).reshape(-1).tolist() for key, tensor in long.items()},
            }
        kind = self.get("rope.scaling.type", "linear")
        given = next((name for name in ("rope.scaling.factor", "rope.scale_linear") if self.get(name)), None)
        if kind == "none" or (kind == "linear" and given is None):
            return rope
        factor = self.number(given) if given else 1.0
        if kind != "yarn":
            return rope | {"rope_type": kind, "factor": factor}
        self.require_fixed({"rope.scaling.yarn_ext_factor": (1,)})
        growth = 0.1 * math.log(max(factor, 1))
        amplitude = (1 + growth) * self.number("rope.scaling.attn_factor", 1.0)
        if self.get("rope.scaling.yarn_log_multiplier"):  # Transformers' `mscale_all_dim`.
            amplitude /= 1 + growth * self.number("rope.scaling.yarn_log_multiplier")
        return rope | {
            "rope_type": kind,
            "factor": factor,
            "attention_factor": amplitude,
            "original_max_position_embeddings": self.get("rope.scaling.original_context_length"),
            "beta_fast": self.get("rope.scaling.yarn_beta_fast"),
            "beta_slow": self.get("rope.scaling.yarn_beta_slow"),
        }
