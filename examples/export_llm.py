"""Export a Hugging Face Llama-family checkpoint as a 4-bit .pte with ExecuTorch's LLM exporter.

    python examples/export_llm.py smollm2_4w.pte
    python examples/export_llm.py smollm2_8da4w.pte --backend xnnpack

Needs `executorch` and `transformers` in an activated environment: the exporter calls `flatc` by name.
"""

import argparse
import json
import tempfile
from pathlib import Path

import torch
from executorch.examples.models.llama.export_llama_lib import export_llama
from executorch.extension.llm.export.config.llm_config import LlmConfig
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM


def exporter_params(config: LlamaConfig) -> dict[str, object]:
    """The architecture, in the exporter's vocabulary."""
    if config.model_type != "llama" or config.attention_bias or config.mlp_bias:
        raise SystemExit("Only the Llama architecture, without biases, is supported.")
    rope = config.rope_parameters
    if rope["rope_type"] not in ("default", "llama3"):
        raise SystemExit(f"The exporter has no {rope['rope_type']!r} RoPE scaling.")
    return {
        "dim": config.hidden_size,
        "hidden_dim": config.intermediate_size,
        "n_layers": config.num_hidden_layers,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_key_value_heads,
        "head_dim": config.head_dim,
        "vocab_size": config.vocab_size,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": rope["rope_theta"],
        "use_scaled_rope": rope["rope_type"] == "llama3",
        "rope_scale_factor": rope.get("factor", 1),
    }


def exporter_weights(model: LlamaForCausalLM) -> dict[str, torch.Tensor]:
    """The weights, under the exporter's names."""

    def interleave(weight: torch.Tensor) -> torch.Tensor:
        # Transformers rotates a head's two halves; the exporter rotates neighbouring pairs.
        # Its `use_hf_rope` option would avoid this, but ignores Llama 3's frequency scaling.
        return weight.unflatten(0, (-1, 2, model.config.head_dim // 2)).transpose(1, 2).flatten(0, 2)

    weights = {
        "tok_embeddings.weight": model.model.embed_tokens.weight,
        "norm.weight": model.model.norm.weight,
        "output.weight": model.lm_head.weight,
    }
    for i, layer in enumerate(model.model.layers):
        renamed = {
            "attention_norm": layer.input_layernorm.weight,
            "attention.wq": interleave(layer.self_attn.q_proj.weight),
            "attention.wk": interleave(layer.self_attn.k_proj.weight),
            "attention.wv": layer.self_attn.v_proj.weight,
            "attention.wo": layer.self_attn.o_proj.weight,
            "ffn_norm": layer.post_attention_layernorm.weight,
            "feed_forward.w1": layer.mlp.gate_proj.weight,
            "feed_forward.w2": layer.mlp.down_proj.weight,
            "feed_forward.w3": layer.mlp.up_proj.weight,
        }
        weights |= {f"layers.{i}.{name}.weight": weight for name, weight in renamed.items()}
    return {name: weight.detach() for name, weight in weights.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path, help="the .pte file to write")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--backend", default="vulkan", choices=["vulkan", "xnnpack"], help="the delegate")
    parser.add_argument("--context", type=int, default=1024, help="tokens the KV cache holds")
    parser.add_argument("--chunk", type=int, default=128, help="most tokens in one call")
    args = parser.parse_args()
    if args.output.suffix != ".pte":
        parser.error("the output's name must end in .pte")
    if args.chunk >= args.context:
        parser.error("--chunk must be less than --context")

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    bos, eos = model.generation_config.bos_token_id, model.generation_config.eos_token_id

    config = LlmConfig()
    config.base.metadata = json.dumps(
        {"get_bos_id": bos, "get_eos_ids": eos if isinstance(eos, list) else [eos]}
    )
    config.model.use_kv_cache = True
    config.model.use_sdpa_with_kv_cache = True
    config.model.enable_dynamic_shape = True
    config.quantization.group_size = 32
    config.quantization.embedding_quantize = "4,32"
    if args.backend == "vulkan":
        config.quantization.qmode = "4w"
        config.backend.vulkan.enabled = True
    else:  # XNNPACK's 4-bit products take only activations that are rounded to 8 bits.
        config.quantization.qmode = "8da4w"
        config.backend.xnnpack.enabled = True
        config.backend.xnnpack.extended_ops = True
    config.export.max_context_length = args.context
    config.export.max_seq_length = args.chunk + 1  # The exporter's bound is exclusive.
    config.export.output_name = str(args.output)

    with tempfile.TemporaryDirectory() as scratch:
        config.base.params = f"{scratch}/params.json"
        config.base.checkpoint = f"{scratch}/weights.pth"
        Path(config.base.params).write_text(json.dumps(exporter_params(model.config)))
        torch.save(exporter_weights(model), config.base.checkpoint)
        del model  # The exporter loads its own copy.
        export_llama(config)
    print(f"Wrote {args.output} ({args.output.stat().st_size / 1e6:.0f} MB)")


if __name__ == "__main__":
    main()
