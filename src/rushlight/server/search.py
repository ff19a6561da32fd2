"""`/v1/embeddings`, and `/v1/rerank` as Cohere and Jina have it."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate, chain
from typing import Annotated, Any, Literal, TypeVar

import numpy as np
from pydantic import Field
from pydantic_core import to_json

from rushlight.core.dtypes import Array
from rushlight.core.errors import Error
from rushlight.server.catalog import Catalog, Served
from rushlight.server.jobs import Job, Usage, WholeJob, new_id
from rushlight.server.records import Lenient, List, Request
from rushlight.server.refusals import Refusal
from rushlight.tasks.embed import Embedder
from rushlight.tasks.rerank import Reranker
from rushlight.tasks.tokens import Tokens

T = TypeVar("T")

_MOST_TEXTS = 2048
_LONGEST_TEXT = 100_000
_MOST_PAIR_CHARACTERS = 4_000_000
# A long job is done in runs of about this size, to bound the tokenizer's memory and let others in between.
_RUN_CHARACTERS, _RUN_TOKENS = 1 << 17, 1 << 15

_Text = Annotated[str, Field(max_length=_LONGEST_TEXT)]
_Some = Annotated[List[T], Field(min_length=1, max_length=_MOST_TEXTS)]


class Embeddings(Request):
    input: _Some[_Text] | _Some[List[int]] | List[int] | _Text
    dimensions: Annotated[int, Field(ge=1)] | None = None
    encoding_format: Literal["float", "base64"] | None = None
    prompt_name: str | None = None

    def prepare(self, catalog: Catalog) -> Job:
        served = catalog.find(Embedder, self.model)
        if (self.dimensions or 0) > served.model.dimensions:
            message = f"dimensions must be at most the model's {served.model.dimensions}"
            raise Refusal(400, message, param="dimensions")
        given: Any = self.input
        texts = [given] if isinstance(given, str) or not given or isinstance(given[0], int) else given
        runs = (served.model.tokenize(run, prompt_name=self.prompt_name) for run in _runs(texts, len))
        return _EmbeddingJob(self, served, list(chain.from_iterable(runs)))


class _EmbeddingJob(WholeJob):
    def __init__(self, asked: Embeddings, served: Served[Embedder], texts: list[Tokens]) -> None:
        super().__init__(served.name)
        self._asked, self._served, self._texts = asked, served, texts
        self._vectors: list[Array] = []

    @property
    def usage(self) -> Usage:
        return Usage(sum(len(text.ids) for text in self._texts[: len(self._vectors)]))

    def work(self) -> None:
        for run in _runs(self._texts, lambda text: len(text.ids), _RUN_TOKENS):
            if not self.is_closed:
                self._vectors.extend(_embed_together(self._served, _Order(run, self._asked.dimensions)))

    def body(self) -> bytes:
        def entry(index: int, vector: Array) -> bytes:
            is_packed = self._asked.encoding_format == "base64"
            numbers = base64.b64encode(vector.astype("<f4").tobytes()) if is_packed else vector.tolist()
            truncated = self._texts[index].truncated
            return to_json(
                {"object": "embedding", "index": index, "embedding": numbers, "truncated": truncated}
            )

        # One call for millions of numbers would hold Python's lock, and with it the event loop.
        entries = b",".join(entry(*each) for each in enumerate(self._vectors))
        rest = to_json({"object": "list", "model": self.model, "usage": _counts(self.usage)})
        return b'{"data":[' + entries + b"]," + rest.removeprefix(b"{")


@dataclass(eq=False)
class _Order:
    texts: Sequence[Tokens]
    dimensions: int | None
    vectors: Array | None = None


def _embed_together(served: Served[Embedder], own: _Order) -> Array:
    """Whoever has the turn embeds all that waits, so that many small requests still fill the GPU."""

    def embed(texts: Sequence[Tokens]) -> Array:
        return served.model.embed(texts, truncate_dim=own.dimensions, show_progress_bar=False)

    served.waiting.append(own)
    with served.turn:
        if own in served.waiting:
            orders = [order for order in list(served.waiting) if order.dimensions == own.dimensions]
            for order in orders:
                served.waiting.remove(order)
            with suppress(Error):  # Each then runs alone, so that only the one at fault fails.
                vectors = embed([text for order in orders for text in order.texts])
                for order, end in zip(orders, accumulate(len(order.texts) for order in orders), strict=True):
                    order.vectors = vectors[end - len(order.texts) : end]
        return embed(own.texts) if own.vectors is None else own.vectors


class _Document(Lenient):
    text: _Text


class Reranking(Request):
    query: _Text
    documents: _Some[_Text | _Document]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool | None = None

    def prepare(self, catalog: Catalog) -> Job:
        passages = [each if isinstance(each, str) else each.text for each in self.documents]
        if sum(len(self.query) + len(passage) for passage in passages) > _MOST_PAIR_CHARACTERS:
            message = (
                f"the pairs of query and document have over {_MOST_PAIR_CHARACTERS} characters; send fewer"
            )
            raise Refusal(400, message, code="request_too_large", param="documents")
        return _RerankingJob(self, catalog.find(Reranker, self.model), passages)


class _RerankingJob(WholeJob):
    def __init__(self, asked: Reranking, served: Served[Reranker], passages: list[str]) -> None:
        super().__init__(served.name)
        self._asked, self._served, self._passages = asked, served, passages
        self._pairs: list[Tokens] = []
        self._logits: list[float] = []

    @property
    def usage(self) -> Usage:
        return Usage(sum(len(pair.ids) for pair in self._pairs))

    def work(self) -> None:
        query, reranker = self._asked.query, self._served.model
        for run in _runs(self._passages, lambda passage: len(query) + len(passage)):
            with self._served.turn:
                if not self.is_closed:
                    self._pairs += reranker.tokenize(query, run)
                    self._logits += reranker.score(query, run, show_progress_bar=False).tolist()

    def body(self) -> bytes:
        logits = np.array(self._logits)
        scores, results = np.exp(-np.logaddexp(0, -logits)).tolist(), []  # A sigmoid that cannot overflow.
        for index in np.argsort(-logits, kind="stable")[: self._asked.top_n].tolist():
            result = {
                "index": index,
                "relevance_score": scores[index],
                "truncated": self._pairs[index].truncated,
            }
            document = {"document": {"text": self._passages[index]}} if self._asked.return_documents else {}
            results.append(result | document)
        usage = _counts(self.usage)
        return to_json({"id": new_id("rerank-"), "model": self.model, "results": results, "usage": usage})


def _runs(items: Sequence[T], size: Callable[[T], int], most: int = _RUN_CHARACTERS) -> Iterator[Sequence[T]]:
    start = total = 0
    for end, item in enumerate(items, 1):
        if (total := total + size(item)) >= most or end == len(items):
            yield items[start:end]
            start, total = end, 0


def _counts(usage: Usage) -> dict[str, int]:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), usage.prompt_tokens)
