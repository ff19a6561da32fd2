"""Phi, SmolLM3, Ministral 3 and the text models of Qwen-VL, against Transformers and llama.cpp."""

import math

import gguf
import numpy as np
import pytest

import rushlight
from rushlight import models
from rushlight.llm.source import read_source
from tests.support.families import CONTEXT, SIZES, TinyModel
from tests.support.gguf_files import Family, decoder_settings, llama_settings, llama_tensors

LONGROPE = {
    "type": "longrope",
    "short_factor": np.linspace(1, 2, 6).tolist(),
    "long_factor": np.linspace(1.5, 9, 6).tolist(),
}
PHI_4_MINI = {
    "model_type": "phi3",
    "rope_scaling": LONGROPE,
    "partial_rotary_factor": 0.75,
    "max_position_embeddings": 1024,
    "original_max_position_embeddings": 256,
    "tie_word_embeddings": True,
}
TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 1, "out_hidden_size": 64}
MINISTRAL_3 = {
    "model_type": "ministral3",
    "head_dim": 32,
    "rope_parameters": {
        "type": "yarn",
        "rope_type": "yarn",
        "rope_theta": 500.0,
        "factor": 8.0,
        "original_max_position_embeddings": 32,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.4,
    },
}


def phi_settings(writer, config):
    decoder_settings(writer, config | {"head_dim": None})
    writer.add_rope_dimension_count(int(config["head_dim"] * config.get("partial_rotary_factor", 1)))
    writer.add_rope_scaling_orig_ctx_len(original := config["original_max_position_embeddings"])
    writer.add_sliding_window(config.get("sliding_window") or 0)
    if "rope_scaling" in config:
        stretch = config["max_position_embeddings"] / original
        writer.add_rope_scaling_attn_factors(math.sqrt(1 + math.log(stretch, original)))


def phi_tensors(tensors, config):
    kinds = ("long", "short") if "rope_scaling" in config else ()
    return tensors | {
        f"rope_factors_{x}.weight": np.array(config["rope_scaling"][f"{x}_factor"]) for x in kinds
    }


def ministral_settings(writer, config):
    llama_settings(writer, config)
    writer.add_rope_scaling_yarn_log_mul(config["rope_parameters"]["mscale_all_dim"])
    writer.add_attn_temperature_scale(config["rope_parameters"]["llama_4_scaling_beta"])


def qwen_vl_settings(writer, config):
    decoder_settings(writer, config)
    writer.add_rope_dimension_sections([*config["rope_scaling"]["mrope_section"], 0])
    if config["model_type"] == "qwen3_vl_text":
        writer.add_num_deepstack_layers(1)


PHI = Family(gguf.MODEL_ARCH.PHI3, phi_settings, phi_tensors)
FORMS = {
    "phi-4-mini": (PHI_4_MINI, PHI),
    "phi-3, with a window": (
        {"model_type": "phi3", "original_max_position_embeddings": 256, "sliding_window": 100},
        PHI,
    ),
    "smollm3": (
        {"model_type": "smollm3", "num_hidden_layers": 4, "rope_theta": 500.0, "tie_word_embeddings": True},
        Family(gguf.MODEL_ARCH.SMOLLM3, llama_settings, llama_tensors),
    ),
    "ministral 3": (MINISTRAL_3, Family(gguf.MODEL_ARCH.MISTRAL3, ministral_settings, llama_tensors)),
    "qwen2.5-vl": (
        {
            "model_type": "qwen2_5_vl",
            "vision_config": TOWER,
            "text_config": {
                "model_type": "qwen2_5_vl_text",
                "rms_norm_eps": 1e-9,  # Some builds of llama.cpp take it to be 0.
                "rope_theta": 500.0,
                "rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]},
            },
        },
        Family(gguf.MODEL_ARCH.QWEN2VL, qwen_vl_settings),
    ),
    "qwen3-vl": (
        {
            "model_type": "qwen3_vl",
            "vision_config": TOWER | {"deepstack_visual_indexes": [0], "num_position_embeddings": 4},
            "text_config": {
                "model_type": "qwen3_vl_text",
                "rope_theta": 500.0,
                "rope_scaling": {
                    "rope_type": "default",
                    "mrope_interleaved": True,
                    "mrope_section": [3, 3, 2],
                },
            },
        },
        Family(gguf.MODEL_ARCH.QWEN3VL, qwen_vl_settings),
    ),
}
QUICK = ("phi-4-mini", "ministral 3")


@pytest.mark.parametrize(
    "form", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in FORMS]
)
def test_a_published_checkpoint_and_its_gguf_form_match_transformers(form, tmp_path, device, caplog):
    config, layout = FORMS[form]
    model = TinyModel(tmp_path, config, as_given=True)
    model.check(device)
    model.check(device, model.gguf(family=layout))
    assert not [record for record in caplog.records if "ignores" in record.message]


@pytest.mark.heavy
@pytest.mark.parametrize("form", FORMS)
def test_llama_cpp_agrees(form, tmp_path):
    config, layout = FORMS[form]
    model = TinyModel(tmp_path, config, as_given=True)
    model.check_llama_cpp(model.gguf(family=layout))


@pytest.mark.slow
def test_a_context_beyond_the_original_one_takes_longropes_long_factors(tmp_path, device):
    """Transformers takes them once a text is that long, as this prompt is."""
    model = TinyModel(tmp_path, PHI_4_MINI | {"original_max_position_embeddings": CONTEXT // 2})
    assert read_source(model.folder, weights="f32").context == CONTEXT // 2
    model.check(device)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (PHI_4_MINI | {"partial_rotary_factor": 1.0}, "long_factor must be 8 positive numbers"),
        (PHI_4_MINI | {"partial_rotary_factor": 0.2}, "0.2 is not whole pairs"),
        ({"model_type": "smollm3", "use_sliding_window": True}, "use_sliding_window"),
        ({"model_type": "smollm3", "no_rope_layers": [1]}, "no_rope_layers"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(config, named):
    with pytest.raises(rushlight.Error, match=named):
        models.from_config(SIZES | config)
