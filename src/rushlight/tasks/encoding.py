"""An encoder with its weights and tokenizer, and running it over any number of texts."""

from __future__ import annotations

import logging
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from rushlight import ir, nn
from rushlight.api.model import Model
from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.safetensors_tensors import SafetensorsTensors
from rushlight.checkpoints.tensors import Form
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import Error, InputError, UnsupportedError
from rushlight.core.progress import progress
from rushlight.llm.sampling import check_number
from rushlight.models import encoders
from rushlight.nn.texts import SHORTEST, Texts
from rushlight.plan.profile import Profile
from rushlight.plan.schema import Plan, Weights
from rushlight.runtime.executor import Executable
from rushlight.runtime.gpu import Gpu
from rushlight.runtime.results import Pending
from rushlight.tasks.tokens import TextTokenizer, Tokens

Item = TypeVar("Item")
Head = Callable[[encoders.Encoder, nn.Weights, Texts], ir.Value]
"""Gives a row of results for each text."""

METHOD = "forward"

# Buffers are made for the longest text, and some models claim a limit of 32,768 tokens or more.
_LONGEST_DEFAULT = 8192
_SHORTEST_LIMIT = 8
# The tokens in a batch. A CPU takes seconds over a small one, and Ctrl-C waits for it.
_GPU_TOKENS = 8192
_SOFTWARE_TOKENS = 512
_TEXTS_SORTED_TOGETHER = 8192
# The host tokenises the next texts while the device works through these.
_BATCHES_IN_FLIGHT = 4

# Settings of sentence-transformers that would change what the model is given, or which output is taken.
_PLAIN_TEXT: dict[str, tuple[object, ...]] = {
    "transformer_task": ("feature-extraction", "sequence-classification"),
    **dict.fromkeys(("processing_kwargs", "tokenizer_args", "processor_kwargs"), ({},)),
    **dict.fromkeys(("config_args", "config_kwargs"), ({},)),
}


class TextModel:
    """All that is known of an embedder or a reranker without a device."""

    def __init__(
        self,
        repository: Repository,
        config: Mapping[str, Any],
        head: Head,
        *,
        weights: str | None,
        precision: DType,
        max_seq_length: int | None,
    ) -> None:
        self.name = Path(repository.name).resolve().name
        self.encoder = encoder = encoders.from_config(config)
        self._head, self._precision = head, precision
        own, usual = map(repository.settings, ("sentence_bert_config.json", "tokenizer_config.json"))
        own.require_fixed(_PLAIN_TEXT)
        if "message" in own.section("modality_config"):
            raise UnsupportedError("it puts its texts through a chat template, which is not implemented")
        usual.require_fixed({"truncation_side": ("right",)})
        self.tokenizer = TextTokenizer(repository, lower_case=own.flag("do_lower_case"))
        if max_seq_length is None:
            stated = own.optional_count("max_seq_length") or usual.number("model_max_length", encoder.longest)
            max_seq_length = max(_SHORTEST_LIMIT, int(min(stated, encoder.longest, _LONGEST_DEFAULT)))
        check_number("max_seq_length", max_seq_length, _SHORTEST_LIMIT, encoder.longest, whole=True)
        self.max_seq_length = int(max_seq_length)
        self._tensors = SafetensorsTensors(
            repository, "f32" if weights is None else weights, tied=True, ignored=encoder.ignored_tensors
        )
        self._tensors.quantize(lambda: self._trace(SHORTEST)[1])

    def compile(self, profile: Profile, tokens: int = _GPU_TOKENS) -> tuple[Plan, Weights]:
        """For batches of up to `tokens`, or of one text where that is longer."""
        fitting = profile.binding_bytes // (4 * self.encoder.widest)
        graph, _ = self._trace(min(_SOFTWARE_TOKENS if profile.software else tokens, fitting))
        try:
            return Model({METHOD: graph}, self._precision).compile(profile)
        except UnsupportedError as error:
            reason = str(error).partition("; lower the inputs' bounds")[0]
            raise UnsupportedError(
                f"texts of {self.max_seq_length} tokens do not fit this device: {reason}; "
                "lower `max_seq_length` (--max-seq-length)"
            ) from error

    def _trace(self, most_tokens: int) -> tuple[ir.Graph, dict[str, Form]]:
        weights = nn.Weights(self._tensors)

        def build(trace: ir.Trace) -> ir.Graph:
            texts = Texts(trace, self.max_seq_length, most_tokens)
            return texts.finish(self._head(self.encoder, weights, texts))

        graph = ir.trace(build)
        weights.require_all_used()
        return graph, weights.forms


