"""`rushlight.Embedder`."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from numbers import Integral
from typing import Self

import numpy as np

from rushlight.api.device import Device, gpu_of
from rushlight.core.dtypes import Array, float_type
from rushlight.core.errors import InputError
from rushlight.formats.files import blaming
from rushlight.llm.sampling import check_number
from rushlight.tasks.encoding import Batcher, TextModel, report_truncation
from rushlight.tasks.kinds import Name, open_checkpoint
from rushlight.tasks.sentence_modules import Prompts, SentenceModules
from rushlight.tasks.tokens import Tokens, as_list

Text = str | Sequence[int] | Tokens


class Embedder:
    """A sentence-transformers model on a GPU. Threads may share one.

    Args:
        model: a Hugging Face name or a folder, of BERT, RoBERTa, XLM-RoBERTa, MPNet or Qwen3.
        revision: a branch, tag or commit on the Hugging Face Hub.
        device: by default, one shared device on the best adapter.
        weights: "f32" (the default), "f16", "int8" or "int4".
        precision: "f16" rounds the operands of matrix products to f16.
        max_seq_length: the tokens at which a text is cut. By default the model's own limit, up to 8,192.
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
        gpu = gpu_of(device)
        self._model, self._modules, self._prompts = read_embedder(
            model, revision, weights, precision, max_seq_length
        )
        with blaming(model):
            self._batcher = Batcher(self._model, gpu)

    @property
    def name(self) -> str:
        """The model's own name, without its owner or folder."""
        return self._model.name

    @property
    def dimensions(self) -> int:
        """The width of a vector."""
        return min(self._batcher.width, self._modules.truncate_dim or self._batcher.width)

    @property
    def max_seq_length(self) -> int:
        return self._model.max_seq_length

    @property
    def prompts(self) -> dict[str, str]:
        """The model's prompts by name."""
        return dict(self._prompts.by_name)

    def embed(
        self,
        texts: str | Iterable[Text],
        *,
        prompt_name: str | None = None,
        prompt: str | None = None,
        truncate_dim: int | None = None,
        normalize_embeddings: bool = False,
        show_progress_bar: bool = True,
    ) -> Array:
        """f32 `[texts, dimensions]`, or `[dimensions]` for a single string. It warns if it cuts any text.

        Args:
            texts: any number of strings, lists of token ids, or results of `tokenize`.
            prompt_name: one of `prompts`, to go before each string. By default the model's default, if any.
            prompt: such a text itself.
            truncate_dim: keep only this many of the first dimensions. Vectors of length 1 stay so.
            normalize_embeddings: give the vectors length 1, even if the model does not.
            show_progress_bar: whether a long job shows one, if standard error is a terminal.
        """
        items = [texts] if isinstance(texts, str) else as_list("texts", texts)
        chosen, truncated = self._prompts.choose(prompt_name, prompt), 0
        width = self.dimensions if truncate_dim is None else truncate_dim
        check_number("truncate_dim", width, 1, self._batcher.width, whole=True)

        def tokenize(some: Sequence[object]) -> list[Tokens]:
            nonlocal truncated
            tokens = self._tokenize(some, chosen)
            truncated += sum(new.truncated and new is not old for old, new in zip(some, tokens, strict=True))
            return tokens

        vectors = self._batcher.run(items, tokenize, "Embedding" if show_progress_bar else None)
        report_truncation(truncated, len(items), "texts", self.max_seq_length)
        is_cut, vectors = width < vectors.shape[1], np.ascontiguousarray(vectors[:, :width])
        if is_cut if self._modules.normalizes else normalize_embeddings:
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return vectors[0] if isinstance(texts, str) else vectors

    def tokenize(
        self, texts: Iterable[Text], *, prompt_name: str | None = None, prompt: str | None = None
    ) -> list[Tokens]:
        """Each text as the model will see it: its `ids`, and whether it was `truncated`."""
        return self._tokenize(as_list("texts", texts), self._prompts.choose(prompt_name, prompt))

    def close(self) -> None:
        """Return the model's GPU memory."""
        self._batcher.executable.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _tokenize(self, items: Sequence[object], prompt: str) -> list[Tokens]:
        tokenizer = self._model.tokenizer
        unpooled = 0 if self._modules.include_prompt else tokenizer.prompt_length(prompt)
        strings = [prompt + item for item in items if isinstance(item, str)]
        encoded = iter(tokenizer.texts(strings, self.max_seq_length, unpooled))
        return [next(encoded) if isinstance(item, str) else self._from_ids(item) for item in items]

    def _from_ids(self, item: object) -> Tokens:
        if isinstance(item, Tokens):
            return item
        count, limit = self._model.encoder.vocab_size, self.max_seq_length
        ids = item.tolist() if isinstance(item, np.ndarray) else item
        if not isinstance(ids, list | tuple):
            raise InputError(f"a text must be a string or a list of token ids, not {item!r:.60}")
        if not ids or not all(isinstance(i, Integral) and 0 <= int(i) < count for i in ids):
            raise InputError(f"a list of token ids must hold integers from 0 to {count - 1}, not {ids!r:.60}")
        return Tokens(list(ids[:limit]), len(ids) > limit)


def read_embedder(
    model: Name, revision: str | None, weights: str | None, precision: str, max_seq_length: int | None
) -> tuple[TextModel, SentenceModules, Prompts]:
    """It touches no device. The small files come first, so that nobody downloads what is then refused."""
    activations = float_type("precision", precision)
    with blaming(model):
        repository, config = open_checkpoint(model, revision, "embedder")
        modules, prompts = SentenceModules(repository), Prompts(repository)
        found = TextModel(
            repository,
            config,
            modules.vectors,
            weights=weights,
            precision=activations,
            max_seq_length=max_seq_length,
        )
    return found, modules, prompts
