"""Qwen3.5: three layers in four are a gated delta net, and the fourth is Qwen3's attention with a gate."""

from __future__ import annotations

from typing import Any, ClassVar

import numpy as np

from rushlight import ir, nn
from rushlight.checkpoints.gguf_tensors import GgufNames, Stored, plus_one
from rushlight.checkpoints.settings import Settings
from rushlight.core.dtypes import Array
from rushlight.ir import Value
from rushlight.models.gguf import DECODER_NAMES, GgufSettings
from rushlight.models.llama import Llama

_LINEAR, _FULL = "linear_attention", "full_attention"


class Qwen3_5(Llama):
    title = "Qwen3.5, 3.6 and 3.8"
    model_types = ("qwen3_5_text",)
    architectures = ("Qwen3_5ForCausalLM",)
    defaults: ClassVar[dict[str, Any]] = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "partial_rotary_factor": 0.25,
    }
    gguf_architectures = ("qwen35",)

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        config.require_fixed({"attn_output_gate": (True,), "output_gate_type": ("silu", "swish")})
        interval = config.count("full_attention_interval", 4)
        usual = [_LINEAR if (number + 1) % interval else _FULL for number in range(self.num_hidden_layers)]
        self.layer_types = self.read_layer_types(config, [_LINEAR, _FULL]) or usual
        self.conv_width = config.count("linear_conv_kernel_dim", 4)
        self.key_heads = config.count("linear_num_key_heads", 16)
        self.key_dim = config.count("linear_key_head_dim", 128)
        self.value_heads = config.count("linear_num_value_heads", 32)
        self.value_dim = config.count("linear_value_head_dim", 128)
        self.is_gguf = config.flag("gguf")
        # Layers that draft further tokens. GGUF numbers them after the others.
        blocks = config.count("gguf_blocks", 1, most=2 * self.num_hidden_layers)
        drafts = range(self.num_hidden_layers, blocks)
        self.ignored_tensors += r"|mtp\..*" + "".join(rf"|blk\.{number}\..*" for number in drafts)

    def read_rope(self, config: Settings) -> nn.Rope:
        return nn.read_rope(config, self.head_dim, partial=True)

    def read_windows(self, config: Settings) -> list[int | None]:
        return []

    def layer(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        normed = self.norm(w["input_layernorm"], x)
        if self.layer_types[number] == _LINEAR:
            x = x + self.delta_net(w["linear_attn"], normed, batch)
        else:
            x = x + self.attention(w["self_attn"], normed, batch, number)
        return x + self.mlp(w, self.norm(w["post_attention_layernorm"], x))

    def attention(self, w: nn.Weights, x: Value, batch: nn.Batch, number: int) -> Value:
        size, bias = self.head_dim, self.attention_bias
        both = nn.heads(nn.linear(w["q_proj"], x, self.num_attention_heads * 2 * size, bias=bias), 2 * size)
        q, gate = (ir.narrow(both, 2, start, size) for start in (0, size))
        k, v = (
            nn.heads(nn.linear(w[name], x, self.num_key_value_heads * size, bias=bias), size)
            for name in ("k_proj", "v_proj")
        )
        q_gain, k_gain = (nn.gain(w[name], size, plus_one=True) for name in ("q_norm", "k_norm"))
        qk_norm = q_gain, k_gain, self.rms_norm_eps
        mixed = nn.attention(batch, w.name, q, k, v, rope=self.rope, qk_norm=qk_norm)
        gated = mixed * ir.apply("sigmoid", ir.reshape(gate, mixed.shape))
        return nn.linear(w["o_proj"], gated, self.hidden_size, bias=bias)

    def delta_net(self, w: nn.Weights, x: Value, batch: nn.Batch) -> Value:
        keys, values = self.key_heads * self.key_dim, self.value_heads * self.value_dim
        qkv = nn.linear(w["in_proj_qkv"], x, 2 * keys + values)
        qkv = nn.short_convolution(w["conv1d"], batch, qkv, self.conv_width, silu=True)
        q, k = (nn.heads(ir.narrow(qkv, 1, start, keys), self.key_dim) for start in (0, keys))
        v = nn.heads(ir.narrow(qkv, 1, 2 * keys, values), self.value_dim)
        gate = ir.silu(nn.heads(nn.linear(w["in_proj_z"], x, values), self.value_dim))
        a, b = (nn.linear(w[name], x, self.value_heads) for name in ("in_proj_a", "in_proj_b"))
        a = a + w.array("dt_bias", self.value_heads)
        softplus = ir.apply("maximum", a, 0.0) + ir.apply("log1p", ir.apply("exp", -ir.apply("abs", a)))
        log_decay = -ir.apply("exp", w.array("A_log", self.value_heads)) * softplus
        rate = ir.apply("sigmoid", b)
        norm = nn.gain(w["norm"], self.value_dim), self.rms_norm_eps
        mixed = nn.gated_delta_rule(
            batch, w.name, q, k, v, log_decay=log_decay, rate=rate, norm=norm, gate=gate
        )
        order = self._in_gguf_order if self.is_gguf else None
        return nn.linear(
            w["out_proj"], ir.reshape(mixed, (batch.size, values)), self.hidden_size, order=order
        )

    def norm(self, w: nn.Weights, x: Value) -> Value:
        return nn.rms_norm(w, x, self.rms_norm_eps, plus_one=True)

    @classmethod
    def config_from_gguf(cls, gguf: GgufSettings) -> dict[str, Any]:
        blocks, heads = gguf.count("block_count"), gguf.count("ssm.time_step_rank")
        layers = blocks - gguf.count("nextn_predict_layers", 0, least=0)
        marks = gguf.get("attention.recurrent_layers")
        types = [_LINEAR if mark else _FULL for mark in marks[:layers]] if isinstance(marks, list) else marks
        return gguf.decoder_config() | {
            "model_type": cls.model_types[0],
            "gguf": True,
            "gguf_blocks": blocks,
            "num_hidden_layers": layers,
            "layer_types": types,
            "full_attention_interval": gguf.get("full_attention_interval"),
            "linear_conv_kernel_dim": gguf.count("ssm.conv_kernel"),
            "linear_num_key_heads": gguf.count("ssm.group_count"),
            "linear_key_head_dim": gguf.count("ssm.state_size"),
            "linear_num_value_heads": heads,
            "linear_value_head_dim": gguf.count("ssm.inner_size") / heads,
        }

    def gguf_names(self) -> GgufNames:
        """GGUF holds the first value head of every key head, then the second of each, and so on."""

        def by_heads(rows: int) -> Array:
            size = rows // self.value_heads
            return np.arange(rows).reshape(-1, self.key_heads, size).swapaxes(0, 1).reshape(-1)

        def after_keys(rows: int) -> Array:
            first = 2 * self.key_heads * self.key_dim
            return np.concatenate([np.arange(first), first + by_heads(rows - first)])

        delta_net: GgufNames = {
            "in_proj_qkv": Stored("blk.{}.attn_qkv", after_keys),
            "conv1d": Stored("blk.{}.ssm_conv1d", after_keys),
            "in_proj_z": Stored("blk.{}.attn_gate", by_heads),
            "in_proj_a": Stored("blk.{}.ssm_alpha", by_heads),
            "in_proj_b": Stored("blk.{}.ssm_beta", by_heads),
            "dt_bias": Stored("blk.{}.ssm_dt.bias", by_heads),
            "A_log": Stored("blk.{}.ssm_a", by_heads, restore=lambda a: np.log(-a)),
            "norm": "blk.{}.ssm_norm",
            "out_proj": "blk.{}.ssm_out",
        }
        names = DECODER_NAMES | {"model.layers.{}.post_attention_layernorm": "blk.{}.post_attention_norm"}
        return {
            **{ours: plus_one(name) if ours.endswith("norm") else name for ours, name in names.items()},
            **{f"model.layers.{{}}.linear_attn.{ours}": stored for ours, stored in delta_net.items()},
        }

    def _in_gguf_order(self, x: Value) -> Value:
        """A weight's rows are put back in order as they load. Its columns share scales, and so stay."""
        heads = ir.reshape(
            x, (x.shape[0], self.key_heads, self.value_heads // self.key_heads, self.value_dim)
        )
        return ir.reshape(ir.permute(heads, (0, 2, 1, 3)), x.shape)
