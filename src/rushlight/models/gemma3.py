"""Gemma 3: Gemma 2 with norms on q and k in place of the cap, and a rope of their own for window layers."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import nn
from rushlight.checkpoints.settings import Settings
from rushlight.core.errors import UnsupportedError
from rushlight.ir import Value
from rushlight.models.gemma2 import Gemma2
from rushlight.models.gguf import GgufSettings

_LAYER_TYPES = ("full_attention", "sliding_attention")


class Gemma3(Gemma2):
    title = "Gemma 3"
    model_types: ClassVar[tuple[str, ...]] = ("gemma3_text",)
    architectures: ClassVar[tuple[str, ...]] = ("Gemma3ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Gemma2.defaults | {
        "vocab_size": 262208,
        "max_position_embeddings": 131072,
        "rope_theta": 1e6,
        "sliding_window_pattern": 6,
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }
    fixed: ClassVar[dict[str, tuple[object, ...]]] = Gemma2.fixed | {"attn_logit_softcapping": ()}
    gguf_architectures: ClassVar[tuple[str, ...]] = ("gemma3",)
    layers_of_27b = 62

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.local_rope = read_layer_rope(config, self.head_dim, slides=True)

    def read_rope(self, config: Settings) -> nn.Rope | None:
        return read_layer_rope(config, self.head_dim, slides=False)

    def attention(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        q, k, v = self.project(w, x, bias=self.attention_bias)
        q_gain, k_gain = (nn.gain(w[name], self.head_dim, plus_one=True) for name in ("q_norm", "k_norm"))
        qk_norm, window = (q_gain, k_gain, self.rms_norm_eps), self.windows[number]
        rope = self.local_rope if window else self.rope
        mixed = nn.attention(
            batch, w.name, q, k, v, rope=rope, qk_norm=qk_norm, scale=self.scale, window=window
        )
        return nn.linear(w["o_proj"], mixed, self.hidden_size, bias=self.attention_bias)

    @classmethod
    def config_from_gguf(cls, gguf: GgufSettings) -> dict[str, Any]:
        config = super().config_from_gguf(gguf)
        return config | {
            "rope_parameters": {"full_attention": config["rope_parameters"]},
            "rope_local_base_freq": gguf.get("rope.freq_base_swa"),
        }


def read_layer_rope(config: Settings, head_dim: int, *, slides: bool) -> nn.Rope:
    """Before Transformers 5, the usual settings were the full layers', and one more gave the others' base."""
    by_type = Settings(config.section("rope_parameters"), config.file)
    full, sliding = map(by_type.section, _LAYER_TYPES)
    if by_type.unread:
        raise UnsupportedError(
            f"rope_parameters must be given for {' and '.join(_LAYER_TYPES)}, in {config.file}"
        )
    own: dict[str, Any] = {"rope_parameters": full | config.section("rope_scaling")}
    if slides:
        own = {"rope_parameters": sliding, "rope_theta": config.number("rope_local_base_freq", 10000.0)}
    return nn.read_rope(config | own | {"rope_scaling": None}, head_dim)
