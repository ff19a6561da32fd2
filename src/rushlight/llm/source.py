"""Reads a language model, from a checkpoint, a GGUF file or a `.pte`, without touching a device.

The compiler and the lowerings are slow to import, so they are imported only where they are needed.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from rushlight import models
from rushlight.checkpoints import lora as adapters
from rushlight.checkpoints.gguf_files import holds_only_gguf, is_gguf, open_gguf
from rushlight.checkpoints.gguf_tensors import GgufTensors
from rushlight.checkpoints.gguf_tokenizer import gguf_stop_ids, gguf_tokenizer
from rushlight.checkpoints.lora import Lora
from rushlight.checkpoints.random_tensors import SHAPES, RandomTensors
from rushlight.checkpoints.repository import open_repository
from rushlight.checkpoints.safetensors_tensors import SafetensorsTensors
from rushlight.checkpoints.tokenizer import Tokenizer, read_tokenizer
from rushlight.core.dtypes import float_type
from rushlight.core.errors import FormatError, InputError
from rushlight.formats.files import File, blaming
from rushlight.llm.decoder import Checkpoint
from rushlight.llm.defaults import Defaults, Options, Request, gguf_defaults, read_defaults
from rushlight.llm.fallback import Fallback
from rushlight.llm.plans import kept_decoder
from rushlight.llm.runner import Decoder
from rushlight.llm.sampling import check_number
from rushlight.plan.bundle.manifest import MANIFEST
from rushlight.plan.profile import Profile

Name = str | os.PathLike[str]

DEFAULT_CONTEXT = 4096


@dataclass(frozen=True)
class Source:
    name: str
    """The model's own name, without its owner or folder."""
    context: int
    compile: Callable[[Profile, int | None], Decoder]
    """For a profile, and a count of lanes or the default."""
    tokenizer: Tokenizer | None
    defaults: Defaults
    checkpoint: Checkpoint | None = None
    """Of a model that one of our own families runs."""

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


def is_language_model(model: Name) -> bool:
    """Whether a path or a name is for `LLM`, and not a program for `load`."""
    return is_gguf(model) or not (is_pte(model) or Path(model).is_file() or Path(model, MANIFEST).is_file())


def has_random_weights(model: Name) -> bool:
    return model in SHAPES and not Path(model).exists()


def read_source(
    model: Name,
    *,
    revision: str | None = None,
    lora: Name | None = None,
    data: File | Sequence[File] | None = None,
    weights: str | None = None,
    context: int | None = None,
    tokenizer: Name | None = None,
    kv_cache: str = "f16",
    precision: str = "f32",
    random_shapes: bool = False,
    default_context: int = DEFAULT_CONTEXT,
) -> Source:
    """With `random_shapes`, a name in `SHAPES` means random weights."""
    cache_dtype, activations = float_type("kv_cache", kv_cache), float_type("precision", precision)
    if context is not None:
        check_number("context", context, 1, 1 << 24, whole=True)
        context = int(context)
    if is_pte(model):
        for option, value in {"weights": weights, "lora": lora, "revision": revision}.items():
            if value is not None:
                raise InputError(f"a .pte keeps the weights that it was exported with; leave `{option}` out")
        return _read_pte(model, data, context, tokenizer, kv_cache, precision)
    if data:
        raise InputError("a checkpoint holds its own weights; leave `data` out, which is for a .pte")
    given = None if tokenizer is None else _read_text_settings(tokenizer)[0]
    adapter = None if lora is None else _read_lora(lora)
    with blaming(model):
        if random_shapes and has_random_weights(model):
            found = _random(str(model), weights)
        else:
            found = _read_checkpoint(model, revision, weights, given, adapter)
    checkpoint = found.checkpoint
    context = context or min(default_context, checkpoint.longest_context or default_context)
    settings = {"context": context, "cache_dtype": cache_dtype, "precision": activations}

    def compile_for(profile: Profile, lanes: int | None) -> Decoder:
        make = partial(checkpoint.compile, profile, lanes, **settings)  # type: ignore[arg-type]
        with blaming(model):
            if isinstance(checkpoint, Fallback):
                return make()
            name = ascii((settings, profile, lanes, checkpoint.lora and checkpoint.lora.fingerprint))
            return kept_decoder(checkpoint.tensors, name, found.architecture, make)

    own = checkpoint if isinstance(checkpoint, Checkpoint) else None
    return Source(found.name, context, compile_for, found.tokenizer, found.defaults, own)


