"""Adapters that PEFT made, against PEFT."""

import copy
import json
import shutil

import numpy as np
import pytest
import safetensors.numpy

import rushlight
from rushlight.checkpoints.lora import Lora, factor_names
from rushlight.checkpoints.repository import Repository
from tests.models.test_multimodal import PIXTRAL
from tests.support.checkpoints import CONFIG, VOCABULARY, as_loaded, write_checkpoint, write_json
from tests.support.cli import cli
from tests.support.families import TinyModel
from tests.support.gguf_files import write_gguf

IDS = np.random.default_rng(0).integers(VOCABULARY, size=12).tolist()
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def adapt(base, folder, **options):
    """Saves an adapter whose every parameter is perturbed, and gives PEFT's logits with it."""
    import peft
    import torch
    from transformers import AutoModelForCausalLM

    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | options)
    model = peft.get_peft_model(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32), config)
    with torch.no_grad():
        for parameter in (p for p in model.parameters() if p.requires_grad):
            parameter.add_(0.05 * torch.randn_like(parameter))
        model.save_pretrained(folder)
        return model.eval()(torch.tensor([IDS])).logits[0, -1].numpy()


def logits(model, device, **options):
    with rushlight.LLM(model, kv_cache="f32", context=16, device=device, **options) as llm:
        return llm.logits(IDS)


@pytest.mark.parametrize(
    ("config", "options"),
    [
        (
            {"model_type": "qwen2"},
            {
                "use_rslora": True,
                "rank_pattern": {"1.self_attn.v_proj": 2},
                "alpha_pattern": {"up_proj": 20},
                "bias": "all",
            },
        ),
        ({}, {"target_modules": ["embed_tokens", "k_proj"], "modules_to_save": ["lm_head", "norm"]}),
        ({"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"]}),
        pytest.param(
            {
                "model_type": "granitemoehybrid",
                "layer_types": ["attention"] * 2,
                "num_local_experts": 0,
                "shared_intermediate_size": 32,
            },
            {"target_modules": ["input_linear", "lm_head"]},
            marks=pytest.mark.slow,
        ),
    ],
    ids=["patterns and biases", "embedding and whole modules", "a copied embedding", "a fused projection"],
)
def test_an_adapter_gives_pefts_logits(config, options, tmp_path, device):
    base = write_checkpoint(tmp_path / "base", **config)
    expected = adapt(base, tmp_path / "adapter", **options)
    np.testing.assert_allclose(
        logits(base, device, weights="f32", lora=tmp_path / "adapter"), expected, atol=1e-4
    )


@pytest.fixture(scope="module")
def rounded(tmp_path_factory):
    """A checkpoint whose weights int8 holds, an adapter for it, and PEFT's logits."""
    root = tmp_path_factory.mktemp("lora")
    original = write_checkpoint(root / "original")
    base = write_checkpoint(root / "base", tensors=as_loaded(original, "int8"))
    return original, base, root / "adapter", adapt(base, root / "adapter")


def test_it_applies_to_quantised_weights_and_to_gguf(rounded, tmp_path, device):
    original, base, adapter, expected = rounded
    assert abs(logits(original, device, weights="int8") - expected).max() > 0.2
    for _ in range(2):  # The second time from a kept plan.
        np.testing.assert_allclose(
            logits(original, device, weights="int8", lora=adapter), expected, atol=1e-4
        )
    file = write_gguf(base, tmp_path / "model.gguf", types="F32")
    np.testing.assert_allclose(logits(file, device, lora=adapter), expected, atol=1e-4)


def test_an_adapter_in_the_models_folder_is_applied_and_one_alone_finds_its_base(rounded, tmp_path, device):
    _, base, adapter, expected = rounded
    both = shutil.copytree(adapter, shutil.copytree(base, tmp_path / "both"), dirs_exist_ok=True)
    for model in (both, adapter):
        np.testing.assert_allclose(logits(model, device, weights="f32"), expected, atol=1e-4)
    with pytest.raises(rushlight.Error, match="adapter of its own"):
        logits(both, device, lora=adapter)


@pytest.mark.parametrize(
    ("change", "model", "message"),
    [
        ({"use_dora": True}, {}, "use_dora=True.*merge_and_unload"),
        ({"peft_type": "IA3"}, {}, "IA3"),
        ({"init_lora_weights": "pissa"}, {}, "pissa"),
        ({"r": 8}, {}, "adapter does not fit.*lora_A"),
        ({"rank_pattern": {"(": 2}}, {}, "invalid pattern"),
        ({}, {"num_hidden_layers": 1}, "adapter holds model.layers.1"),
        ({}, {"hidden_size": CONFIG["hidden_size"] * 2}, "adapter does not fit"),
    ],
)
def test_an_adapter_that_cannot_be_applied_is_refused(rounded, change, model, message, tmp_path, device):
    adapter = shutil.copytree(rounded[2], tmp_path / "adapter")
    path = adapter / "adapter_config.json"
    write_json(path, json.loads(path.read_text()) | change)
    with pytest.raises(rushlight.Error, match=message):
        logits(write_checkpoint(tmp_path / "base", **model), device, lora=adapter)


def test_a_folder_without_an_adapter_is_named(model, device):
    with pytest.raises(rushlight.Error, match=r"no adapter_config\.json"):
        logits(model, device, lora=model)


def test_a_pattern_names_a_multimodal_models_module_as_peft_does(tmp_path):
    module, ones = "model.language_model.layers.0.mlp.up_proj", np.ones((2, 2), np.float32)
    factors = dict.fromkeys(factor_names(f"base_model.model.{module}"), ones)
    safetensors.numpy.save_file(factors, tmp_path / "adapter_model.safetensors")
    write_json(tmp_path / "adapter_config.json", {"r": 2, "lora_alpha": 2, "alpha_pattern": {module: 6}})
    low_rank = Lora(Repository(str(tmp_path))).low_rank("model.layers.0.mlp.up_proj", (2, 2), set())
    np.testing.assert_array_equal(low_rank.up, 3 * ones)


@pytest.mark.heavy
def test_a_multimodal_models_adapter_is_read_and_written_by_pefts_names(tmp_path, device):
    import peft
    import torch

    config = {"model_type": "mistral3", "text_config": {"model_type": "mistral"}, "vision_config": PIXTRAL}
    tiny = TinyModel(tmp_path, config | {"tie_word_embeddings": False})

    def check(adapted, folder):
        with torch.no_grad():
            expected = adapted(input_ids=torch.tensor([IDS])).logits[0, -1].numpy()
        np.testing.assert_allclose(
            logits(tiny.folder, device, weights="f32", lora=folder), expected, atol=1e-4
        )
        assert abs(tiny.logits(IDS)[-1] - expected).max() > 0.01

    options = peft.LoraConfig(r=4, target_modules=["down_proj"], init_lora_weights=False)
    (theirs := peft.get_peft_model(copy.deepcopy(tiny.model), options)).save_pretrained(tmp_path / "theirs")
    check(theirs, tmp_path / "theirs")

    (tmp_path / "data").write_text('{"text": "abc"}')
    options = ["--weights", "f32", "--target", "down_proj", "--rank", 4, "--lr", 0.01]
    assert cli("finetune", tiny.folder, tmp_path / "data", "-o", tmp_path / "ours", *options).code == 0
    check(peft.PeftModel.from_pretrained(copy.deepcopy(tiny.model), tmp_path / "ours"), tmp_path / "ours")
