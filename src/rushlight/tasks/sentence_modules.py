"""What a sentence-transformers checkpoint puts around its encoder: prompts, pooling and what follows."""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import partial
from pathlib import PurePosixPath

from rushlight import ir, nn
from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.settings import Settings
from rushlight.checkpoints.shards import Shards
from rushlight.core.dtypes import DType
from rushlight.core.errors import FormatError, InputError, UnsupportedError
from rushlight.ir import Value
from rushlight.models.encoders import Encoder
from rushlight.nn.texts import POOLINGS, Texts, normalize

_SETTINGS = "config_sentence_transformers.json"
# Before version 5, each of `POOLINGS` had a flag.
_FLAGS = (
    "cls_token",
    "max_tokens",
    "mean_tokens",
    "mean_sqrt_len_tokens",
    "weightedmean_tokens",
    "lasttoken",
)
_ON_THE_POOLED_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), ("sentence_embedding",))
_TANH, _IDENTITY = "torch.nn.modules.activation.Tanh", "torch.nn.modules.linear.Identity"


class Prompts:
    """The texts that a model wants before its inputs, by name."""

    def __init__(self, repository: Repository) -> None:
        settings = repository.settings(_SETTINGS)
        self.by_name = {name: text or "" for name, text in settings.section("prompts").items()}
        self.default_name = settings.get("default_prompt_name")
        if not all(isinstance(text, str) for text in self.by_name.values()):
            raise FormatError(f"prompts in {_SETTINGS} must be strings")
        if self.default_name not in (None, *self.by_name):
            raise FormatError(f"default_prompt_name in {_SETTINGS} names none of its prompts")

    def choose(self, prompt_name: str | None = None, prompt: str | None = None) -> str:
        if prompt is not None:
            if prompt_name is not None or not isinstance(prompt, str):
                raise InputError("give either prompt, as a string, or prompt_name")
            return prompt
        name = self.default_name if prompt_name is None else prompt_name
        # As in sentence-transformers, these two names always work, so that a search suits any model.
        if name not in (None, "query", "document", *self.by_name):
            known = ", ".join(self.by_name) or "none"
            raise InputError(
                f"the model has no prompt named {name!r:.80} (it has {known}); give prompt instead"
            )
        return self.by_name.get(name, "") if name else ""


class SentenceModules:
    """A checkpoint with no `modules.json` is pooled by the mean."""

    def __init__(self, repository: Repository) -> None:
        self.poolings, self.include_prompt = ["mean"], True
        self._later: list[Callable[[Value], Value]] = []
        self.truncate_dim = repository.settings(_SETTINGS).optional_count("truncate_dim")
        modules = _listed(repository)
        kinds = [kind for kind, _ in modules]
        if modules and (modules[0] != ("Transformer", "") or kinds[1:2] != ["Pooling"]):
            raise UnsupportedError(
                "modules.json must start with a Transformer in the top folder, and a Pooling"
            )
        for number, (kind, folder) in enumerate(modules[1:]):
            if number == 0:
                self._read_pooling(repository, f"{folder}/config.json")
            elif kind == "Normalize":
                self._later.append(normalize)
            elif kind == "Dense":
                self._later.append(_read_dense(repository, folder))
            else:
                raise UnsupportedError(f"the module {kind:.60} is not implemented; Dense and Normalize are")

    @property
    def normalizes(self) -> bool:
        return self._later[-1:] == [normalize]

    def vectors(self, encoder: Encoder, w: nn.Weights, texts: Texts) -> Value:
        states = encoder.hidden_states(w, texts)
        x = ir.concat([texts.pool(states, mode) for mode in self.poolings], 1)
        for module in self._later:
            x = module(x)
        return x

    def _read_pooling(self, repository: Repository, file: str) -> None:
        if (values := repository.json(file)) is None:
            raise repository.lacks(f"it has no {file}", "copy the model's whole folder")
        settings = Settings(values, file)
        flagged = [
            m for m, flag in zip(POOLINGS, _FLAGS, strict=True) if settings.flag(f"pooling_mode_{flag}")
        ]
        modes = settings.get("pooling_mode") or flagged or ["mean"]
        self.poolings = modes if isinstance(modes, list) else [modes]
        if any(mode not in POOLINGS for mode in self.poolings):
            raise UnsupportedError(f"the pooling {modes!r:.80} is not implemented; {', '.join(POOLINGS)} are")
        self.include_prompt = settings.flag("include_prompt", True)


def _listed(repository: Repository) -> list[tuple[str, str]]:
    """Each module's class and folder."""
    try:
        modules = [
            (x["type"], PurePosixPath(x["path"]).name)
            for x in json.loads(repository.json_text("modules.json") or "[]")
        ]
        return [
            (kind.rpartition(".")[2] if kind.startswith("sentence_transformers.") else kind, folder)
            for kind, folder in modules
        ]
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
        raise FormatError(
            "modules.json must be a JSON list of objects, each with a type and a path"
        ) from error


def _read_dense(repository: Repository, folder: str) -> Callable[[Value], Value]:
    settings = repository.settings(f"{folder}/config.json")
    settings.require_fixed(
        {"activation_function": (_TANH, _IDENTITY), "use_residual": (False,), **_ON_THE_POOLED_VECTOR}
    )
    if (path := repository.find(f"{folder}/model.safetensors")) is None:
        raise repository.lacks(f"it has no {folder}/model.safetensors", "save the model as safetensors")
    shards, inputs, outputs = Shards([path]), settings.count("in_features"), settings.count("out_features")

    def weight(name: str, *shape: int) -> Value:
        shards.check(name, shape)
        return ir.Constant(f"{folder}/{name}", shape, DType.F32, partial(shards.read, name))()

    def dense(x: Value) -> Value:
        x = ir.linear(x, weight("linear.weight", outputs, inputs))
        x = x + weight("linear.bias", outputs) if settings.flag("bias", True) else x
        return ir.apply("tanh", x) if settings.get("activation_function", _TANH) == _TANH else x

    return dense
