"""Qwen3.5 and LFM2, most of whose layers are recurrent, with and without experts."""

from dataclasses import replace

import gguf
import numpy as np
import pytest

import rushlight
from rushlight import models
from rushlight.llm.source import read_source
from rushlight.plan.profile import BASELINE, FAST, SOFTWARE
from tests.support import gguf_files
from tests.support.families import PROMPT, SIZES, TinyModel
from tests.support.gguf_layouts import LAYOUTS, qwen_settings, qwen_tensors
from tests.support.hybrids import LFM2, QWEN3_5

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
QWEN3_5_MOE = QWEN3_5 | EXPERTS | {"model_type": "qwen3_5_moe_text", "shared_expert_intermediate_size": 64}
LFM2_MOE = EXPERTS | {
    "model_type": "lfm2_moe",
    "num_hidden_layers": 3,
    "layer_types": ["conv", "full_attention", "conv"],
    "num_dense_layers": 1,
    "tie_word_embeddings": True,
}
VISION = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 1, "out_hidden_size": 64}
SHORT = PROMPT[:30]
slow = pytest.mark.slow


each_family = pytest.mark.parametrize(
    "config", [QWEN3_5, QWEN3_5_MOE, LFM2, LFM2_MOE], ids=lambda config: config["model_type"]
)


def test_qwen3_5_as_published_with_a_vision_tower_and_a_draft_layer(tmp_path, device):
    from safetensors.numpy import load_file, save_file

    config = {"model_type": "qwen3_5", "text_config": QWEN3_5, "vision_config": VISION}
    model = TinyModel(tmp_path, config, as_given=True)
    path = model.folder / "model.safetensors"
    save_file(load_file(path) | {"mtp.fc.weight": np.ones((4, 4), np.float32)}, path)
    model.check(device)


@pytest.mark.parametrize(
    "config",
    [
        LFM2,
        pytest.param(LFM2 | {"conv_bias": True, "conv_L_cache": 4, "tie_embedding": False}, marks=slow),
        pytest.param(QWEN3_5_MOE, marks=slow),
        pytest.param(LFM2_MOE | {"routed_scaling_factor": 1.5}, marks=slow),
        pytest.param(LFM2_MOE | {"use_expert_bias": False, "norm_topk_prob": False}, marks=pytest.mark.heavy),
    ],
)
def test_a_checkpoint_matches_transformers(config, tmp_path, device):
    TinyModel(tmp_path, config, as_given=True).check(device)


@slow
@each_family
def test_a_gguf_file_matches_transformers(config, tmp_path, device):
    model = TinyModel(tmp_path, config)
    model.check(device, model.gguf(family=LAYOUTS[config["model_type"]]), prompt=SHORT)


@pytest.mark.heavy
@each_family
def test_llama_cpp_reads_the_gguf_file_alike(config, tmp_path):
    model = TinyModel(tmp_path, config)
    model.check_llama_cpp(model.gguf(family=LAYOUTS[config["model_type"]]))


@slow
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_a_quantised_gguf_file_with_a_draft_layer_takes_an_adapter(tmp_path, device):
    """The adapter knows nothing of the order in which the file holds its heads."""
    import peft
    import torch

    model, kind = TinyModel(tmp_path, QWEN3_5), gguf.GGMLQuantizationType.Q8_0
    for module in model.model.modules():
        if isinstance(module, torch.nn.Linear | torch.nn.Embedding):
            module.weight[:] = torch.tensor(gguf.dequantize(gguf.quantize(module.weight.numpy(), kind), kind))
    model.model.save_pretrained(model.folder)
    draft = {"blk.2.nextn.enorm.weight": np.ones(64)}
    file = model.gguf(
        family=gguf_files.Family(gguf.MODEL_ARCH.QWEN35, qwen_settings, lambda *x: qwen_tensors(*x) | draft),
        types=lambda name: "F32" if "conv1d" in name else "Q8_0",
        metadata={
            "qwen35.block_count": 3,
            "qwen35.nextn_predict_layers": 1,
            "qwen35.full_attention_interval": None,
            "qwen35.attention.recurrent_layers": [True, False, False],
        },
    )
    adapter = peft.LoraConfig(r=4, lora_alpha=2, target_modules="all-linear", init_lora_weights=False)
    model.model = peft.get_peft_model(model.model, adapter).requires_grad_(False)
    model.model.save_pretrained(tmp_path / "adapter")
    model.check(device, file, prompt=SHORT, lora=tmp_path / "adapter")


@slow
@pytest.mark.parametrize("profile", [BASELINE, replace(FAST, storage_buffers=16, binding_bytes=1 << 30)])
def test_qwen3_5_9b_plans_few_dispatches_and_one_lane(profile):
    decoder = read_source("qwen3.5-9b", random_shapes=True).compile(profile, None)
    steps = [step.op for step in decoder.plan.methods["forward"].steps]
    assert (steps.count("GatedDeltaRule"), decoder.layout.lanes) == (24, 1)
    assert len(steps) <= 7 * 32


def test_small_states_get_several_lanes_by_default(tmp_path):
    source = read_source(TinyModel(tmp_path, LFM2).folder, weights="f32")
    assert source.compile(SOFTWARE, None).layout.lanes == 8


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (QWEN3_5 | {"attn_output_gate": False}, "attn_output_gate"),
        (QWEN3_5 | {"output_gate_type": "sigmoid"}, "output_gate_type"),
        (QWEN3_5 | {"layer_types": ["linear_attention", "sparse_attention"]}, "sparse_attention"),
        (LFM2 | {"layer_types": ["conv", "sliding_attention", "conv"]}, "sliding_attention"),
        (LFM2 | {"full_attn_idxs": 1}, "full_attn_idxs"),
        (LFM2 | {"architectures": ["Lfm2BidirectionalForMaskedLM"]}, "Lfm2Bidirectional"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, named):
    with pytest.raises(rushlight.Error, match=named):
        models.from_config(SIZES | config)
