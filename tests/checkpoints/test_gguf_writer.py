"""The tests' own GGUF writer lays a model out as llama.cpp expects. It needs llama.cpp's programs on PATH."""

import pytest

from tests.support.families import TinyModel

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
def test_llama_cpp_gives_transformers_logits_and_tokens(family, changes, tmp_path):
    model = TinyModel(tmp_path, changes | {"model_type": family})
    model.check_llama_cpp(model.gguf(tensors_per_part=9))
