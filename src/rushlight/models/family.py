"""What every family of language models provides."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight import nn
from rushlight.checkpoints.gguf_tensors import GgufNames
from rushlight.checkpoints.settings import Settings
from rushlight.ir import Value
from rushlight.models.gguf import GgufSettings


class Family:
    """One model's architecture. A subclass reads its `config.json` and refuses what it does not implement."""

    title: ClassVar[str]
    """As the manual lists it."""
    model_types: ClassVar[tuple[str, ...]]
    architectures: ClassVar[tuple[str, ...]]
    """Its classes in Transformers."""
    defaults: ClassVar[dict[str, Any]] = {}
    """What Transformers assumes where `config.json` is silent."""
    gguf_architectures: ClassVar[tuple[str, ...]] = ()
    quant_methods: ClassVar[tuple[str, ...]] = ()
    """Those of `quantization_config` that are particular to it."""
    ignored_tensors: str = r".*\.rotary_emb\.inv_freq"
    """A pattern for the tensors that a checkpoint may hold and the model does not read."""

    def __init__(self, config: Settings) -> None:
        self.vocab_size = config.count("vocab_size")
        self.max_position_embeddings = config.count("max_position_embeddings")
        self.tie_word_embeddings = config.flag("tie_word_embeddings")

    def logits(self, w: nn.Weights, batch: nn.Batch) -> Value:
        """`[R, vocab_size]`, for the rows that the batch wants."""
        raise NotImplementedError

    @classmethod
    def config_from_gguf(cls, gguf: GgufSettings) -> dict[str, Any]:
        """The `config.json` that a GGUF file's metadata stands for."""
        raise NotImplementedError

    def gguf_names(self) -> GgufNames:
        raise NotImplementedError