class Batcher:
    """A `TextModel` on a device. Calls leave no state there, so threads may share it."""

    def __init__(self, model: TextModel, gpu: Gpu) -> None:
        self.executable = Executable(gpu, *model.compile(gpu.profile))
        self._model = model
        method = self.executable.plan.methods[METHOD]
        self._most_tokens = method.inputs[0].largest[0]
        self.width = method.outputs[0].largest[1]  # type: ignore[union-attr]

    def run(
        self, items: Sequence[Item], tokenize: Callable[[Sequence[Item]], list[Tokens]], title: str | None
    ) -> Array:
        """f32 `[items, width]`. With a `title`, a terminal shows the progress."""
        results = np.empty((len(items), self.width), np.float32)
        running: deque[tuple[list[int], Pending]] = deque()
        ahead = 1 if self.executable.gpu.profile.software else _BATCHES_IN_FLIGHT
        with progress(title, len(items)) if title else nullcontext(bool) as advance:

            def finish_oldest() -> None:
                rows, call = running.popleft()
                [results[rows]] = call.result()
                advance(len(rows))

            try:
                for rows, inputs in self._batches(items, tokenize):
                    if len(running) == ahead:
                        finish_oldest()
                    running.append((rows, self.executable.submit(METHOD, inputs)))
                while running:
                    finish_oldest()
            except Exception:
                for _, call in running:  # That gives their buffers back.
                    with suppress(Error):
                        call.result()
                raise
        if not np.isfinite(results).all():
            raise Error('the model gave a NaN or an infinite value; try weights="f32" and precision="f32"')
        return results

    def _batches(
        self, items: Sequence[Item], tokenize: Callable[[Sequence[Item]], list[Tokens]]
    ) -> Iterator[tuple[list[int], list[Array]]]:
        """Each batch's places among the items, and its inputs."""
        for start in range(0, len(items), _TEXTS_SORTED_TOGETHER):
            texts = tokenize(items[start : start + _TEXTS_SORTED_TOGETHER])
            for batch in group_by_length([len(text.ids) for text in texts], self._most_tokens):
                yield [start + i for i in batch], self._inputs([texts[i] for i in batch])

    def _inputs(self, texts: Sequence[Tokens]) -> list[Array]:
        """As `Texts` declares them. The first text is the longest."""
        length, vocab_size = max(len(texts[0].ids), SHORTEST), self._model.encoder.vocab_size
        if not texts[-1].ids:
            raise InputError("a text is empty, and this model has no special token to stand for it")
        tokens, spans = np.zeros((len(texts), length), np.int32), []
        for row, text in zip(tokens, texts, strict=True):
            count = len(text.ids)
            row[:count] = text.ids
            spans.append((count, min(text.prompt_length, count - 1), text.second_start or length))
        if (highest := tokens.max()) >= vocab_size:
            raise InputError(f"the tokenizer gave the id {highest}, but the model has {vocab_size} tokens")
        return [tokens.ravel(), np.arange(length, dtype=np.int32), np.array(spans, np.int32)]


def group_by_length(lengths: Sequence[int], most_tokens: int) -> Iterator[list[int]]:
    """Batches of positions in `lengths`, longest first. One ends when it is full or would be much padded."""
    batch: list[int] = []
    padding = 0
    for position in sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True):
        width = max(lengths[batch[0] if batch else position], SHORTEST)
        padding += width - lengths[position]
        if batch and ((len(batch) + 1) * width > most_tokens or padding > most_tokens // 16):
            yield batch
            batch, padding = [], 0
        batch.append(position)
    if batch:
        yield batch


def report_truncation(count: int, total: int, what: str, limit: int) -> None:
    if count:
        logging.getLogger("rushlight").warning(
            "rushlight: %d of %d %s had more than %d tokens, and the rest was cut off",
            count,
            total,
            what,
            limit,
        )
