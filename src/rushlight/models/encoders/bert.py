"""BERT, and the many models that are published with its architecture, such as MiniLM, E5 and BGE."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import ir, nn
from rushlight.checkpoints.settings import Settings
from rushlight.core.dtypes import DType
from rushlight.core.errors import FormatError
from rushlight.ir import Value
from rushlight.models.encoders.encoder import Encoder
from rushlight.nn.encoder_layers import gelu, layer_norm
from rushlight.nn.texts import Texts

# It bounds what a damaged file can make us allocate before its tensors are checked.
_MOST_LAYERS = 4096

_FIXED: dict[str, tuple[object, ...]] = {
    "hidden_act": ("gelu",),
    "position_embedding_type": ("absolute",),
    "pruned_heads": ({},),
    **dict.fromkeys(("is_decoder", "add_cross_attention"), (False,)),
}


class Bert(Encoder):
    model_types: ClassVar[tuple[str, ...]] = ("bert",)
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 512}
    ignored_tensors = r"(\w+\.)?(pooler\..*|embeddings\.(position|token_type)_ids)|(cls|lm_head)\..*"
    prefix: ClassVar[str] = "bert"
    """Where a checkpoint that has a head keeps the rest."""

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        config.require_fixed(_FIXED)
        self.max_position_embeddings = self.longest
        self.intermediate_size = config.count("intermediate_size")
        self.num_hidden_layers = config.count("num_hidden_layers", most=_MOST_LAYERS)
        self.num_attention_heads = heads = config.count("num_attention_heads")
        if self.hidden_size % heads:
            raise FormatError(f"num_attention_heads ({heads}) must divide hidden_size ({self.hidden_size})")
        self.type_vocab_size = config.count("type_vocab_size", 2)
        self.layer_norm_eps = config.number("layer_norm_eps", 1e-12)
        self.widest = max(3 * self.hidden_size, self.intermediate_size)

    def hidden_states(self, w: nn.Weights, texts: Texts) -> Value:
        w = self.body(w)
        x = self.norm(w["embeddings.LayerNorm"], self.embed(w["embeddings"], texts))
        for layer in w["encoder.layer"].each(self.num_hidden_layers):
            x = self.attention(layer["attention"], x, texts, self.mask(w["encoder"], texts))
            inner = gelu(nn.linear(layer["intermediate.dense"], x, self.intermediate_size, bias=True))
            x = self.norm(layer["output.LayerNorm"], x + self.dense(layer["output.dense"], inner))
        return x

    def score(self, w: nn.Weights, texts: Texts) -> Value:
        x = self.dense(self.body(w)["pooler.dense"], texts.pool(self.hidden_states(w, texts), "cls"))
        return nn.linear(w["classifier"], ir.apply("tanh", x), 1, bias=True)

    def body(self, w: nn.Weights) -> nn.Weights:
        return w[self.prefix] if "embeddings.word_embeddings.weight" in w[self.prefix] else w

    def embed(self, w: nn.Weights, texts: Texts) -> Value:
        words = nn.embedding(w["word_embeddings"], texts.tokens, self.vocab_size, self.hidden_size)
        positions = w["position_embeddings"].array("weight", self.max_position_embeddings, self.hidden_size)
        x = self.add_types(w, texts.by_text(words, self.hidden_size), texts)
        return texts.by_token(x + ir.take(positions, self.positions(texts), checked=False))

    def add_types(self, w: nn.Weights, x: Value, texts: Texts) -> Value:
        table = w["token_type_embeddings"].array("weight", self.type_vocab_size, self.hidden_size)
        if self.type_vocab_size == 1:
            return x + table
        return x + ir.take(table, ir.cast(texts.is_second, DType.I32), checked=False)

    def positions(self, texts: Texts) -> Value:
        return texts.positions

    def mask(self, encoder: nn.Weights, texts: Texts) -> Value:
        """What a layer adds to its attention scores."""
        return texts.mask

    def attention(self, w: nn.Weights, x: Value, texts: Texts, mask: Value) -> Value:
        mixed = self.mix([w["self"][name] for name in ("query", "key", "value")], x, texts, mask)
        return self.norm(w["output.LayerNorm"], x + self.dense(w["output.dense"], mixed))

    def mix(self, projections: list[nn.Weights], x: Value, texts: Texts, mask: Value) -> Value:
        heads = self.num_attention_heads
        q, k, v = (texts.by_text(self.dense(w, x), heads, self.hidden_size // heads) for w in projections)
        return texts.by_token(ir.attention(q, k, v, mask))

    def dense(self, w: nn.Weights, x: Value) -> Value:
        return nn.linear(w, x, self.hidden_size, bias=True)

    def norm(self, w: nn.Weights, x: Value) -> Value:
        if "gamma" in w:  # Google's own checkpoints keep TensorFlow's names.
            gain, bias = (w.array(name, self.hidden_size) for name in ("gamma", "beta"))
            return ir.norm(x, gain, self.layer_norm_eps, center=True) + bias
        return layer_norm(w, x, self.layer_norm_eps)
