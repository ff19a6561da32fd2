"""Well-known models' shapes with random weights, for measuring speed without a download."""

from __future__ import annotations

import math
import zlib
from typing import Any

import numpy as np

from rushlight.checkpoints.tensors import HEAD, Form, Shape, Tensors, chosen_form, fitting_form
from rushlight.core.dtypes import Array, DType, pack_int4
from rushlight.core.parts import Part
from rushlight.quant import BLOCK

LLAMA_3_2_1B: dict[str, Any] = {
    "model_type": "llama",
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "vocab_size": 128256,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 32.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
    "tie_word_embeddings": True,
}

LLAMA_3_1_8B: dict[str, Any] = LLAMA_3_2_1B | {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "head_dim": 128,
    "rope_scaling": LLAMA_3_2_1B["rope_scaling"] | {"factor": 8.0},
    "tie_word_embeddings": False,
}

QWEN3_0_6B: dict[str, Any] = {
    "model_type": "qwen3",
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rms_norm_eps": 1e-6,
    "rope_theta": 1000000.0,
    "tie_word_embeddings": True,
}

QWEN3_30B_A3B: dict[str, Any] = QWEN3_0_6B | {
    "model_type": "qwen3_moe",
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
    "tie_word_embeddings": False,
}

QWEN3_5_9B: dict[str, Any] = {
    "model_type": "qwen3_5_text",
    "hidden_size": 4096,
    "intermediate_size": 12288,
    "num_hidden_layers": 32,
    "layer_types": (["linear_attention"] * 3 + ["full_attention"]) * 8,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_num_value_heads": 32,
    "linear_value_head_dim": 128,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25, "mrope_section": [11, 11, 10]},
}

GEMMA_4_E4B: dict[str, Any] = {
    "model_type": "gemma4_text",
    "hidden_size": 2560,
    "hidden_size_per_layer_input": 256,
    "intermediate_size": 10240,
    "num_hidden_layers": 42,
    "layer_types": (["sliding_attention"] * 5 + ["full_attention"]) * 7,
    "sliding_window": 512,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_kv_shared_layers": 18,
    "head_dim": 256,
    "global_head_dim": 512,
    "vocab_size": 262144,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-6,
    "rope_parameters": {
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "rope_theta": 1e6, "partial_rotary_factor": 0.25},
    },
    "final_logit_softcapping": 30.0,
}

GPT_OSS_20B: dict[str, Any] = {
    "model_type": "gpt_oss",
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_hidden_layers": 24,
    "sliding_window": 128,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "num_local_experts": 32,
    "num_experts_per_tok": 4,
    "vocab_size": 201088,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_theta": 150000.0,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "original_max_position_embeddings": 4096,
        "truncate": False,
    },
}

# Small enough to check a benchmark on a software adapter.
_TINY: dict[str, Any] = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 512,
}

SHAPES: dict[str, dict[str, Any]] = {
    "llama-3.2-1b": LLAMA_3_2_1B,
    "llama-3.1-8b": LLAMA_3_1_8B,
    "qwen3-0.6b": QWEN3_0_6B,
    "qwen3-30b-a3b": QWEN3_30B_A3B,
    "qwen3.5-9b": QWEN3_5_9B,
    "gemma-4-e4b": GEMMA_4_E4B,
    "gpt-oss-20b": GPT_OSS_20B,
    "tiny-llama": LLAMA_3_2_1B | _TINY,
    "tiny-qwen3": QWEN3_0_6B | _TINY,
}

# A prime, so that no two rows of a tensor start at the same place in the pool.
_POOL = 1_000_003


class RandomTensors(Tensors):
    """Cuts every tensor from one pool of noise, scaled so that activations stay near unit variance."""

    def __init__(self, weights: str) -> None:
        self._form = chosen_form(weights, 0)
        self._noise = np.random.default_rng(0).uniform(-1, 1, 2 * _POOL).astype(np.float32)
        self._codes = {
            DType.I4: pack_int4(np.rint(self._noise * 7).astype(np.int8)),
            DType.I8: np.rint(self._noise[:_POOL] * 127).astype(np.int8),
        }

    def __contains__(self, name: str) -> bool:
        return name != HEAD

    def form(self, name: str, shape: Shape, *, is_matrix: bool) -> Form:
        return fitting_form(self._form, shape, is_matrix=is_matrix)

    def read(self, part: Part) -> Array:
        width, noise = part.columns, self._noise[:_POOL]
        if part.role == "codes":
            pool, width = self._codes[part.dtype], width * part.dtype.bits // 8
        elif part.role == "scales":
            largest_weight = math.sqrt(3 / (part.columns * BLOCK))
            pool = ((1 + noise / 4) * largest_weight / (2 ** (self._form.bits - 1) - 1)).astype(np.float16)
        elif part.stop == 1:
            pool = 1 + noise / 4
        else:
            pool = (noise * math.sqrt(3 / part.columns)).astype(part.dtype.numpy)
        rolled = np.roll(pool, zlib.crc32(part.key.encode()) - part.start * width)
        return np.resize(rolled, part.shape[0] * width)
