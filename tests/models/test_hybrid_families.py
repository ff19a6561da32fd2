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


def expert_settings(writer, config):
    if "num_experts" in config:
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def qwen_settings(writer, config):
    gguf_files.decoder_settings(writer, config)
    expert_settings(writer, config)
    if "num_experts" in config:
        writer.update({"qwen35moe.feed_forward_length": None})
        writer.add_expert_shared_feed_forward_length(config["shared_expert_intermediate_size"])
    writer.add_ssm_conv_kernel(config["linear_conv_kernel_dim"])
    writer.add_ssm_state_size(config["linear_key_head_dim"])
    writer.add_ssm_group_count(config["linear_num_key_heads"])
    writer.add_ssm_time_step_rank(config["linear_num_value_heads"])
    writer.add_ssm_inner_size(config["linear_value_head_dim"] * config["linear_num_value_heads"])
    writer.add_full_attention_interval(config["layer_types"].index("full_attention") + 1)
    writer.add_rope_dimension_count(config["head_dim"] // 4)
    writer.add_rope_dimension_sections([*config["rope_parameters"]["mrope_section"], 0])


def qwen_tensors(tensors, config):
    key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
    keys = 2 * key_heads * config["linear_key_head_dim"]

    def tiled(x):
        each = np.split(x, heads)
        sharing = heads // key_heads
        return np.concatenate([each[h % key_heads * sharing + h // key_heads] for h in range(heads)])

    changed = {}
    for name, x in gguf_files.stacked_experts(tensors).items():
        match name.partition(".linear_attn.")[2]:
            case "in_proj_qkv.weight" | "conv1d.weight":
                x = np.concatenate([x[:keys], tiled(x[keys:])]).squeeze()
            case "in_proj_z.weight" | "in_proj_a.weight" | "in_proj_b.weight":
                x = tiled(x)
            case "A_log":
                x = -np.exp(tiled(x))
            case "dt_bias":
                name, x = name.replace("dt_bias", "dt_proj.bias"), tiled(x)
            case "out_proj.weight":
                x = np.ascontiguousarray(tiled(x.T).T)
            case "" if name.endswith("norm.weight"):
                x = x + 1
        changed[name] = x[0] if "shared_expert_gate" in name else x
    return changed


def lfm2_settings(writer, config):
    key_heads = [config["num_key_value_heads"] * (kind != "conv") for kind in config["layer_types"]]
    own = {"num_key_value_heads": key_heads, "rms_norm_eps": config["norm_eps"]}
    gguf_files.decoder_settings(writer, config | own | {"intermediate_size": 96})
    writer.add_shortconv_l_cache(config["conv_L_cache"])
    expert_settings(writer, config)
    if "num_experts" in config:
        writer.add_leading_dense_block_count(config["num_dense_layers"])
        writer.add_expert_gating_func(gguf.ExpertGatingFuncType.SIGMOID)


def lfm2_tensors(tensors, _config):
    return {
        name + ".bias" * name.endswith("expert_bias"): x.squeeze()
        for name, x in gguf_files.stacked_experts(tensors).items()
    }


LAYOUTS = {
    "qwen3_5_text": gguf_files.Family(gguf.MODEL_ARCH.QWEN35, qwen_settings, qwen_tensors),
    "qwen3_5_moe_text": gguf_files.Family(gguf.MODEL_ARCH.QWEN35MOE, qwen_settings, qwen_tensors),
    "lfm2": gguf_files.Family(gguf.MODEL_ARCH.LFM2, lfm2_settings, lfm2_tensors),
    "lfm2_moe": gguf_files.Family(gguf.MODEL_ARCH.LFM2MOE, lfm2_settings, lfm2_tensors),
}
each_family = pytest.mark.parametrize("config", [QWEN3_5, QWEN3_5_MOE, LFM2, LFM2_MOE], ids=list(LAYOUTS))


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
