"""A causal language model in Transformers' own code, traced from tokens and a position to logits."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.cache_utils import Cache, StaticCache, StaticLayer

from rushlight import ir
from rushlight.core.dtypes import DType
from rushlight.core.errors import Error, FormatError, UnsupportedError
from rushlight.frontends.export.capture import capture
from rushlight.frontends.export.decompose import decompose
from rushlight.frontends.export.tracer import trace_program

# A full cache can stand for each of these: a window is also in the mask, and the last kind keeps nothing.
_KV_LAYERS = {"StaticLayer", "StaticSlidingWindowLayer", "DummyLayer"}
_TRIAL_TOKENS = 6
# torch.export takes sizes of 0 and 1 for special, so the least cache and step that it traces are larger.
_LEAST_SIZE = _TRIAL_TOKENS + 2


def read_config(values: Mapping[str, Any]) -> Any:
    """It knows only the classes that are part of Transformers, so `auto_map` can bring in no code."""
    model_type = values["model_type"]
    if model_type not in transformers.CONFIG_MAPPING:
        remedy = "its repository's own code is never run" if "auto_map" in values else "a later one may"
        raise UnsupportedError(f"Transformers {transformers.__version__} does not have it, and {remedy}")
    with _blaming_transformers("read its config.json"):
        config = transformers.CONFIG_MAPPING[model_type].from_dict(dict(values))
    if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        raise UnsupportedError("to Transformers it is not a causal language model")
    return config


class CausalLM:
    """It holds the weights in host memory, in the checkpoint's own type. Its graphs compute in f32."""

    def __init__(self, folder: Path, config: Any) -> None:
        with _blaming_transformers("load it"):
            # Only eager attention has every option, such as a cap on its scores. The passes fuse it.
            model, report = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                config=config,
                dtype="auto",
                attn_implementation="eager",
                experts_implementation="batched_mm",
                local_files_only=True,
                use_safetensors=True,
                trust_remote_code=False,
                output_loading_info=True,
            )
        if missing := sorted(report["missing_keys"]):  # Transformers has filled them with random numbers.
            raise FormatError(f"it lacks {missing[0]}, which its configuration calls for")
        self._model = model.eval().requires_grad_(False)
        with _blaming_transformers("run it with a static cache"):
            self._layers = self._try_cache()

    def trace(self, context: int, chunk: int, cache_dtype: DType) -> ir.Graph:
        """From up to `chunk` tokens `[1, T]` and the first one's position `[1]`, to `[1, T, V]`."""
        # torch.export takes a step for two tokens or more, so the last position needs a spare one after it.
        context, chunk = max(context + 1, _LEAST_SIZE), max(chunk, _LEAST_SIZE)
        step = _Step(self._model, self._layers, context, getattr(torch, cache_dtype.numpy.name))
        examples = torch.zeros(1, 3, dtype=torch.long), torch.tensor([2])
        with _blaming_transformers("export it"):
            program = capture(step, examples, None, ({1: torch.export.Dim.DYNAMIC(max=chunk)}, None))
        graph = trace_program(decompose(program), cache_dtype)
        if len(graph.updates) != 2 * sum(layer.keys is not None for layer in self._layers):
            raise UnsupportedError("it keeps state beside its KV cache, which only a family of our own can")
        return graph

    def _try_cache(self) -> list[_Layer]:
        """Learn the cache's shapes, and see that it is all that carries one step to the next."""
        model = self._model
        kinds = [type(layer).__name__ for layer in StaticCache(model.config, _LEAST_SIZE).layers]
        if others := sorted(set(kinds) - _KV_LAYERS):
            raise UnsupportedError(f"its layers keep a state that is no KV cache ({', '.join(others)})")
        if getattr(model, "_is_stateful", False):
            raise UnsupportedError("its layers keep a state that is no KV cache")
        tokens, layers = torch.arange(1, 1 + _TRIAL_TOKENS)[None], [_Layer() for _ in kinds]

        def step(layers: list[_Layer], tokens: torch.Tensor, start: int) -> Any:
            return model(**_arguments(model, layers, tokens, torch.tensor([start]))).logits[0].float()

        expected = model(input_ids=tokens, use_cache=False).logits[0, -3:].float()
        steps = [step(layers, tokens[:, :-1], 0)]
        step([_Layer() for _ in kinds], tokens.flip(1), 0)  # It spoils any state that the modules hold.
        steps.append(step(layers, tokens[:, -1:], _TRIAL_TOKENS - 1))
        tolerance = max(1e-3, 16 * torch.finfo(model.dtype).eps)
        if not torch.dist(torch.cat(steps)[-3:], expected) <= tolerance * expected.norm():
            raise UnsupportedError("with a static cache, Transformers gives other logits than with none")
        return layers


class _Layer(StaticLayer):  # type: ignore[misc]
    """A static cache of which attention sees only the part in use. It lies as the kernels want it."""

    cumulative_length: Any
    """A number, as in a dynamic cache, so that models can take sizes from it."""

    def __init__(self, keys: torch.Tensor | None = None, values: torch.Tensor | None = None) -> None:
        super().__init__(_LEAST_SIZE if keys is None else keys.shape[1])
        self.keys, self.values, self.is_initialized = keys, values, True
        self.start: Any = 0

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        # The minimum changes nothing, but spells the size as a slice of the cache spells it.
        return torch.sym_min(self.start + query_length, self.max_cache_len), 0

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        if self.keys is None or self.values is None:
            self.keys, self.values = (
                x.new_zeros(1, self.max_cache_len, x.shape[1], x.shape[3]) for x in (keys, values)
            )
        count, seen = keys.shape[2], []
        for cache, new in ((self.keys, keys), (self.values, values)):
            cache.narrow(1, self.start, count).copy_(new.transpose(1, 2))
            seen.append(cache.narrow(1, 0, self.get_mask_sizes(count)[0]).to(new.dtype).transpose(1, 2))
        self.cumulative_length = self.cumulative_length + count
        return tuple(seen)


class _Step(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, layers: list[_Layer], context: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.model, self.context, self.count = model, context, len(layers)
        for number, layer in enumerate(layers):
            for name, x in (("keys", layer.keys), ("values", layer.values)):
                cache = None if x is None else torch.zeros(1, context, *x.shape[2:], dtype=dtype)
                self.register_buffer(f"{name}_{number}", cache)

    def forward(self, tokens: torch.Tensor, position: torch.Tensor) -> Any:
        layers = [_Layer(getattr(self, f"keys_{n}"), getattr(self, f"values_{n}")) for n in range(self.count)]
        held = dict(self.model.named_parameters()) | dict(self.model.named_buffers())
        widened = {name: x.float() for name, x in held.items() if x.is_floating_point()}
        arguments = _arguments(self.model, layers, tokens, position, self.context)
        return torch.func.functional_call(self.model, widened, (), arguments).logits


def _arguments(
    model: Any, layers: list[_Layer], tokens: torch.Tensor, position: torch.Tensor, context: int = _LEAST_SIZE
) -> dict[str, Any]:
    """The export knows nothing of the position but its range, so a branch on it is refused, not assumed."""
    start = position.item()
    torch._check(start >= 0)
    torch._check(start + tokens.shape[1] <= context)
    for layer in layers:
        layer.start = layer.cumulative_length = start
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {"input_ids": tokens, "use_cache": True, name: Cache(layers=list(layers))}


@contextmanager
def _blaming_transformers(work: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) and not error.__cause__:
            raise
        reason = str(error.__cause__ if isinstance(error, Error) else error).strip().partition("\n")[0]
        raise UnsupportedError(f"Transformers cannot {work}: {reason:.300}") from error
