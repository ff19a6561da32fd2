"""The language models that the benchmarks use, as Hugging Face `config.json` dictionaries."""

from typing import Any

Config = dict[str, Any]

LLAMA_3_2_1B: Config = {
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

QWEN3_0_6B: Config = {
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

# Small enough to check a benchmark on a software adapter.
_TINY: Config = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "vocab_size": 512,
}

SHAPES: dict[str, Config] = {
    "llama-3.2-1b": LLAMA_3_2_1B,
    "qwen3-0.6b": QWEN3_0_6B,
    "tiny-llama": LLAMA_3_2_1B | _TINY,
    "tiny-qwen3": QWEN3_0_6B | _TINY,
}
