"""Reads a language model, from a checkpoint or a `.pte`, without touching a device.

The compiler and the lowerings are slow to import, so they are imported only where they are needed.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rushlight.checkpoints.repository import open_repository
from rushlight.checkpoints.tokenizer import Tokenizer, read_tokenizer
from rushlight.core.dtypes import DType, float_type
from rushlight.core.errors import InputError
from rushlight.formats.files import File, blaming
from rushlight.frontends.hf.checkpoint import Checkpoint, open_checkpoint, read_architecture
from rushlight.llm.defaults import Defaults, Options, Request, read_defaults
from rushlight.llm.plans import kept_plan
from rushlight.llm.sampling import check_number
from rushlight.plan.profile import Profile
from rushlight.plan.schema import Plan, Planner, Weights

Name = str | os.PathLike[str]


@dataclass(frozen=True)
class Source:
    name: str
    """The model's own name, without its owner or folder."""
    context: int
    plan: Planner
    tokenizer: Tokenizer | None
    defaults: Defaults

    def request(self, options: Options) -> Request:
        """A special token leaves no text to match, so a stop string that names one stops at its id."""
        request = self.defaults.request(options)
        named = self.tokenizer.special_ids(request.stop_strings) if self.tokenizer else frozenset()
        return replace(request, stop_ids=request.stop_ids | named)

    def reply_request(self, options: Options) -> Request:
        """Fine-tunes often name their end of turn only in the tokenizer, so a reply stops there too."""
        request, end_id = self.request(options), self.tokenizer.end_id if self.tokenizer else None
        return request if end_id is None else replace(request, stop_ids=request.stop_ids | {end_id})


def is_pte(model: object) -> bool:
    return isinstance(model, str | os.PathLike) and Path(model).suffix == ".pte" and not Path(model).is_dir()


def read_source(
    model: Name,
    *,
    data: File | Sequence[File] | None = None,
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
    if is_pte(model):
        if weights is not None:
            raise InputError("a .pte keeps the weights that it was exported with; leave `weights` out")
        return _read_pte(model, data, context, tokenizer, kv_cache, precision)
    if data:
        raise InputError("a checkpoint holds its own weights; leave `data` out, which is for a .pte")
    given = None if tokenizer is None else _read_text_settings(tokenizer)[0]
    with blaming(model):
        repository = open_repository(model)
        # The small files come first, so that nobody waits for a download that is then refused.
        config, defaults = read_architecture(repository), read_defaults(repository)
        text = given or read_tokenizer(repository)
        checkpoint = open_checkpoint(repository, config, weights)
    context = context or config.default_context
    settings = (context, cache_dtype, activations)
    plan = partial(kept_plan, checkpoint, repr(settings), partial(_plan_checkpoint, checkpoint, *settings))
    return Source(Path(model).resolve().name, context, plan, text, defaults)


def _plan_checkpoint(
    checkpoint: Checkpoint, context: int, cache_dtype: DType, precision: DType, profile: Profile
) -> tuple[Plan, Weights]:
    from rushlight.llm.decoder import checkpoint_decoder

    return checkpoint_decoder(checkpoint, context, cache_dtype, precision, profile).compile(profile)


def _read_text_settings(name: Name) -> tuple[Tokenizer, Defaults]:
    with blaming(name):
        is_file = isinstance(name, str | os.PathLike) and Path(name).name == "tokenizer.json"
        repository = open_repository(Path(name).parent if is_file else name)
        if (tokenizer := read_tokenizer(repository)) is None:
            raise repository.lacks(
                "it has no tokenizer.json", "save the tokenizer with a current Transformers"
            )
        return tokenizer, read_defaults(repository)


def _read_pte(
    path: Name,
    data: File | Sequence[File] | None,
    context: int | None,
    name: Name | None,
    kv_cache: str,
    precision: str,
) -> Source:
    from rushlight.api.load import read_model
    from rushlight.llm.decoder import with_choices
    from rushlight.llm.exported import exported_context, exported_stop_ids

    model = read_model(path, data, kv_cache, precision)
    with blaming(path):
        capacity = exported_context(model.graphs)
        if context is not None and context > capacity:
            raise InputError(f"it was exported with a context of {capacity}, so it cannot have {context}")
        stop_ids = exported_stop_ids(model.graphs)
    plan = with_choices(model).compile
    tokenizer, defaults = (None, Defaults()) if name is None else _read_text_settings(name)
    defaults = replace(defaults, stop_ids=defaults.stop_ids | stop_ids)
    return Source(Path(path).stem, context or capacity, plan, tokenizer, defaults)
