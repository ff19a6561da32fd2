"""Qwen3-Embedding: the language model's layers, over whole texts and so with no cache."""

from __future__ import annotations

from rushlight import ir, nn
from rushlight.checkpoints.settings import Settings
from rushlight.core.errors import UnsupportedError
from rushlight.ir import Value
from rushlight.models.encoders.encoder import Encoder
from rushlight.models.qwen3 import Qwen3
from rushlight.nn.texts import Texts


class Qwen3Encoder(Encoder):
    model_types = Qwen3.model_types
    defaults = Qwen3.defaults
    ignored_tensors = Qwen3.ignored_tensors

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.model = model = Qwen3(config)
        if any(model.windows):
            raise UnsupportedError("a sliding window is not implemented for embedding")
        heads = model.num_attention_heads + 2 * model.num_key_value_heads
        self.widest = max(heads * model.head_dim, 2 * model.intermediate_size, self.hidden_size)

    def hidden_states(self, w: nn.Weights, texts: Texts) -> Value:
        model, w = self.model, w["model"] if "model.norm.weight" in w else w
        x = model.embed(w["embed_tokens"], texts.tokens)
        for layer in w["layers"].each(model.num_hidden_layers):
            x = x + self.attention(layer["self_attn"], model.norm(layer["input_layernorm"], x), texts)
            x = x + model.mlp(layer, model.norm(layer["post_attention_layernorm"], x))
        return model.norm(w["norm"], x)

    def attention(self, w: nn.Weights, x: Value, texts: Texts) -> Value:
        """It is causal and the padding comes last, so it needs no mask."""
        model = self.model
        assert model.rope is not None
        q, k, v = (texts.by_text(y, *y.shape[1:]) for y in model.project(w, x, bias=model.attention_bias))
        cos, sin = model.rope.tables(texts)
        q, k = (
            ir.rope(model.norm(w[name], y), cos, sin, interleaved=False)
            for name, y in (("q_norm", q), ("k_norm", k))
        )
        mixed = texts.by_token(ir.attention(q, k, v, causal_offset=0))
        return nn.linear(w["o_proj"], mixed, self.hidden_size, bias=model.attention_bias)
