"""Mixtral, Qwen3 with experts and gpt-oss, in each way that their experts are stored."""

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file, save_file

import rushlight
from tests.support.checkpoints import write_json
from tests.support.families import PROMPT, TinyModel
from tests.support.gguf_layouts import LAYOUTS

MIXTRAL = {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
QWEN3 = {
    "model_type": "qwen3_moe",
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 32,
    "norm_topk_prob": True,
}
GPT_OSS = {
    "model_type": "gpt_oss",
    "num_local_experts": 5,
    "num_experts_per_tok": 2,
    "sliding_window": 9,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 4.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "truncate": False,
        "original_max_position_embeddings": 64,
    },
}
SHORT = PROMPT[:30]


def each(*configs):
    return pytest.mark.parametrize("config", configs, ids=[config["model_type"] for config in configs])


def rewrite(model, change):
    path = model.folder / "model.safetensors"
    save_file({name: np.ascontiguousarray(x) for name, x in change(load_file(path)).items()}, path)


@each(MIXTRAL, QWEN3 | {"norm_topk_prob": False, "mlp_only_layers": [0]}, GPT_OSS | {"swiglu_limit": 0.7})
def test_a_checkpoint_matches_transformers(config, tmp_path, device):
    TinyModel(tmp_path, config, as_given=True).check(device)


@pytest.mark.slow
@each(MIXTRAL, QWEN3, GPT_OSS)
def test_a_gguf_file_matches_transformers(config, tmp_path, device):
    model = TinyModel(tmp_path, config)
    model.check(device, model.gguf(family=LAYOUTS[config["model_type"]]), prompt=SHORT)


# llama.cpp always truncates YaRN's range, which gpt-oss was not trained with.
@pytest.mark.heavy
@each(MIXTRAL, QWEN3, GPT_OSS | {"rope_scaling": GPT_OSS["rope_scaling"] | {"truncate": True}})
def test_llama_cpp_reads_the_gguf_file_alike(config, tmp_path):
    model = TinyModel(tmp_path, config)
    model.check_llama_cpp(model.gguf(family=LAYOUTS[config["model_type"]]))


@pytest.mark.slow
@pytest.mark.parametrize("transposed", [False, True])
def test_gate_and_up_in_one_tensor(transposed, tmp_path, device):
    model = TinyModel(tmp_path, QWEN3)
    held = {name: x.numpy() for name, x in model.model.state_dict().items()}
    rewrite(
        model, lambda _: {n: x.swapaxes(1, 2) if transposed and x.ndim == 3 else x for n, x in held.items()}
    )
    model.check(device, prompt=SHORT)


@pytest.mark.slow
def test_quantised_experts_stay_near(tmp_path, device):
    model = TinyModel(tmp_path, QWEN3)
    with model.load(device, weights="int8") as llm:
        np.testing.assert_allclose(llm.logits(SHORT[:3]), model.logits(SHORT[:3])[-1], atol=0.1)


@pytest.mark.parametrize("weights", ["f32", pytest.param("int8", marks=pytest.mark.slow)])
def test_mxfp4_as_published(weights, tmp_path, device):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    model, rng = TinyModel(tmp_path, GPT_OSS), np.random.default_rng(0)

    def packed(tensors):
        for name, parameter in model.model.named_parameters():
            if parameter.ndim == 3:
                experts, columns, rows = tensors.pop(name).shape
                blocks = rng.integers(0, 256, (experts, rows, columns // 32, 16), np.uint8)
                scales = rng.integers(121, 124, blocks.shape[:3], np.uint8)
                tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
                parameter.copy_(convert_moe_packed_tensors(torch.tensor(blocks), torch.tensor(scales)))
        return tensors

    rewrite(model, packed)
    write_json(
        model.folder / "config.json",
        model.model.config.to_dict() | {"quantization_config": {"quant_method": "mxfp4"}},
    )
    if weights == "f32":
        model.check(device, prompt=SHORT)
    else:
        with model.load(device, weights=weights) as llm:
            np.testing.assert_allclose(llm.logits(SHORT[:3]), model.logits(SHORT[:3])[-1], atol=0.1)


@pytest.mark.parametrize(
    ("lost", "message"),
    [(".experts.1.w2", "lacks expert 1 of .*down_proj"), (".experts.3.", r"has shape \[3, 96, 64\]")],
)
def test_a_missing_expert_is_named(lost, message, tmp_path, device):
    model = TinyModel(tmp_path, MIXTRAL)
    rewrite(model, lambda tensors: {name: x for name, x in tensors.items() if lost not in name})
    with pytest.raises(rushlight.Error, match=message):
        model.load(device)
