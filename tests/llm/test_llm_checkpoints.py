"""Every family and form of checkpoint, against Transformers."""

import json

import numpy as np
import pytest

import rushlight
from rushlight.checkpoints.tensors import EMBEDDING, HEAD
from tests.support.checkpoints import (
    CONFIG,
    VOCABULARY,
    as_loaded,
    random_tensors,
    write_checkpoint,
    write_json,
)

IDS = np.random.default_rng(0).integers(VOCABULARY, size=40).tolist()
STRETCHED = {"factor": 4.0, "original_max_position_embeddings": 16}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **STRETCHED}

MULTIPLIERS = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
}
GRANITE_4 = MULTIPLIERS | {
    "model_type": "granitemoehybrid",
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 160,
}

FORMS = {
    "llama3 rope, old spelling, bf16, tied": {
        "rope_scaling": LLAMA3,
        "rope_theta": 500.0,
        "dtype": "bfloat16",
        "tie_word_embeddings": True,
    },
    "linear rope, oldest spelling, biases, f16": {
        "rope_scaling": {"type": "linear", "factor": 3.0},
        "attention_bias": True,
        "mlp_bias": True,
        "dtype": "float16",
        "num_key_value_heads": None,
        "head_dim": None,
    },
    "mistral, sliding window, shards": {"model_type": "mistral", "sliding_window": 9, "shards": 3},
    "qwen2, yarn, a window in the last layer": {
        "model_type": "qwen2",
        "rope_scaling": {"type": "yarn", **STRETCHED},
        "max_position_embeddings": 64,
        "use_sliding_window": True,
        "sliding_window": 12,
        "max_window_layers": 1,
    },
    "qwen3, yarn, new spelling, wide heads": {
        "model_type": "qwen3",
        "head_dim": 32,
        "max_position_embeddings": 64,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 50.0,
            "beta_fast": 2,
            "truncate": False,
            **STRETCHED,
        },
    },
    "dynamic rope, within the trained context": {"rope_scaling": {"type": "dynamic", "factor": 2.0}},
    "granite": {"model_type": "granite", **MULTIPLIERS},
    "granite 4, rope": GRANITE_4 | {"position_embedding_type": "rope"},
    "granite 4, no rope": GRANITE_4,
}


def reference_logits(folder, ids):
    import torch
    from transformers import AutoModelForCausalLM

    with torch.no_grad():
        model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        return model(torch.tensor([ids])).logits[0].numpy()


def exact(folder, device):
    return rushlight.LLM(folder, weights="f32", kv_cache="f32", context=48, device=device)


@pytest.mark.parametrize("form", FORMS)
def test_prefill_and_decode_match_transformers(form, tmp_path, device):
    write_checkpoint(tmp_path, generation={"eos_token_id": []}, **FORMS[form])
    with exact(tmp_path, device) as llm:
        logits, tokens = llm.logits(IDS), llm.generate(IDS, max_tokens=6).tokens
    expected = reference_logits(tmp_path, IDS + tokens)[len(IDS) - 1 :]
    np.testing.assert_allclose(logits, expected[0], atol=1e-4)
    assert tokens == expected[:6].argmax(axis=1).tolist()


@pytest.mark.parametrize(
    ("config", "ignored"),
    [
        ({"sliding_window": 8}, "sliding_window"),
        ({"rope_scaling": {"rope_type": "yarn", "attn_factor": 0.5, **STRETCHED}}, "attn_factor"),
    ],
)
def test_a_setting_that_transformers_ignores_is_ignored_with_a_warning(
    config, ignored, tmp_path, device, caplog
):
    write_checkpoint(tmp_path, generation={"do_sample": True, "top_k": -1}, **config)
    with exact(tmp_path, device) as llm:
        assert any(ignored in record.message for record in caplog.records if record.name == "rushlight")
        np.testing.assert_allclose(llm.logits(IDS), reference_logits(tmp_path, IDS)[-1], atol=1e-4)
        assert llm.generate(IDS, max_tokens=4, seed=1) == llm.generate(IDS, max_tokens=4, seed=1, top_k=0)


def test_a_context_that_cannot_be_had_is_named(tmp_path, device):
    dynamic = write_checkpoint(tmp_path / "dynamic", rope_scaling={"type": "dynamic", "factor": 2.0})
    with pytest.raises(rushlight.Error, match=r"dynamic rope.*context of 256"):
        rushlight.LLM(dynamic, context=257, device=device)
    with pytest.raises(rushlight.Error, match=r"context of 4194304.*lower `context`"):
        rushlight.LLM(
            write_checkpoint(tmp_path / "plain"), context=1 << 22, device=rushlight.Device(profile="baseline")
        )


def test_a_context_beyond_a_software_drivers_longest_loop(tmp_path, device):
    write_checkpoint(tmp_path, num_hidden_layers=1)
    with rushlight.LLM(tmp_path, weights="f32", kv_cache="f32", context=65537, device=device) as llm:
        np.testing.assert_allclose(llm.logits(IDS), reference_logits(tmp_path, IDS)[-1], atol=1e-4)


