"""The tests' own GGUF writer lays a model out as llama.cpp expects. It needs llama.cpp's programs on PATH."""

import subprocess

import numpy as np
import pytest

from tests.support.checkpoints import CONFIG, write_tokenizer
from tests.support.gguf_files import write_gguf

SCALED = {"factor": 4.0, "original_max_position_embeddings": 64, "rope_theta": 500.0}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 3.0, "residual_multiplier": 0.4}
HYBRID = {"layer_types": ["attention"] * 2, "num_local_experts": 0, "position_embedding_type": "rope"}


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
        (
            "llama",
            {
                "rope_parameters": SCALED
                | {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
            },
        ),
        ("mistral", {"head_dim": 32, "sliding_window": None}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 32, "rope_parameters": SCALED | {"rope_type": "yarn"}}),
        ("granite", GRANITE | {"logits_scaling": 2.0}),
        ("granitemoehybrid", GRANITE | HYBRID | {"shared_intermediate_size": 96, "mamba_n_heads": 8}),
    ],
)
def test_llama_cpp_gives_transformers_logits(family, changes, tmp_path):
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**CONFIG | changes | {"model_type": family})
    )
    for weight in model.requires_grad_(False).parameters():
        weight.normal_(std=0.2).add_(weight.ndim == 1)
    model.save_pretrained(tmp_path)
    write_tokenizer(tmp_path)
    path = write_gguf(tmp_path, tmp_path / "tiny.gguf", types="F32", tensors_per_part=9)
    exact = ["--device", "none", "--flash-attn", "off", "--cache-type-k", "f32", "--cache-type-v", "f32"]
    saving = ["--save-logits", "--logits-output-dir", tmp_path]
    command = ["llama-debug", "--model", path, "--prompt", "The quick brown fox jumps", *exact, *saving]
    subprocess.run(command, check=True, capture_output=True)
    ids = np.fromfile(next(tmp_path.glob("*-tokens.bin")), np.int32)
    logits = np.fromfile(next(tmp_path.glob("*[0-9].bin")), np.float32)
    expected = model(torch.tensor([ids.tolist()]), use_cache=False).logits[0, -1]
    np.testing.assert_allclose(logits, expected, atol=1e-3)
