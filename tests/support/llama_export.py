"""Tiny seeded LLMs, exported by ExecuTorch's own LLM exporter and cached on disk.

Torch and ExecuTorch are imported only on a cache miss, because importing them takes many seconds.
"""

import functools
import hashlib
import json
import os
import sysconfig
import tempfile
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from unittest import mock

import numpy as np

CACHE = Path(__file__).resolve().parents[2] / ".cache" / "exports"

FAMILIES = {
    "llama": {},
    "qwen3": {
        "use_hf_rope": True,
        "use_qk_norm": True,
        "qk_norm_before_rope": True,
        "rope_theta": 1e6,
        "norm_eps": 1e-6,
    },
}
# As ExecuTorch's guide exports a model.
XNNPACK_8DA4W = {"backend": "xnnpack", "quantize": "8da4w", "quantize_embedding": True}


@dataclass(frozen=True)
class Call:
    tokens: np.ndarray  # int64 [1, length]
    input_pos: np.ndarray  # int64 [1]
    expected: np.ndarray  # float32 [1, vocabulary]: the last token's logits

    @property
    def inputs(self) -> tuple[np.ndarray, np.ndarray]:
        return self.tokens, self.input_pos


@dataclass(frozen=True)
class LlamaExport:
    """A program and the calls to make on it, in order: they share the KV cache."""

    path: Path
    calls: list[Call]


@dataclass(frozen=True)
class _Recipe:
    family: str
    dim: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    hidden: int
    vocabulary: int
    context: int
    max_tokens: int
    quantize: str | None
    group: int
    quantize_embedding: bool
    seed: int
    calls: tuple[int, ...]
    backend: str
    quantize_cache: bool
    window: int | None

    def __post_init__(self):
        if self.family not in FAMILIES:
            raise ValueError(f"family must be one of {list(FAMILIES)}, not {self.family!r}")
        if self.quantize not in (None, "4w", "8da4w"):
            raise ValueError(f"quantize must be None, '4w' or '8da4w', not {self.quantize!r}")
        if not 3 <= self.max_tokens < self.context:
            raise ValueError("the exporter needs 3 <= max_tokens < context")
        if not all(1 <= length <= self.max_tokens for length in self.calls) or sum(self.calls) > self.context:
            raise ValueError(f"calls {self.calls} must each fit max_tokens and together fit the context")
        # The exporter would silently leave such a layer unquantised.
        widths = (self.dim, self.hidden, self.heads * self.head_dim)
        if self.quantize and any(width % self.group for width in widths):
            raise ValueError(f"group {self.group} must divide every layer's input width {widths}")


def export_llama(
    *,
    family: str = "llama",
    dim: int = 64,
    layers: int = 2,
    heads: int = 4,
    kv_heads: int = 2,
    head_dim: int = 16,
    hidden: int = 128,
    vocabulary: int = 200,
    context: int = 32,
    max_tokens: int = 15,
    quantize: str | None = None,
    group: int = 32,
    quantize_embedding: bool = False,
    seed: int = 0,
    calls: tuple[int, ...] = (7, 1, 1, 1),
    backend: str = "vulkan",
    quantize_cache: bool = False,
    window: int | None = None,
) -> LlamaExport:
    """Export a random model, with the logits of each call.

    For "vulkan" they are the quantised eager module's, and for "xnnpack" those of ExecuTorch's runtime.
    `max_tokens` is the most tokens one call may pass, and `calls` gives each call's token count.
    With a `window`, each layer attends to that many tokens, which it keeps in a ring.
    """
    recipe = _Recipe(
        family, dim, layers, heads, kv_heads, head_dim, hidden, vocabulary, context, max_tokens,
        quantize, group, quantize_embedding, seed, tuple(calls), backend, quantize_cache, window,
    )  # fmt: skip
    folder = CACHE / f"{family}-{quantize or 'f32'}-{_cache_key(recipe)}"
    if not folder.exists():
        _fill_cache(recipe, folder)
    with np.load(folder / "calls.npz") as saved:
        loaded = [
            Call(saved[f"tokens{i}"], saved[f"input_pos{i}"], saved[f"expected{i}"])
            for i in range(len(recipe.calls))
        ]
    return LlamaExport(folder / "model.pte", loaded)


def _cache_key(recipe):
    versions = [version(name) for name in ("executorch", "torch", "torchao")]
    described = json.dumps([asdict(recipe), versions]).encode()
    return hashlib.sha256(described + Path(__file__).read_bytes()).hexdigest()[:16]


def _fill_cache(recipe, folder):
    CACHE.mkdir(parents=True, exist_ok=True)
    # The exporter guesses options from words in the checkpoint's path, so that stays out of the cache.
    with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory(dir=CACHE) as staging:
        entry = Path(staging) / "entry"
        entry.mkdir()
        _export(recipe, Path(scratch), entry)
        try:
            entry.rename(folder)
        except OSError:
            # Losing a race with another test worker is fine: its entry is the same.
            if not folder.exists():
                raise


