"""Architectures that have no family of ours, run by exporting Transformers' own code."""

import json
from importlib import metadata

import numpy as np
import pytest

import rushlight
from rushlight.llm import fallback
from tests.support.checkpoints import CONFIG, write_checkpoint, write_json
from tests.support.families import NEW_TOKENS, PROMPT, TinyModel

SHORT = PROMPT[:30]
GPT2 = {"model_type": "gpt2", "num_hidden_layers": 1, "tie_word_embeddings": True}
EXPERTS = {"num_hidden_layers": 1, "num_experts_per_tok": 2}
slow, heavy = pytest.mark.slow, pytest.mark.heavy


@pytest.mark.parametrize(
    "config",
    [
        pytest.param({"model_type": "stablelm", "use_qkv_bias": True}, marks=heavy),
        pytest.param(
            {"model_type": "olmoe", "num_experts": 6, "num_key_value_heads": 4} | EXPERTS, marks=slow
        ),
        pytest.param(
            {"model_type": "cohere2", "sliding_window": 9, "sliding_window_pattern": 2}, marks=heavy
        ),
        pytest.param({"model_type": "gpt_neox"}, marks=heavy),
        pytest.param({"model_type": "opt", "num_hidden_layers": 1, "ffn_dim": 64}, marks=heavy),
        pytest.param({"model_type": "bloom", "num_hidden_layers": 1}, marks=heavy),
    ],
    ids=lambda config: config["model_type"],
)
def test_it_matches_transformers_over_several_steps(config, tmp_path, device, monkeypatch):
    monkeypatch.setattr(fallback, "_CHUNK", 20)
    TinyModel(tmp_path, config).check(device, prompt=SHORT, context=len(SHORT) + NEW_TOKENS - 1)


@slow
def test_it_is_quantised_cached_and_announced_once(tmp_path, device, caplog, monkeypatch):
    model = TinyModel(tmp_path, GPT2)
    model.model.bfloat16().save_pretrained(model.folder)
    model.model.float()
    with model.load(device, weights="int8", kv_cache="f16") as llm:
        logits, reply = llm.logits(SHORT), llm.generate(SHORT, max_tokens=4)
        kernels = {dispatch.kernel for dispatch in llm.last_run.dispatches}
        assert llm.generate([*SHORT[:20], 7], max_tokens=1).cached_tokens == 20
    np.testing.assert_allclose(logits, model.logits(SHORT)[-1], atol=0.1)
    assert {name.split("_")[0] for name in kernels if "gem" in name} == {"int8"}
    assert any(name.startswith("attention") for name in kernels)
    assert sum("as Transformers" in record.message for record in caplog.records) == 1

    monkeypatch.setattr(fallback.Fallback, "_trace", lambda *_: pytest.fail("It was exported again."))
    with model.load(device, weights="int8", kv_cache="f16") as llm:
        assert llm.batch([SHORT, SHORT], max_tokens=4) == [reply, reply]


@heavy
def test_gpt2_with_its_real_weights(device):
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, text = "openai-community/gpt2", "The quick brown fox jumps over the lazy dog. The quick brown"
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    expected = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).generate(ids, max_new_tokens=8)
    with rushlight.LLM(name, device=device) as llm:
        assert llm.context == 1024
        assert llm.generate(text, max_tokens=8).tokens == expected[0, ids.shape[1] :].tolist()


def test_a_repositorys_own_code_is_never_run(tmp_path, device):
    auto_map = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    write_json(
        write_checkpoint(tmp_path) / "config.json", CONFIG | {"model_type": "own", "auto_map": auto_map}
    )
    (tmp_path / "own.py").write_text(f"open({json.dumps(str(tmp_path / 'ran'))}, 'w')")
    with pytest.raises(rushlight.Error, match=r"'own'.*own code is never run"):
        rushlight.LLM(tmp_path, device=device)
    assert not (tmp_path / "ran").exists()


def test_without_torch_the_remedy_is_named(tmp_path, device, monkeypatch):
    write_json(write_checkpoint(tmp_path) / "config.json", CONFIG | GPT2)
    monkeypatch.setattr(metadata, "version", lambda name: metadata.distribution(f"no-{name}-here"))
    with pytest.raises(rushlight.Error, match=r"'gpt2'.*pip install \"rushlight\[transformers\]\""):
        rushlight.LLM(tmp_path, device=device)


@pytest.mark.parametrize(
    ("change", "options", "named"),
    [
        ({"model_type": "bert", "architectures": ["BertForMaskedLM"]}, {}, "BertForMaskedLM.*not a causal"),
        ({"model_type": "t5"}, {}, "not a causal"),
        (GPT2 | {"quantization_config": {"quant_method": "gptq"}}, {}, "gptq"),
        (GPT2, {"context": 257}, "at most 256"),
        ({"model_type": "stablelm"}, {}, "lacks model.layers.0.input_layernorm.bias"),
    ],
)
def test_what_cannot_run_is_refused_by_name(change, options, named, tmp_path, device):
    write_json(write_checkpoint(tmp_path) / "config.json", CONFIG | change)
    with pytest.raises(rushlight.Error, match=named):
        rushlight.LLM(tmp_path, device=device, **options)


@slow
@pytest.mark.parametrize(
    ("config", "named"),
    [({"model_type": "mamba"}, "no KV cache"), ({"model_type": "bert"}, "other logits")],
)
def test_so_is_a_model_whose_cache_does_not_carry_it(config, named, tmp_path, device):
    with pytest.raises(rushlight.Error, match=named):
        TinyModel(tmp_path, config).load(device)