@dataclass(frozen=True)
class _Found:
    name: str
    checkpoint: Checkpoint | Fallback
    architecture: str
    """All that decides the graph, besides the files of the tensors."""
    tokenizer: Tokenizer | None
    defaults: Defaults


def _read_checkpoint(
    model: Name, revision: str | None, weights: str | None, given: Tokenizer | None, lora: Lora | None
) -> _Found:
    repository = None if is_gguf(model) else open_repository(model, revision)
    if repository is None or holds_only_gguf(repository):
        return _read_gguf(model, revision, weights, given, lora)
    config, own = repository.json("config.json"), repository.json(adapters.CONFIG)
    if own is not None:  # As in Transformers, an adapter in the model's own folder is applied.
        if lora is not None:
            raise InputError(
                f"it has an adapter of its own, in {adapters.CONFIG}; give `lora` to its base model"
            )
        lora = Lora(repository)
        if config is None and isinstance(base := own.get("base_model_name_or_path"), str):
            given = given or read_tokenizer(repository)
            with blaming(base):
                return _read_checkpoint(base, own.get("revision"), weights, given, lora)
    if config is None:
        raise FormatError("it has no config.json; give a checkpoint as Transformers saves it")
    # The small files come first, so that nobody waits for a download that is then refused.
    family = None if models.lacks_family(config) else models.from_config(config)
    name, defaults = Path(model).resolve().name, read_defaults(repository)
    text = given or read_tokenizer(repository)
    if family is None:
        return _Found(name, Fallback(repository, config, weights, lora), "", text, defaults)
    tensors = SafetensorsTensors(
        repository, weights, tied=family.tie_word_embeddings, ignored=family.ignored_tensors
    )
    tensors.quantize(Checkpoint(family, tensors).survey)
    return _Found(name, Checkpoint(family, tensors, lora), ascii(config), text, defaults)


def _read_gguf(
    model: Name, revision: str | None, weights: str | None, given: Tokenizer | None, lora: Lora | None
) -> _Found:
    if weights is not None:
        raise InputError("a GGUF file runs in the formats that it has; leave `weights` out")
    gguf = open_gguf(model, revision)
    family = models.from_gguf(gguf)
    checkpoint = Checkpoint(family, GgufTensors(gguf, family.gguf_names(), family.ignored_tensors), lora)
    own = None if given else gguf_tokenizer(gguf.metadata)
    stop_ids = own.stop_ids if own else gguf_stop_ids(gguf.metadata)
    return _Found(gguf.name, checkpoint, "", given or own, gguf_defaults(gguf.metadata, stop_ids))


def _random(name: str, weights: str | None) -> _Found:
    checkpoint = Checkpoint(models.from_config(SHAPES[name]), RandomTensors(weights or "int4"))
    return _Found(name, checkpoint, "", None, Defaults())


def _read_lora(name: Name) -> Lora:
    with blaming(name):
        return Lora(open_repository(name))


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
    from rushlight.llm.exported import exported_context, exported_decoder, exported_stop_ids

    model = read_model(path, data, kv_cache, precision)
    with blaming(path):
        capacity = exported_context(model.graphs)
        if context is not None and context > capacity:
            raise InputError(f"it was exported with a context of {capacity}, so it cannot have {context}")
        stop_ids = exported_stop_ids(model.graphs)
    context = context or capacity
    tokenizer, defaults = (None, Defaults()) if name is None else _read_text_settings(name)
    defaults = replace(defaults, stop_ids=defaults.stop_ids | stop_ids)
    return Source(Path(path).stem, context, partial(exported_decoder, model, context), tokenizer, defaults)
