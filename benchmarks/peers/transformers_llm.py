"""Transformers in f32, on the very weights that a benchmark gives Rushlight: the check of its results."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from rushlight.frontends.hf.checkpoint import Checkpoint
from rushlight.frontends.hf.config import read_config
from rushlight.frontends.hf.decoder import lazy_tensors
from rushlight.frontends.hf.random_weights import RandomWeights
from transformers import AutoConfig, AutoModelForCausalLM

from rushlight.core.dtypes import DType
from rushlight.ir import Value


class Reference:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._device = "cuda" if torch.cuda.is_available() else "cpu"
        with torch.device(self._device):
            self._model = AutoModelForCausalLM.from_config(
                AutoConfig.for_model(**config), dtype=torch.float32
            )
        tensors = lazy_tensors(Checkpoint(read_config(config), DType.I4, RandomWeights(DType.I4).read))
        for name, parameter in self._model.eval().requires_grad_(False).named_parameters():
            parameter.copy_(self._dequantized(tensors[name]))

    def last_logits(self, tokens: list[int], count: int) -> np.ndarray:
        """The logits after each of the last `count` tokens."""
        ids = torch.tensor([tokens], device=self._device)
        return self._model(ids, logits_to_keep=count, use_cache=False).logits[0].cpu().numpy()

    def _dequantized(self, weight: Value) -> torch.Tensor:
        values, *scales = (
            torch.tensor(x.op.array(), device=self._device).float() for x in weight.inputs or [weight]
        )
        return values * scales[0].repeat_interleave(weight.op.group, dim=1) if scales else values
