"""Tiny models with recurrent layers, spelled as their published files are."""

QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "head_dim": 32,
    "attn_output_gate": True,
    "full_attention_interval": 2,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_key_head_dim": 32,
    "linear_num_value_heads": 6,
    "linear_value_head_dim": 32,
    "mamba_ssm_dtype": "float32",
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [2, 1, 1],
    },
}
LFM2 = {
    "model_type": "lfm2",
    "num_hidden_layers": 3,
    "full_attn_idxs": [1],
    "block_ff_dim": 128,
    "block_multiple_of": 32,
    "block_auto_adjust_ff_dim": True,
    "block_ffn_dim_multiplier": 1.0,
    "conv_L_cache": 3,
    "norm_eps": 1e-4,
    "tie_embedding": True,
}
