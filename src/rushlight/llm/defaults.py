"""How a model asks to be run, in `generation_config.json` or GGUF's metadata, and what a caller changes."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, TypedDict

from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.settings import Settings
from rushlight.core.batch import ALTERNATIVES
from rushlight.core.errors import FormatError, InputError
from rushlight.llm.formats import FORMATS, Format, read_format
from rushlight.llm.sampling import Sampling, check_number, read_logit_bias

_CUTS = ("top_k", "top_p", "min_p")
_SAMPLING = ("temperature", "repetition_penalty", *_CUTS)

# Settings that would change the text, each with the values at which it does nothing.
_FIXED: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "typical_p", "guidance_scale"), (1,)),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "token_healing"), (0,)),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "penalty_alpha"), (0,)),
    **dict.fromkeys(("bad_words_ids", "force_words_ids", "begin_suppress_tokens"), ([],)),
    **dict.fromkeys(("sequence_bias", "forced_bos_token_id", "forced_eos_token_id", "top_h"), ()),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers"), ()),
}


class Options(TypedDict, total=False):
    """The keyword arguments of `chat`, `generate` and `stream`. None means the model's own default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | Mapping[str, float] | None
    seed: int | None
    stop: str | Sequence[str] | None
    logprobs: int | None
    json_schema: Mapping[str, Any] | None
    regex: str | None
    grammar: str | None


class ChatOptions(Options, total=False):
    """Those that a conversation takes besides."""

    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None
    reasoning_effort: str | None


@dataclass(frozen=True)
class Request:
    """One generation's settings."""

    sampling: Sampling
    max_tokens: int | None
    stop_ids: frozenset[int]
    stop_strings: tuple[str, ...]
    logprobs: int | None = None
    """How many alternatives to give with each token's log-probability."""
    format: Format | None = None


@dataclass(frozen=True)
class Defaults:
    stop_ids: frozenset[int] = frozenset()
    samples: bool = False
    options: Options = field(default_factory=Options)
    suppressed: frozenset[int] = frozenset()

    def request(self, options: Options) -> Request:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise InputError(f"there is no option {min(unknown)}; use {', '.join(Options.__annotations__)}")
        given = {name: value for name, value in options.items() if value is not None}
        chosen: dict[str, Any] = {"temperature": 1.0, **self.options, **given}
        max_tokens, stop = chosen.pop("max_tokens", None), chosen.pop("stop", ())
        logprobs = chosen.pop("logprobs", None)
        answer = read_format({name: chosen.pop(name, None) for name in FORMATS})
        bias = read_logit_bias(chosen.pop("logit_bias", {}))
        sampling = Sampling(logit_bias=bias, suppressed=self.suppressed, **chosen)
        # To ask for a cut is to ask for sampling, even of a model that is greedy by default.
        if not self.samples and given.keys().isdisjoint(("temperature", *_CUTS)):
            sampling = replace(sampling, temperature=0.0)
        if max_tokens is not None:
            check_number("max_tokens", max_tokens, 0, whole=True)
        if logprobs is not None:
            check_number("logprobs", logprobs, 0, ALTERNATIVES, whole=True)
        stops = (stop,) if isinstance(stop, str) else stop
        if not isinstance(stops, list | tuple) or not all(isinstance(s, str) and s for s in stops):
            raise InputError(f"stop must be a string or a list of strings, none of them empty, not {stop!r}")
        return Request(sampling, max_tokens, self.stop_ids, tuple(stops), logprobs, answer)


def read_defaults(repository: Repository) -> Defaults:
    """Older checkpoints keep these settings in `config.json`."""
    config, file = repository.settings("config.json"), "generation_config.json"
    values = repository.json(file)
    settings = config if values is None else Settings(values, file)
    settings.require_fixed(_FIXED, "; remove it from a copy of the model's folder")
    names = {"max_tokens": "max_new_tokens", "stop": "stop_strings"} | {name: name for name in _SAMPLING}
    options = {ours: value for ours, theirs in names.items() if (value := settings.get(theirs)) is not None}
    text = config.get("text_config")  # A multimodal model's.
    ends = config.get("eos_token_id", text.get("eos_token_id") if isinstance(text, dict) else None)
    stop_ids = token_ids(settings.get("eos_token_id", [] if ends is None else ends), "eos_token_id")
    suppressed = token_ids(settings.get("suppress_tokens", []), "suppress_tokens")
    return _checked(Defaults(stop_ids, settings.flag("do_sample"), options, suppressed))  # type: ignore[arg-type]


def gguf_defaults(metadata: Mapping[str, Any], stop_ids: frozenset[int]) -> Defaults:
    """A file that suggests a temperature or a cut asks for sampling."""
    names = {"temperature": "temp", "repetition_penalty": "penalty_repeat"} | {name: name for name in _CUTS}
    given = {ours: metadata.get(f"general.sampling.{theirs}") for ours, theirs in names.items()}
    options = {name: value for name, value in given.items() if value is not None}
    samples = bool(options.keys() - {"repetition_penalty"})
    return _checked(Defaults(stop_ids, samples, options))  # type: ignore[arg-type]


def _checked(defaults: Defaults) -> Defaults:
    try:
        defaults.request({})
    except InputError as error:
        raise FormatError(f"in its generation settings, {error}") from error
    return defaults


def token_ids(setting: object, name: str) -> frozenset[int]:
    ids: Sequence[Any] = setting if isinstance(setting, list | tuple) else [setting]
    if not all(type(token) is int for token in ids):
        raise FormatError(f"{name} must be a token id or a list of them, not {setting!r}")
    return frozenset(ids)
