"""What every family of encoders provides."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import nn
from rushlight.checkpoints.settings import Settings
from rushlight.core.errors import UnsupportedError
from rushlight.ir import Value
from rushlight.nn.texts import Texts


class Encoder:
    """One model's architecture. A subclass reads its `config.json` and refuses what it does not implement."""

    model_types: ClassVar[tuple[str, ...]]
    defaults: ClassVar[dict[str, Any]] = {}
    """What Transformers assumes where `config.json` is silent."""
    ignored_tensors: ClassVar[str]
    """It matches the tensors that a checkpoint may hold and the model may leave unread."""
    widest: int
    """The most channels that a token has in any layer."""

    def __init__(self, config: Settings) -> None:
        self.vocab_size = config.count("vocab_size")
        self.hidden_size = config.count("hidden_size")
        self.longest = config.count("max_position_embeddings")
        """The most tokens in a text."""

    def hidden_states(self, w: nn.Weights, texts: Texts) -> Value:
        """`[B * L, hidden_size]`"""
        raise NotImplementedError

    def score(self, w: nn.Weights, texts: Texts) -> Value:
        """`[B, 1]`: the logit of a `ForSequenceClassification` model with one label."""
        raise UnsupportedError(f"a {self.model_types[0]} model is not implemented as a reranker")
