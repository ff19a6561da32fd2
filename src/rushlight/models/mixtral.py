"""Mixtral: Mistral with a mixture of experts for each MLP. Its GGUF files call themselves Llama."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import nn
from rushlight.checkpoints.gguf_tensors import GgufNames
from rushlight.checkpoints.settings import Settings
from rushlight.ir import Value
from rushlight.models.gguf import EXPERT_NAMES
from rushlight.models.mistral import Mistral


class Mixtral(Mistral):
    title = "Mixtral"
    model_types = ("mixtral",)
    architectures = ("MixtralForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Mistral.defaults | {
        "sliding_window": None,
        "rope_theta": 1e6,
        "rms_norm_eps": 1e-5,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    }

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.experts, self.top_k = nn.read_experts(config, "num_local_experts")

    def mlp(self, layer: nn.Weights, x: Value) -> Value:
        w = layer["mlp" if "mlp.gate.weight" in layer else "block_sparse_moe"]  # The older name.
        routing = nn.route(nn.router(w["gate"], x, self.experts), self.top_k)
        return nn.gated_experts(w["experts"], x, routing, self.intermediate_size)

    def gguf_names(self) -> GgufNames:
        return {**super().gguf_names(), **EXPERT_NAMES}