@pytest.mark.slow
def test_a_model_that_transformers_saved_in_shards(tmp_path, gpu_kernels):
    import torch
    from transformers import MistralConfig, MistralForCausalLM

    torch.manual_seed(0)
    sizes = {name: value for name, value in CONFIG.items() if name != "model_type"}
    model = MistralForCausalLM(MistralConfig(**sizes, sliding_window=20, initializer_range=0.15))
    model.to(torch.bfloat16).save_pretrained(tmp_path, max_shard_size="60KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    with exact(tmp_path, gpu_kernels) as llm:
        np.testing.assert_allclose(llm.logits(IDS), reference_logits(tmp_path, IDS)[-1], atol=1e-4)


@pytest.mark.parametrize("weights", [pytest.param("f32", marks=pytest.mark.slow), "int8"])
def test_a_tied_head_may_be_saved_under_either_name_or_both_and_wins_if_it_differs(weights, tmp_path, device):
    def logits(name, tensors, tied=True):
        folder = write_checkpoint(tmp_path / name, tensors=tensors, tie_word_embeddings=tied)
        with rushlight.LLM(folder, weights=weights, context=8, device=device) as llm:
            return llm.logits(IDS[:5])

    untied = random_tensors()
    both = untied | {HEAD: untied[EMBEDDING]}
    expected = logits("copied", both, tied=False)
    for absent in (None, HEAD, EMBEDDING):
        saved = {name: tensor for name, tensor in both.items() if name != absent}
        np.testing.assert_array_equal(logits(f"without {absent}", saved), expected)
    np.testing.assert_array_equal(logits("differs", untied), logits("untied", untied, tied=False))


@pytest.mark.parametrize(("weights", "error"), [("f16", 2**-11), ("int8", 1 / 127), ("int4", 1 / 7)])
def test_narrow_weights_give_the_logits_of_their_rounded_values(weights, error, tmp_path, device):
    """The rows of down_proj are not whole groups."""
    sizes = {"intermediate_size": 72}
    original = random_tensors(CONFIG | sizes)
    folder = write_checkpoint(tmp_path / "original", tensors=original, **sizes)
    rounded = as_loaded(folder, weights)
    assert 0 < max(np.linalg.norm(rounded[n] - x) / np.linalg.norm(x) for n, x in original.items()) < error
    expected = reference_logits(write_checkpoint(tmp_path / "rounded", tensors=rounded, **sizes), IDS)[-1]
    with rushlight.LLM(folder, weights=weights, kv_cache="f32", context=48, device=device) as llm:
        # On a GPU, a quantised product may round its activations to f16.
        np.testing.assert_allclose(llm.logits(IDS), expected, atol=0.02)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows(encoding, tmp_path, device):
    write_checkpoint(tmp_path)
    with exact(tmp_path, device) as llm:
        expected = llm.chat([{"role": "user", "content": "Hi"}], max_tokens=3)
    for path in tmp_path.glob("*.json"):
        path.write_bytes(path.read_text("utf-8").replace("\n", "\r\n").encode(encoding))
    with exact(tmp_path, device) as llm:
        assert llm.chat([{"role": "user", "content": "Hi"}], max_tokens=3) == expected


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"model_type": "spiral"}, "spiral"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"hidden_act": "gelu"}, "hidden_act='gelu'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config.*gptq"),
        ({"rope_scaling": {"type": "spiral", "factor": 2.0}}, "spiral"),
        ({"model_type": "granitemoehybrid", "layer_types": ["mamba", "attention"]}, "Mamba"),
        ({"model_type": "granitemoehybrid", "layer_types": ["attention"] * 2}, "num_local_experts=8"),
        ({"rope_scaling": {"rope_type": "llama3", "factor": 2.0}}, "lacks low_freq_factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"layer_types": ["full_attention", "linear_attention"]}, "linear_attention"),
        ({"num_beams": 4}, "num_beams=4"),
        ({"hidden_size": "64"}, "hidden_size.*'64'"),
        ({"vocab_size": None}, "lacks vocab_size"),
        ({"num_key_value_heads": 3}, "must divide"),
        ({"intermediate_size": 128}, r"gate_proj.weight has shape \[96, 64\]"),
        ({"num_hidden_layers": 3}, "lacks model.layers.2"),
        ({"num_hidden_layers": 1}, "holds model.layers.1"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(change, named, tmp_path, device):
    write_json(write_checkpoint(tmp_path) / "config.json", CONFIG | change)
    with pytest.raises(rushlight.Error, match=named):
        rushlight.LLM(tmp_path, device=device)


SHARD = "model-00002-of-00002.safetensors"


@pytest.mark.parametrize(
    ("file", "contents", "message"),
    [
        (SHARD, None, f"{SHARD} is missing"),
        (SHARD, "version https://git-lfs.github.com/spec/v1", f"{SHARD} is damaged"),
        ("model.safetensors.index.json", None, "neither model.safetensors"),
        (
            "model.safetensors.index.json",
            json.dumps({"weight_map": {"a": f"../{SHARD}"}}),
            "not a file beside",
        ),
        ("config.json", None, "no config.json"),
        ("config.json", "{", "config.json is not valid JSON"),
        ("tokenizer.json", "{}", "tokenizer.json.*damaged"),
        ("generation_config.json", '{"temperature": -1}', "generation settings, temperature"),
    ],
)
def test_a_missing_or_damaged_file_is_named(file, contents, message, tmp_path, device):
    path = write_checkpoint(tmp_path, shards=2) / file
    path.unlink() if contents is None else path.write_text(contents)
    with pytest.raises(rushlight.Error, match=message):
        rushlight.LLM(tmp_path, device=device)


@pytest.mark.parametrize(
    ("weights", "value"), [("int4", np.nan), ("int8", np.inf), ("f32", np.nan), ("f16", 1e6)]
)
def test_a_weight_that_the_format_cannot_hold_is_named(weights, value, tmp_path, device):
    tensors = random_tensors()
    tensors["model.layers.1.mlp.up_proj.weight"][3, 5] = value
    with pytest.raises(rushlight.Error, match=r"layers\.1\.mlp\.up_proj\.weight holds"):
        rushlight.LLM(write_checkpoint(tmp_path, tensors=tensors), weights=weights, device=device)
