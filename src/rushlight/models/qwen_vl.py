"""The text models of Qwen's vision models. Their rope has three axes, and text goes along all three alike."""

from __future__ import annotations

from typing import Any, ClassVar

from rushlight.models.qwen2 import Qwen2
from rushlight.models.qwen3 import Qwen3


class Qwen2Vl(Qwen2):
    title = "Qwen2-VL, Qwen2.5-VL"
    model_types = ("qwen2_5_vl_text", "qwen2_vl_text")
    architectures = ()
    defaults: ClassVar[dict[str, Any]] = Qwen2.defaults | {
        "num_key_value_heads": 8,
        "max_window_layers": 80,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }
    gguf_architectures = ("qwen2vl",)


class Qwen3Vl(Qwen3):
    title = "Qwen3-VL"
    model_types = ("qwen3_vl_text",)
    architectures = ()
    defaults: ClassVar[dict[str, Any]] = Qwen3.defaults | {
        "max_position_embeddings": 128000,
        "rope_theta": 5e5,
    }
    gguf_architectures = ("qwen3vl",)
