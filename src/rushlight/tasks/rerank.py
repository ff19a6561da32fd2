"""`rushlight.Reranker`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Self

from rushlight.api.device import Device, gpu_of
from rushlight.checkpoints.settings import Settings
from rushlight.core.dtypes import Array, float_type
from rushlight.core.errors import InputError, UnsupportedError
from rushlight.formats.files import blaming
from rushlight.tasks.encoding import Batcher, TextModel, report_truncation
from rushlight.tasks.kinds import Name, open_checkpoint
from rushlight.tasks.sentence_modules import Prompts
from rushlight.tasks.tokens import Tokens, as_list


class Reranker:
    """A cross-encoder on a GPU, which reads a query together with each passage. Threads may share one.

    Args:
        model: a Hugging Face name or a folder, of a BERT, RoBERTa, XLM-RoBERTa or MPNet with one label.
        revision: a branch, tag or commit on the Hugging Face Hub.
        device: by default, one shared device on the best adapter.
        weights: "f32" (the default), "f16", "int8" or "int4".
        precision: "f16" rounds the operands of matrix products to f16.
        max_seq_length: the tokens at which a pair is cut. By default the model's own limit, up to 8,192.
    """

    def __init__(
        self,
        model: Name,
        *,
        revision: str | None = None,
        device: Device | None = None,
        weights: str | None = None,
        precision: str = "f32",
        max_seq_length: int | None = None,
    ) -> None:
        activations, gpu = float_type("precision", precision), gpu_of(device)
        with blaming(model):
            repository, config = open_checkpoint(model, revision, "reranker")
            if (labels := len(Settings(config, "config.json").section("id2label"))) > 1:
                raise UnsupportedError(f"it is a classifier with {labels} labels, and a reranker has one")
            self._prompt = Prompts(repository).choose()
            self._model = TextModel(
                repository,
                config,
                lambda encoder, w, texts: encoder.score(w, texts),
                weights=weights,
                precision=activations,
                max_seq_length=max_seq_length,
            )
            self._batcher = Batcher(self._model, gpu)

    @property
    def name(self) -> str:
        """The model's own name, without its owner or folder."""
        return self._model.name

    @property
    def max_seq_length(self) -> int:
        return self._model.max_seq_length

    def score(self, query: str, passages: Iterable[str], *, show_progress_bar: bool = True) -> Array:
        """f32 `[passages]`: the logits, higher for a better answer. It warns if it cuts any pair."""
        items, truncated = _checked(query, passages), 0

        def tokenize(some: Sequence[str]) -> list[Tokens]:
            nonlocal truncated
            pairs = self.tokenize(query, some)
            truncated += sum(pair.truncated for pair in pairs)
            return pairs

        scores = self._batcher.run(items, tokenize, "Reranking" if show_progress_bar else None)
        report_truncation(truncated, len(items), "pairs", self.max_seq_length)
        return scores[:, 0]

    def tokenize(self, query: str, passages: Iterable[str]) -> list[Tokens]:
        """Each pair as the model will see it: its `ids`, and whether it was `truncated`."""
        passages = _checked(query, passages)
        return self._model.tokenizer.pairs(self._prompt + query, passages, self.max_seq_length)

    def close(self) -> None:
        """Return the model's GPU memory."""
        self._batcher.executable.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _checked(query: object, passages: object) -> list[str]:
    items = as_list("passages", passages)
    for item in (query, *items):
        if not isinstance(item, str):
            raise InputError(f"the query and each passage must be a string, not {item!r:.60}")
    return list(map(str, items))
