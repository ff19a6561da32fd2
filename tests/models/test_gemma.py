"""Gemma 2, 3 and 4, with the options of the published models, against Transformers and llama.cpp."""

from dataclasses import replace

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import rushlight
from rushlight import models
from rushlight.llm.source import read_source
from rushlight.plan.profile import FAST
from tests.support.families import PROMPT, SIZES, TinyModel
from tests.support.gguf_files import Family, decoder_settings

SLIDING, FULL = "sliding_attention", "full_attention"
TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
GEMMA = {"sliding_window": 9, "tie_word_embeddings": True}
GEMMA_4 = GEMMA | {
    "model_type": "gemma4_text",
    "num_hidden_layers": 2,
    "layer_types": [SLIDING, FULL],
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    "hidden_size_per_layer_input": 0,
    "rope_parameters": {
        SLIDING: {"rope_type": "default", "rope_theta": 50.0},
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 500.0},
    },
}
E2B = GEMMA_4 | {
    "num_hidden_layers": 6,
    "layer_types": [SLIDING, FULL] * 3,
    "num_key_value_heads": 1,
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": SIZES["vocab_size"],
}
K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}

FORMS = {
    "gemma 2": GEMMA
    | {
        "model_type": "gemma2",
        "query_pre_attn_scalar": 16,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "gemma 3 4b": {
        "model_type": "gemma3",
        "vision_config": TOWER | {"model_type": "siglip_vision_model", "image_size": 32},
        "text_config": GEMMA
        | {
            "model_type": "gemma3_text",
            "num_hidden_layers": 6,
            "query_pre_attn_scalar": 16,
            "rope_scaling": {"rope_type": "linear", "factor": 8.0},
            "rope_local_base_freq": 50.0,
        },
    },
    "gemma 4 e2b": {
        "model_type": "gemma4",
        "vision_config": TOWER | {"num_key_value_heads": 1, "head_dim": 16, "position_embedding_size": 4},
        "audio_config": {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1},
        "text_config": E2B,
    },
    "gemma 4 31b": GEMMA_4 | K_IS_V,
    "gemma 4 26b-a4b": GEMMA_4 | K_IS_V | EXPERTS,
}


def gemma2_settings(writer, config):
    decoder_settings(writer, config)
    writer.add_sliding_window(config["sliding_window"])
    writer.add_attn_logit_softcapping(config["attn_logit_softcapping"])
    writer.add_final_logit_softcapping(config["final_logit_softcapping"])


def gemma3_settings(writer, config):
    decoder_settings(writer, config | {"rope_theta": 1e6})
    writer.add_sliding_window(config["sliding_window"])
    writer.add_rope_freq_base_swa(config["rope_local_base_freq"])


def gemma4_settings(writer, config):
    ropes, slides = config["rope_parameters"], [kind == SLIDING for kind in config["layer_types"]]
    shared, width = config.get("num_kv_shared_layers", 0), config["intermediate_size"]
    if config.get("use_double_wide_mlp"):
        width = [width] * (len(slides) - shared) + [2 * width] * shared
    key_heads = config["num_key_value_heads"]
    if "num_global_key_value_heads" in config:
        key_heads = [key_heads if x else config["num_global_key_value_heads"] for x in slides]
    full = {"head_dim": config["global_head_dim"], "rope_parameters": ropes[FULL]}
    decoder_settings(writer, config | full | {"intermediate_size": width, "num_key_value_heads": key_heads})
    writer.add_rope_dimension_count(config["global_head_dim"])
    for add in (writer.add_key_length_swa, writer.add_value_length_swa, writer.add_rope_dimension_count_swa):
        add(config["head_dim"])
    writer.add_rope_freq_base_swa(ropes[SLIDING]["rope_theta"])
    writer.add_sliding_window(config["sliding_window"])
    writer.add_sliding_window_pattern(slides)
    writer.add_final_logit_softcapping(config["final_logit_softcapping"])
    writer.add_shared_kv_layers(shared)
    writer.add_embedding_length_per_layer_input(config["hidden_size_per_layer_input"])
    if config.get("enable_moe_block"):
        writer.add_expert_count(config["num_experts"])
        writer.add_expert_used_count(config["top_k_experts"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def with_whole_gains(tensors, _config):
    return {name: x + 1 if name.endswith("norm.weight") else x for name, x in tensors.items()}


def gemma4_tensors(tensors, config):
    scales = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}
    pairs = config["global_head_dim"] // 2
    turning = pairs * config["rope_parameters"][FULL]["partial_rotary_factor"]
    changed = {"rope_freqs.weight": np.where(np.arange(pairs) < turning, 1, 1e30)}
    for name, x in tensors.items():
        if (own := name.split(".", 3)[-1]) in scales:
            changed[f"blk.{name.split('.')[2]}.{scales[own]}"] = x
        else:
            changed[name.removesuffix(".weight") + ".weight"] = x
    return changed


LAYOUTS = {
    "gemma 2": Family(gguf.MODEL_ARCH.GEMMA2, gemma2_settings, with_whole_gains),
    "gemma 3": Family(gguf.MODEL_ARCH.GEMMA3, gemma3_settings, with_whole_gains),
    "gemma 4": Family(gguf.MODEL_ARCH.GEMMA4, gemma4_settings, gemma4_tensors),
}


def as_gguf(model, form, **options):
    return model.gguf(family=LAYOUTS[form[: len("gemma 4")]], **options)


def add_unread_tensors(file):
    """Published files hold projections for the layers that reuse a cache, which Transformers now drops."""
    tensors = load_file(file)
    for name in ("k_proj", "v_proj", "k_norm"):
        source = f"model.language_model.layers.3.self_attn.{name}.weight"
        tensors[source.replace(".3.", ".5.")] = tensors[source] * 2
    save_file(tensors, file)


def forms(*quick):
    return [pytest.param(form, marks=() if form in quick else pytest.mark.slow) for form in FORMS]


@pytest.mark.parametrize("form", forms("gemma 3 4b", "gemma 4 e2b"))
def test_a_published_checkpoint_and_its_gguf_form_match_transformers(form, tmp_path, device):
    model = TinyModel(tmp_path, FORMS[form], as_given=True)
    if form == "gemma 4 e2b":
        add_unread_tensors(model.folder / "model.safetensors")
    model.check(device)
    model.check(device, as_gguf(model, form))


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [
        GEMMA | {"model_type": "gemma3_text", "layer_types": [FULL, SLIDING], "query_pre_attn_scalar": 24},
        {
            "model_type": "gemma4_unified",
            "vision_config": {"mm_embed_dim": 16, "output_proj_dims": 16, "patch_size": 2},
            "text_config": GEMMA_4 | K_IS_V | {"model_type": "gemma4_unified_text"},
        },
    ],
)
def test_a_checkpoint_in_the_latest_spelling_matches_transformers(config, tmp_path, device):
    TinyModel(tmp_path, config).check(device)


@pytest.mark.heavy
@pytest.mark.parametrize("form", FORMS)
def test_llama_cpp_agrees(form, tmp_path):
    """Its GELU looks up halves in a table."""
    model = TinyModel(tmp_path, FORMS[form], as_given=True)
    model.check_llama_cpp(as_gguf(model, form), atol=2e-2)


@pytest.mark.slow
def test_e4b_at_its_published_size_plans_few_dispatches_and_shaders():
    roomy = replace(FAST, storage_buffers=16, binding_bytes=1 << 30)
    plan = read_source("gemma-4-e4b", random_shapes=True).compile(roomy, None).plan
    assert len(plan.methods["forward"].steps) <= 11 * 42
    assert len(plan.shaders) < 120


@pytest.mark.heavy
def test_a_gpus_kernels_at_the_published_head_sizes(tmp_path, gpu_kernels):
    model = TinyModel(tmp_path, E2B | {"head_dim": 256, "global_head_dim": 512, "num_attention_heads": 2})
    model.check(gpu_kernels, prompt=PROMPT[:40])


@pytest.mark.slow
def test_layers_that_share_a_cache_serve_turns_branches_and_batches(tmp_path, device):
    model = TinyModel(tmp_path, E2B)

    def check(prompt, completion):
        greedy = model.logits(prompt + completion.tokens)[len(prompt) - 1 : -1].argmax(axis=1)
        assert completion.tokens == greedy.tolist() != []
        return prompt + completion.tokens

    with model.load(device, parallel=2, context=300) as llm:
        turn = check(PROMPT, llm.generate(PROMPT, max_tokens=4)) + PROMPT[:5]
        check(turn, llm.generate(turn, max_tokens=4))
        prompts = [[*PROMPT[:140], 7], PROMPT[20:50], [9]]
        for prompt, completion in zip(prompts, llm.batch(prompts, max_tokens=4), strict=True):
            check(prompt, completion)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"hidden_activation": "gelu"}, "hidden_activation='gelu'"),
        ({"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ({"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ({"rope_parameters": {"rope_theta": 5.0}}, "rope_parameters must be given for"),
        ({"per_layer_config": {"01": {"rms_norm_eps": 0.1}}}, "rms_norm_eps=0.1 in .*per_layer_config"),
        ({"per_layer_config": {"5": {"head_dim": 32}}}, "the same head_dim"),
        ({"num_kv_shared_layers": 5}, "no earlier layer of its type"),
        ({"vocab_size_per_layer_input": 100}, "vocab_size_per_layer_input"),
        ({"enable_moe_block": True}, "lacks num_experts"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(change, named):
    with pytest.raises(rushlight.Error, match=named):
        models.from_config(SIZES | E2B | change)
