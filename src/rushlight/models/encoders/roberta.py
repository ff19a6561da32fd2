"""RoBERTa and XLM-RoBERTa: BERT with positions that count on from the padding token's id."""

from __future__ import annotations

from typing import ClassVar

from rushlight import ir, nn
from rushlight.checkpoints.settings import Settings
from rushlight.core.dtypes import DType
from rushlight.ir import Value
from rushlight.models.encoders.bert import Bert
from rushlight.nn.texts import Texts


class Roberta(Bert):
    model_types: ClassVar[tuple[str, ...]] = ("xlm-roberta", "roberta", "camembert")
    prefix: ClassVar[str] = "roberta"

    def __init__(self, config: Settings) -> None:
        super().__init__(config)
        self.pad_token_id = config.count("pad_token_id", 1, least=0, most=self.max_position_embeddings - 2)
        self.longest = self.max_position_embeddings - self.pad_token_id - 1

    def positions(self, texts: Texts) -> Value:
        """A padding token that a text spells out is not counted."""
        counts = ir.cast(ir.apply("ne", texts.by_text(texts.tokens), self.pad_token_id), DType.I32)
        return ir.scan("add", counts, 1) * counts + self.pad_token_id

    def score(self, w: nn.Weights, texts: Texts) -> Value:
        x = self.dense(w["classifier.dense"], texts.pool(self.hidden_states(w, texts), "cls"))
        return nn.linear(w["classifier.out_proj"], ir.apply("tanh", x), 1, bias=True)
