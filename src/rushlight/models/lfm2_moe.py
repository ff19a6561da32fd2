"""LFM2 with experts after its first layers. A bias on their scores sways the choice, and not the weights."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar

from rushlight import ir, nn
from rushlight.checkpoints.gguf_tensors import GgufNames
from rushlight.checkpoints.settings import Settings
from rushlight.ir import Value
from rushlight.models.gguf import EXPERT_NAMES, GgufSettings
from rushlight.models.lfm2 import Lfm2

_GGUF_SIGMOID = 2


class Lfm2Moe(Lfm2):
    title = "LFM2 with experts"
    model_types = ("lfm2_moe",)
    architectures = ("Lfm2MoeForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = Lfm2.defaults | {
        "intermediate_size": 7168,
        "num_experts": 32,
        "num_experts_per_tok": 4,
    }
    gguf_architectures = ("lfm2moe",)

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.experts, self.top_k = nn.read_experts(config, "num_experts")
        self.moe_intermediate_size = config.count("moe_intermediate_size", 1792)
        self.num_dense_layers = config.count("num_dense_layers", 2, least=0)
        self.use_expert_bias = config.flag("use_expert_bias", True)
        self.norm_topk_prob = config.flag("norm_topk_prob", True)
        self.routed_scaling_factor = config.number("routed_scaling_factor", 1.0)

    def read_intermediate_size(self, config: Settings) -> int:
        return self.intermediate_size

    def feed_forward(self, w: nn.Weights, x: Value, number: int) -> Value:
        if number < self.num_dense_layers:
            return super().feed_forward(w, x, number)
        logits = nn.router(w["gate"], x, self.experts)
        scores = ir.apply("sigmoid", logits)
        ranked = scores + w.array("expert_bias", self.experts) if self.use_expert_bias else scores
        routing = nn.route(ranked, self.top_k)
        shares = ir.apply("sigmoid", ir.take_along(logits, 1, routing.chosen, checked=False))
        if self.norm_topk_prob:
            shares = shares / (ir.reduce("sum", shares, [1], keep=True) + 1e-6)
        routing = replace(routing, weights=shares * self.routed_scaling_factor)
        return nn.gated_experts(w["experts"], x, routing, self.moe_intermediate_size)

    @classmethod
    def config_from_gguf(cls, gguf: GgufSettings) -> dict[str, Any]:
        gguf.require_fixed({"expert_gating_func": (_GGUF_SIGMOID,)})
        own = {
            "num_experts": gguf.count("expert_count"),
            "num_dense_layers": gguf.get("leading_dense_block_count", 0),
            "use_expert_bias": any(name.endswith(".exp_probs_b.bias") for name in gguf.tensors),
            "routed_scaling_factor": gguf.get("expert_weights_scale") or None,
        }
        return super().config_from_gguf(gguf) | gguf.experts_config() | own

    def gguf_names(self) -> GgufNames:
        names = EXPERT_NAMES | {"model.layers.{}.mlp.expert_bias": "blk.{}.exp_probs_b.bias"}
        return {**super().gguf_names(), **{n.replace("mlp", "feed_forward"): to for n, to in names.items()}}
