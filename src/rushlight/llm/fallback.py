"""An architecture that has no family of ours, run by exporting Transformers' own code.

Its quantised weights and its plan are cached, so a later start imports neither torch nor Transformers.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from rushlight import ir
from rushlight.checkpoints.lora import Lora
from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.settings import Settings
from rushlight.checkpoints.shards import are_shards_local, find_shards
from rushlight.checkpoints.tensors import Form
from rushlight.core.batch import METHOD
from rushlight.core.dtypes import DType
from rushlight.core.errors import InputError, UnsupportedError
from rushlight.llm.fallback_weights import TracedTensors
from rushlight.llm.plans import kept_decoder
from rushlight.llm.runner import Decoder
from rushlight.plan.profile import Profile

# Raise it when `TracedTensors` comes to take other matrices, or to name them otherwise.
_CACHE_VERSION = 1
# One export serves every device, so a step must fit a browser's limits.
_CHUNK = 512
_CAUSAL_CLASSES = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_sequence_length")


class Fallback:
    """It checks what it can without importing Transformers, which takes seconds."""

    def __init__(
        self, repository: Repository, config: Mapping[str, Any], weights: str | None, lora: Lora | None
    ) -> None:
        self._repository, self._config = repository, config
        settings = Settings(config, "config.json")
        with self._explained():
            classes = settings.get("architectures") or [_CAUSAL_CLASSES[0]]
            is_causal = isinstance(classes, list) and str(classes[0]).endswith(_CAUSAL_CLASSES)
            if not is_causal or settings.flag("is_encoder_decoder"):
                raise UnsupportedError(f"{classes!r:.80} is not a causal language model")
            if lora:
                raise UnsupportedError("only those take an adapter; merge it into the model with PEFT")
            unquantized = "; use the model's original bf16, f16 or f32 checkpoint"
            settings.require_fixed({"quantization_config": (), "quantization": ()}, unquantized)
            self._version = _transformers_version()
            if not are_shards_local(repository):  # Nobody should wait for a download that is then refused.
                self._read_config()
        text = Settings(settings.section("text_config") or config, "config.json")
        self.longest_context = next(filter(None, map(text.optional_count, _CONTEXT_NAMES)), None)
        self._tensors = TracedTensors(repository, weights)
        self._graph = cache(self._trace)
        self._is_announced = False

    def compile(
        self, profile: Profile, lanes: int | None, *, context: int, cache_dtype: DType, precision: DType
    ) -> Decoder:
        """There is one lane, however many are asked for."""

        def survey() -> dict[str, Form]:
            self._graph(context, cache_dtype)
            return self._tensors.weights.forms

        def make() -> Decoder:
            from rushlight.api.model import Model  # The compiler, which a kept plan does without.
            from rushlight.llm.exported import exported_decoder

            model = Model({METHOD: self._graph(context, cache_dtype)}, precision)
            self._tensors.release_originals()
            return exported_decoder(model, context, profile, lanes)

        if context > (self.longest_context or context):  # It may have learned a vector for each position.
            raise InputError(f"it takes a context of at most {self.longest_context}; lower `context`")
        with self._explained():
            if self._tensors.cache_entry() is None:
                self._tensors.quantize(survey, ascii((_CACHE_VERSION, self._version, self._config)))
            decoder = kept_decoder(self._tensors, ascii((context, cache_dtype, precision, profile)), "", make)
        if not self._is_announced:
            self._is_announced = True
            logging.getLogger("rushlight").warning(
                "rushlight: %s has no family of ours, so it runs as Transformers %s defines it, "
                "one sequence at a time",
                self._config["model_type"],
                self._version,
            )
        return decoder

    def _read_config(self) -> Any:
        from rushlight.frontends.export.causal_lm import read_config

        return read_config(self._config)

    def _trace(self, context: int, cache_dtype: DType) -> ir.Graph:
        from rushlight.frontends.export.causal_lm import CausalLM

        model = CausalLM(find_shards(self._repository)[0].parent, self._read_config())
        return self._tensors.adopt(model.trace(context, min(context, _CHUNK), cache_dtype))

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except UnsupportedError as error:
            raise UnsupportedError(
                f"Rushlight has no family for the model_type {self._config['model_type']!r:.60}, and {error}"
            ) from error.__cause__


def _transformers_version() -> str:
    from importlib import metadata

    try:
        metadata.version("torch")
        return metadata.version("transformers")
    except metadata.PackageNotFoundError:
        raise UnsupportedError(
            'to run it as Transformers defines it, pip install "rushlight[transformers]"'
        ) from None