def _export(recipe, scratch, entry):
    import executorch
    import torch
    from executorch.examples.models.llama import export_llama_lib as exporter

    _memoise_pattern_graphs()
    config = _exporter_config(recipe, scratch, entry / "model.pte")
    generator = torch.Generator().manual_seed(recipe.seed)
    Path(config.base.params).write_text(json.dumps(_params(recipe)))
    torch.save(_random_weights(recipe, generator), config.base.checkpoint)

    # The exporter calls flatc by name, and the environment may not be activated.
    tools = [*(f"{root}/data/bin" for root in executorch.__path__), sysconfig.get_path("scripts")]
    with mock.patch.dict(os.environ, PATH=os.pathsep.join([*tools, *os.get_exec_path()])):
        exporter.export_llama(config)

    oracle = _oracle(recipe, config)
    arrays, position = {}, 0
    for i, length in enumerate(recipe.calls):
        tokens = torch.randint(recipe.vocabulary, (1, length), generator=generator)
        input_pos = torch.tensor([position])
        with torch.no_grad():
            logits = oracle(tokens, input_pos)
        arrays |= {f"tokens{i}": tokens, f"input_pos{i}": input_pos, f"expected{i}": logits}
        position += length
    np.savez(entry / "calls.npz", **{name: tensor.numpy() for name, tensor in arrays.items()})


def _oracle(recipe, config):
    import executorch.kernels.quantized  # noqa: F401 (the runtime needs its embedding kernels)
    from executorch.examples.models.llama import export_llama_lib as exporter
    from executorch.runtime import Runtime

    if recipe.backend == "vulkan":  # ExecuTorch's wheel cannot run these.
        eager = exporter._prepare_for_llama_export(config).model
        return lambda tokens, input_pos: eager(tokens, {"input_pos": input_pos})
    method = Runtime.get().load_program(Path(config.export.output_name)).load_method("forward")
    return lambda *inputs: method.execute(inputs)[0].clone()


@functools.cache
def _memoise_pattern_graphs():
    """The Vulkan backend otherwise exports its RoPE patterns afresh each time it looks for them."""
    from executorch.backends.vulkan.patterns.pattern_registry import fusable_patterns

    for pattern in fusable_patterns.values():
        if pattern.get_graphs_fn is not None:
            pattern.get_graphs_fn = functools.cache(pattern.get_graphs_fn)


def _params(recipe):
    return {
        "dim": recipe.dim,
        "n_layers": recipe.layers,
        "n_heads": recipe.heads,
        "n_kv_heads": recipe.kv_heads,
        "head_dim": recipe.head_dim,
        "hidden_dim": recipe.hidden,
        "vocab_size": recipe.vocabulary,
        **FAMILIES[recipe.family],
    }


def _random_weights(recipe, generator):
    import torch
    from executorch.examples.models.llama.llama_transformer import construct_transformer
    from executorch.examples.models.llama.model_args import ModelArgs

    with torch.device("meta"):
        skeleton = construct_transformer(ModelArgs(**_params(recipe)))
    weights = {}
    for name, parameter in skeleton.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if parameter.ndim == 1:
            weights[name] = 1 + 0.2 * noise  # All ones would hide a norm that ignores its weight.
        elif name.startswith("tok_embeddings"):
            weights[name] = noise
        else:
            weights[name] = noise / parameter.shape[1] ** 0.5  # Keeps activations near unit variance.
    return weights


def _exporter_config(recipe, scratch, output):
    from executorch.extension.llm.export.config.llm_config import LlmConfig

    config = LlmConfig()
    config.base.params = str(scratch / "params.json")
    config.base.checkpoint = str(scratch / "weights.pth")
    config.base.metadata = json.dumps({"get_bos_id": 1, "get_eos_ids": [2]})
    config.model.use_kv_cache = True
    config.model.use_sdpa_with_kv_cache = True
    config.model.enable_dynamic_shape = True
    config.export.max_seq_length = recipe.max_tokens + 1  # The exporter's bound is exclusive.
    config.export.max_context_length = recipe.context
    config.export.output_name = str(output)
    config.quantization.qmode = recipe.quantize
    config.quantization.group_size = recipe.group
    config.quantization.embedding_quantize = f"4,{recipe.group}" if recipe.quantize_embedding else None
    config.model.quantize_kv_cache = recipe.quantize_cache
    config.model.local_global_attention = [recipe.window] if recipe.window else None
    getattr(config.backend, recipe.backend).enabled = True
    config.backend.xnnpack.extended_ops = recipe.backend == "xnnpack"
    return config
