"""Reads a language model, from a checkpoint or a `.pte`, without touching a device."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rushlight import ir
from rushlight.api.model import float_type
from rushlight.core import expr
from rushlight.core.dtypes import DType
from rushlight.core.errors import Error, InputError, UnsupportedError
from rushlight.frontends.hf.checkpoint import open_checkpoint, read_architecture
from rushlight.frontends.hf.repository import open_repository
from rushlight.ir.reference import evaluate
from rushlight.llm.decoder import METHOD, Decoder, checkpoint_decoder, with_choices
from rushlight.llm.defaults import Defaults, Options, Request, read_defaults, token_ids
from rushlight.llm.sampling import check_number
from rushlight.llm.tokenizer import Tokenizer, read_tokenizer
from rushlight.plan.profile import Profile

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    name: str
    """The model's own name, without its owner or folder."""
    decoder: Callable[[Profile], Decoder]
    """The profile decides how many tokens one call may take."""
    tokenizer: Tokenizer | None
    defaults: Defaults

    def reply_request(self, options: Options) -> Request:
        """Fine-tunes often name their end of turn only in the tokenizer, so a reply stops there too."""
        request, end_id = self.defaults.request(options), self.tokenizer.end_id if self.tokenizer else None
        return request if end_id is None else replace(request, stop_ids=request.stop_ids | {end_id})


def read_source(
    model: Name,
    *,
    weights: str | None = None,
    context: int | None = None,
    tokenizer: Name | None = None,
    kv_cache: str = "f16",
    precision: str = "f32",
) -> Source:
    cache_dtype, activations = float_type("kv_cache", kv_cache), float_type("precision", precision)
    if context is not None:
        check_number("context", context, 1, 1 << 24, whole=True)
        context = int(context)
    if isinstance(model, str | os.PathLike) and Path(model).suffix == ".pte" and not Path(model).is_dir():
        if weights is not None:
            raise InputError("a .pte keeps the weights that it was exported with; leave `weights` out")
        return _read_pte(model, context, tokenizer, cache_dtype, activations)
    given = None if tokenizer is None else _read_text_settings(tokenizer)[0]
    with _blaming(model):
        repository = open_repository(model)
        # The small files come first, so that nobody waits for a download that is then refused.
        config, defaults = read_architecture(repository), read_defaults(repository)
        text = given or read_tokenizer(repository)
        checkpoint = open_checkpoint(repository, config, weights)
    decoder = partial(checkpoint_decoder, checkpoint, context, cache_dtype, activations)
    return Source(Path(model).resolve().name, decoder, text, defaults)


def _read_text_settings(name: Name) -> tuple[Tokenizer, Defaults]:
    with _blaming(name):
        is_file = isinstance(name, str | os.PathLike) and Path(name).name == "tokenizer.json"
        repository = open_repository(Path(name).parent if is_file else name)
        if (tokenizer := read_tokenizer(repository)) is None:
            raise repository.lacks(
                "it has no tokenizer.json", "save the tokenizer with a current Transformers"
            )
        return tokenizer, read_defaults(repository)


def _read_pte(
    path: Name, context: int | None, name: Name | None, cache_dtype: DType, precision: DType
) -> Source:
    from rushlight.frontends.pte import load_pte  # Its lowerings are slow to import.

    graphs = load_pte(path, [], cache_dtype)
    with _blaming(path):
        capacity = _capacity(graphs.get(METHOD))
        if context is not None and context > capacity:
            raise InputError(f"it was exported with a context of {capacity}, so it cannot have {context}")
        stop_ids = _exported_stop_ids(graphs)
    decoder = with_choices(graphs[METHOD], context or capacity, precision)
    tokenizer, defaults = (None, Defaults()) if name is None else _read_text_settings(name)
    defaults = replace(defaults, stop_ids=defaults.stop_ids | stop_ids)
    return Source(Path(path).stem, lambda _: decoder, tokenizer, defaults)


def _capacity(graph: ir.Graph | None) -> int:
    """How many positions the KV cache holds."""
    if graph is not None and len(graph.inputs) == 2 and [x.dtype.is_float for x in graph.outputs] == [True]:
        tokens, position = (
            tuple(map(expr.upper, x.shape)) if x.dtype.is_integer else () for x in graph.inputs
        )
        lengths = [expr.upper(cache.shape[1]) for cache in graph.updates if cache.rank == 4]
        if lengths and tokens[:-1] == position == (1,):
            return min(lengths)
    raise UnsupportedError(
        "it is not a language model with a KV cache, from tokens [1, S] and a position [1] to logits; "
        "export it with ExecuTorch's LLM exporter and use_kv_cache, or run it with rushlight.load"
    )


def _exported_stop_ids(graphs: Mapping[str, ir.Graph]) -> frozenset[int]:
    ids: frozenset[int] = frozenset()
    for name in graphs.keys() & {"get_eos_ids", "get_eos_id"}:
        tensors = [array.reshape(-1).tolist() for array in evaluate(graphs[name].outputs, {}, expr.upper)]
        ids = ids.union(*(token_ids(value, name) for value in [*graphs[name].literals.values(), *tensors]))
    return ids


@contextmanager
def _blaming(name: Name) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise type(error)(f"cannot load {name}: {error}") from error.__cause__
