"""Qwen3: Qwen2 with an RMS norm on each head of q and k, in place of the biases."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import nn
from rushlight.ir import Value
from rushlight.models.qwen2 import Qwen2


class Qwen3(Qwen2):
    title = "Qwen3"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)
    architectures: ClassVar[tuple[str, ...]] = ("Qwen3ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {"head_dim": 128}
    gguf_architectures: ClassVar[tuple[str, ...]] = ("qwen3",)

    def attention(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        q, k, v = self.project(w, x, bias=self.attention_bias)
        q_gain, k_gain = (nn.gain(w[name], self.head_dim) for name in ("q_norm", "k_norm"))
        qk_norm = q_gain, k_gain, self.rms_norm_eps
        mixed = nn.attention(
            batch, w.name, q, k, v, rope=self.rope, qk_norm=qk_norm, window=self.windows[number]
        )
        return nn.linear(w["o_proj"], mixed, self.hidden_size, bias=self.attention_bias)
