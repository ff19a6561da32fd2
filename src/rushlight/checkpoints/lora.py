"""A LoRA adapter as PEFT saves it."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import safetensors.numpy

from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.settings import Settings
from rushlight.checkpoints.shards import Shards
from rushlight.checkpoints.tensors import ENCODER_TENSORS, Shape, some, text_name
from rushlight.core.disk import replacing
from rushlight.core.dtypes import Array
from rushlight.core.errors import FormatError, UnsupportedError

CONFIG = "adapter_config.json"
_WEIGHTS = "adapter_model.safetensors"
_PREFIX = "base_model.model."

# Settings that would change the model, each with the values that leave it a plain LoRA.
_FIXED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    # The other ways to start also change the base model's weights.
    "init_lora_weights": (True, False, "gaussian", "eva", "orthogonal"),
    **dict.fromkeys(("use_dora", "use_qalora", "fan_in_fan_out", "use_bdlora"), (False,)),
    **dict.fromkeys(("layer_replication", "alora_invocation_tokens", "target_parameters"), ([],)),
    **dict.fromkeys(("trainable_token_indices", "arrow_config"), ([], {})),
}


class LowRank(NamedTuple):
    """What is added to a weight: `up [N, r] @ down [r, K]`. `up` and `bias` carry the adapter's scaling."""

    down: Array
    up: Array
    bias: Array | None


class Lora:
    def __init__(self, repository: Repository) -> None:
        if (values := repository.json(CONFIG)) is None:
            raise repository.lacks(f"it has no {CONFIG}", "give a folder that PEFT's save_pretrained wrote")
        self._config = Settings(values, CONFIG)
        self._config.require_fixed(
            _FIXED, "; merge the adapter with PEFT's merge_and_unload, and load the result"
        )
        if (path := repository.find(_WEIGHTS)) is None:
            raise repository.lacks(f"it has no {_WEIGHTS}", "save the adapter as safetensors")
        self._shards = Shards([path])
        self.fingerprint = ascii((values, self._shards.stamps))
        self._saved_modules: dict[str, str] = {}
        """Each tensor's module as the config knows it, which in a multimodal model is by a longer name."""
        for stored in self._shards.names:
            saved = stored.removeprefix(_PREFIX).replace(".base_layer.", ".")
            self._shards.rename(stored, text_name(saved))
            self._saved_modules[text_name(saved)] = saved.rpartition(".")[0].removesuffix(".lora_A")
        self._shards.hide(*(name for name in self._shards.names if re.fullmatch(ENCODER_TENSORS, name)))

    def replacement(self, name: str, shape: Shape, used: set[str]) -> Array | None:
        """A tensor that the adapter holds whole, as it does for `modules_to_save` and trained biases."""
        return self._read(name, shape, used) if name in self._shards else None

    def is_copy(self, name: str) -> bool:
        """Whether a tensor is of a module in `modules_to_save`, which PEFT trains apart from the original."""
        copied = self._config.get("modules_to_save")
        module = self._saved_modules.get(name, "")
        return isinstance(copied, list) and any(module.endswith(str(ending)) for ending in copied)

    def low_rank(self, module: str, shape: Shape, used: set[str]) -> LowRank | None:
        """For a linear layer's weight."""
        (down, up), bias = factor_names(module), f"{module}.lora_B.bias"
        if down not in self._shards:
            return None
        rank, scaling = self._rank_and_scaling(self._saved_modules[down])
        return LowRank(
            self._read(down, (rank, shape[1]), used),
            self._read(up, (shape[0], rank), used) * scaling,
            self._read(bias, shape[:1], used) * scaling if bias in self._shards else None,
        )

    def embedding_low_rank(self, module: str, shape: Shape, used: set[str]) -> LowRank | None:
        """PEFT keeps an embedding's factors transposed."""
        if (up := f"{module}.lora_embedding_A") not in self._shards:
            return None
        rank, scaling = self._rank_and_scaling(self._saved_modules[up])
        down = self._read(f"{module}.lora_embedding_B", (shape[1], rank), used)
        return LowRank(down.T, self._read(up, (rank, shape[0]), used).T * scaling, None)

    def require_all_used(self, used: Collection[str]) -> None:
        if spare := [name for name in self._shards.names if name not in used]:
            raise UnsupportedError(
                f"the adapter holds {some(spare)}, which this model has no place for; "
                "load it with the model that it was trained on"
            )

    def _read(self, name: str, shape: Shape, used: set[str]) -> Array:
        try:
            self._shards.check(name, shape)
        except FormatError as error:
            raise FormatError(f"the adapter does not fit this model: {error}") from error
        used.add(name)
        if not np.isfinite(values := self._shards.read(name)).all():
            raise FormatError(f"the adapter's {name} holds a NaN or an infinite value")
        return values

    def _rank_and_scaling(self, module: str) -> tuple[int, np.float32]:
        own = {
            name: self._own(setting, module, name)
            for name, setting in (("r", "rank_pattern"), ("lora_alpha", "alpha_pattern"))
        }
        settings = Settings(own, CONFIG)
        rank, alpha = settings.count("r", 8), settings.number("lora_alpha", 8)
        return rank, np.float32(alpha / (math.sqrt(rank) if self._config.flag("use_rslora") else rank))

    def _own(self, patterns: str, module: str, usual: str) -> object:
        """A module's own value of a setting, by the first pattern that matches the end of its name."""
        for pattern, value in self._config.section(patterns).items():
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module):
                    return value
            except re.error as error:
                raise FormatError(f"{patterns} in {CONFIG} has the invalid pattern {pattern!r}") from error
        return self._config.get(usual)


def factor_names(module: str) -> tuple[str, str]:
    """Of a linear layer's `down`, and of its `up`."""
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def write_lora(
    folder: Path, factors: Mapping[str, Array], alpha: float, base: str, revision: str | None
) -> None:
    """The config goes last, so that a folder that has one holds a whole adapter."""
    modules = [name.partition(".lora_A.")[0] for name in factors if ".lora_A." in name]
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "revision": revision,
        "r": len(factors[factor_names(modules[0])[0]]),
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "target_modules": modules,
        "inference_mode": True,
    }
    with replacing(folder / _WEIGHTS) as stream:
        stream.write(
            safetensors.numpy.save({_PREFIX + name: x for name, x in factors.items()}, {"format": "pt"})
        )
        (folder / CONFIG).unlink(missing_ok=True)
    with replacing(folder / CONFIG) as stream:
        stream.write(json.dumps(config, indent=2).encode() + b"\n")
