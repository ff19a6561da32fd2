"""Gemma 2, 3 and 4, with the options of the published models, against Transformers and llama.cpp."""

import pytest
from safetensors.numpy import load_file, save_file

import rushlight
from rushlight import models
from tests.support.families import PROMPT, SIZES, TinyModel
from tests.support.gguf_layouts import FULL, LAYOUTS, SLIDING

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


def as_gguf(model, form):
    return model.gguf(family=LAYOUTS[FORMS[form].get("text_config", FORMS[form])["model_type"]])


def add_unread_tensors(file):
    """Published files hold projections for the layers that reuse a cache, which Transformers now drops."""
    tensors = load_file(file)
    for name in ("k_proj", "v_proj", "k_norm"):
        source = f"model.language_model.layers.3.self_attn.{name}.weight"
        tensors[source.replace(".3.", ".5.")] = tensors[source] * 2
    save_file(tensors, file)


def forms(*quick):
    return [pytest.param(form, marks=() if form in quick else pytest.mark.slow) for form in FORMS]


@pytest.mark.parametrize("form", forms("gemma 4 e2b"))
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
