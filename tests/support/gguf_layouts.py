"""How llama.cpp's converter lays out the families with experts, windows or recurrent layers."""

import numpy as np
from gguf import MODEL_ARCH, ExpertGatingFuncType

from tests.support.gguf_files import FAMILIES, Family, decoder_settings, llama_tensors, stacked_experts

SLIDING, FULL = "sliding_attention", "full_attention"


def expert_settings(writer, config):
    if count := config.get("num_local_experts") or config.get("num_experts"):
        writer.add_expert_count(count)
        writer.add_expert_used_count(config["num_experts_per_tok"])
    if "moe_intermediate_size" in config:
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])


def mixture_settings(writer, config):
    decoder_settings(writer, config)
    expert_settings(writer, config)


def mixtral_tensors(tensors, config):
    return stacked_experts(llama_tensors(tensors, config))


def gpt_oss_settings(writer, config):
    mixture_settings(writer, config | {"moe_intermediate_size": config["intermediate_size"]})
    writer.add_sliding_window(config["sliding_window"])


def gpt_oss_tensors(tensors, config):
    changed = dict(tensors)
    for layer in range(config["num_hidden_layers"]):
        theirs, ours = f"model.layers.{layer}", f"blk.{layer}"
        changed[f"{ours}.attn_sinks.weight"] = changed.pop(f"{theirs}.self_attn.sinks")
        changed[f"{ours}.post_attention_norm.weight"] = changed.pop(
            f"{theirs}.post_attention_layernorm.weight"
        )
        for kind, suffix in (("weight", ""), ("bias", "_bias")):
            both, down = (changed.pop(f"{theirs}.mlp.experts.{n}_proj{suffix}") for n in ("gate_up", "down"))
            for role, x in (("gate", both[..., ::2]), ("up", both[..., 1::2]), ("down", down)):
                changed[f"{ours}.ffn_{role}_exps.{kind}"] = np.ascontiguousarray(np.moveaxis(x, -1, 1))
    return changed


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


def qwen_settings(writer, config):
    decoder_settings(writer, config)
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
    for name, x in stacked_experts(tensors).items():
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
    decoder_settings(writer, config | own | {"intermediate_size": 96})
    writer.add_shortconv_l_cache(config["conv_L_cache"])
    expert_settings(writer, config)
    if "num_experts" in config:
        writer.add_leading_dense_block_count(config["num_dense_layers"])
        writer.add_expert_gating_func(ExpertGatingFuncType.SIGMOID)


def lfm2_tensors(tensors, _config):
    return {
        name + ".bias" * name.endswith("expert_bias"): x.squeeze()
        for name, x in stacked_experts(tensors).items()
    }


LAYOUTS = FAMILIES | {
    "mixtral": Family(MODEL_ARCH.LLAMA, mixture_settings, mixtral_tensors),
    "qwen3_moe": Family(MODEL_ARCH.QWEN3MOE, mixture_settings, stacked_experts),
    "gpt_oss": Family(MODEL_ARCH.GPT_OSS, gpt_oss_settings, gpt_oss_tensors),
    "gemma2": Family(MODEL_ARCH.GEMMA2, gemma2_settings, with_whole_gains),
    "gemma3_text": Family(MODEL_ARCH.GEMMA3, gemma3_settings, with_whole_gains),
    "gemma4_text": Family(MODEL_ARCH.GEMMA4, gemma4_settings, gemma4_tensors),
    "qwen3_5_text": Family(MODEL_ARCH.QWEN35, qwen_settings, qwen_tensors),
    "qwen3_5_moe_text": Family(MODEL_ARCH.QWEN35MOE, qwen_settings, qwen_tensors),
    "lfm2": Family(MODEL_ARCH.LFM2, lfm2_settings, lfm2_tensors),
    "lfm2_moe": Family(MODEL_ARCH.LFM2MOE, lfm2_settings, lfm2_tensors),
}
"""By the text model's `model_type`."""
