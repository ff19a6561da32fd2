"""Whisper: an encoder of half a minute of sound, and a decoder that attends to it."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from rushlight import ir, nn
from rushlight.checkpoints.settings import Settings
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import FormatError
from rushlight.ir import Value
from rushlight.nn.encoder_layers import gelu, layer_norm

Updates = dict[Value, Value]
"""What each state holds after a call."""

# It bounds what a damaged file can make us allocate before its tensors are checked.
_LARGEST = 4096
_EPS = 1e-5
_FIXED: dict[str, tuple[object, ...]] = {
    "activation_function": ("gelu",),
    "scale_embedding": (False,),
    "quantization_config": (),
}


class Whisper:
    def __init__(self, config: Settings) -> None:
        config.require_fixed(_FIXED)
        self.vocab_size = config.count("vocab_size", most=1 << 20)
        self.d_model = config.count("d_model")
        self.num_mel_bins = config.count("num_mel_bins", 80, most=_LARGEST)
        self.max_source_positions = config.count("max_source_positions", 1500, least=30, most=_LARGEST)
        self.max_target_positions = config.count("max_target_positions", 448, least=16, most=_LARGEST)
        self.tie_word_embeddings = config.flag("tie_word_embeddings", True)
        self.encoder, self.decoder = (_Stack(config, name) for name in ("encoder", "decoder"))

    def encode(self, w: nn.Weights, mel: Value) -> Updates:
        """From `[2 * max_source_positions, num_mel_bins]` to the keys and values that the decoder reads."""
        own, stack = w["model.encoder"], self.encoder
        x = gelu(self.convolve(own["conv2"], gelu(self.convolve(own["conv1"], mel, 1)), 2))
        x = x + own["embed_positions"].array("weight", self.max_source_positions, self.d_model)
        for layer in own["layers"].each(stack.layers):
            x = x + stack.self_attention(layer, x, ir.attention)
            x = x + stack.mlp(layer, x)
        x, updates = layer_norm(own["layer_norm"], x, _EPS), {}
        for layer in w["model.decoder.layers"].each(self.decoder.layers):
            cross = layer["encoder_attn"]
            for name, cache in zip("kv", self.decoder.caches(cross, self.max_source_positions), strict=True):
                updates[cache] = ir.write(cache, self.decoder.project(cross, name, x), 1, 0)
        return updates

    def decode(self, w: nn.Weights, token: Value, position: expr.Size) -> tuple[Value, Updates]:
        """The logits `[1, vocab_size]` of what follows `token [1]`."""
        own, stack = w["model.decoder"], self.decoder
        updates: Updates = {}
        positions = own["embed_positions"].array("weight", self.max_target_positions, self.d_model)
        x = nn.embedding(own["embed_tokens"], token, self.vocab_size, self.d_model)
        x = x + ir.positions(positions, 0, position, 1)
        for layer in own["layers"].each(stack.layers):
            caches = stack.caches(layer["self_attn"], self.max_target_positions)

            def attend(q: Value, k: Value, v: Value, caches: list[Value] = caches) -> Value:
                mixed, *written = ir.cached_attention(q, k, v, caches[0], caches[1], position)
                updates.update(zip(caches, written, strict=True))
                return mixed

            x = x + stack.self_attention(layer, x, attend)
            x = x + self.cross_attention(layer, x)
            x = x + stack.mlp(layer, x)
        tied_to = own["embed_tokens"] if self.tie_word_embeddings else None
        x = layer_norm(own["layer_norm"], x, _EPS)
        return nn.lm_head(w["proj_out"], x, self.vocab_size, tied_to), updates

    def cross_attention(self, layer: nn.Weights, x: Value) -> Value:
        w, stack = layer["encoder_attn"], self.decoder
        q = stack.project(w, "q", layer_norm(layer["encoder_attn_layer_norm"], x, _EPS))
        return stack.join(w, ir.attention(q, *stack.caches(w, self.max_source_positions)))

    def convolve(self, w: nn.Weights, x: Value, stride: int) -> Value:
        """Over three frames of `x [frames, channels]`, which lie end to end and so make one row."""
        frames, channels = map(expr.upper, x.shape)
        rows = ir.strided(ir.pad(x, (1, 0), (1, 0)), (frames // stride, 3 * channels), (stride * channels, 1))
        weight = ir.reshape(ir.transpose(w.array("weight", self.d_model, channels, 3)), (self.d_model, -1))
        return ir.linear(rows, weight) + w.array("bias", self.d_model)


class _Stack:
    """The sizes and layers of the encoder, or of the decoder."""

    def __init__(self, config: Settings, name: str) -> None:
        self.width = config.count("d_model")
        self.layers = config.count(f"{name}_layers", most=_LARGEST)
        self.heads = config.count(f"{name}_attention_heads")
        self.ffn_dim = config.count(f"{name}_ffn_dim")
        if self.width % self.heads:
            raise FormatError(f"{name}_attention_heads ({self.heads}) must divide d_model ({self.width})")

    def self_attention(
        self, layer: nn.Weights, x: Value, attend: Callable[[Value, Value, Value], Value]
    ) -> Value:
        w, x = layer["self_attn"], layer_norm(layer["self_attn_layer_norm"], x, _EPS)
        return self.join(w, attend(*(self.project(w, name, x) for name in "qkv")))

    def project(self, w: nn.Weights, name: str, x: Value) -> Value:
        """`[1, T, heads, head_dim]`"""
        y = nn.linear(w[f"{name}_proj"], x, self.width, bias=name != "k")
        if name == "k":  # With a bias like the others', it merges with them into one product and one sum.
            y = y + ir.constant(np.zeros(self.width, np.float32))
        return ir.reshape(y, (1, x.shape[0], self.heads, self.width // self.heads))

    def join(self, w: nn.Weights, heads: Value) -> Value:
        return nn.linear(w["out_proj"], ir.reshape(heads, (-1, self.width)), self.width, bias=True)

    def mlp(self, layer: nn.Weights, x: Value) -> Value:
        x = nn.linear(layer["fc1"], layer_norm(layer["final_layer_norm"], x, _EPS), self.ffn_dim, bias=True)
        return nn.linear(layer["fc2"], gelu(x), self.width, bias=True)

    def caches(self, w: nn.Weights, length: int) -> list[Value]:
        shape = (1, length, self.heads, self.width // self.heads)
        return [ir.State(f"{w.name}.{kind}", shape, DType.F16)() for kind in ("keys", "values")]
