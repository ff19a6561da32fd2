"""MPNet: RoBERTa with no token types, and a learned bias for the distance between a query and a key."""

from __future__ import annotations

from typing import ClassVar

import numpy as np

from rushlight import ir, nn
from rushlight.checkpoints.settings import Settings
from rushlight.core.dtypes import Array
from rushlight.ir import Value
from rushlight.ir.movement import Copy
from rushlight.models.encoders.roberta import Roberta
from rushlight.nn.texts import Texts

_BUCKETS = 32


class MPNet(Roberta):
    model_types: ClassVar[tuple[str, ...]] = ("mpnet",)
    prefix: ClassVar[str] = "mpnet"

    def __init__(self, config: Settings) -> None:
        config.require_fixed({"relative_attention_num_buckets": (_BUCKETS,), "pad_token_id": (1,)})
        super().__init__(config)

    def add_types(self, w: nn.Weights, x: Value, texts: Texts) -> Value:
        return x

    def mask(self, encoder: nn.Weights, texts: Texts) -> Value:
        heads, reach = self.num_attention_heads, texts.context - 1
        table = encoder["relative_attention_bias"].array("weight", _BUCKETS, heads)
        buckets = ir.constant(_buckets(np.arange(-reach, reach + 1)))
        by_distance = ir.take(ir.transpose(table), buckets, 1, checked=False)
        bias = ir.strided(by_distance, (heads, texts.length, texts.length), (2 * reach + 1, -1, 1), reach)
        # With a copy of its own, each layer adds the two as it reads them. A sum that layers shared would be
        # stored, and it is as large as all the scores.
        return bias + Copy()(texts.mask)

    def attention(self, w: nn.Weights, x: Value, texts: Texts, mask: Value) -> Value:
        mixed = self.mix([w["attn"][name] for name in "qkv"], x, texts, mask)
        return self.norm(w["LayerNorm"], x + self.dense(w["attn.o"], mixed))


def _buckets(ahead: Array) -> Array:
    """For keys that far after their query. Each side has a bucket for 0 to 7, then two for each doubling."""
    starts = [*range(8), *np.ceil(8 * 2 ** (np.arange(8) / 2))]
    sided = np.searchsorted(starts, abs(ahead), side="right") - 1
    return np.asarray(sided + (ahead > 0) * (_BUCKETS // 2), np.int32)
