"""Writes a Hugging Face checkpoint as GGUF, laid out as llama.cpp's converter lays it out.

    python -m tests.support.gguf_files NAME_OR_FOLDER model.gguf [PRE_TOKENIZER]

A new family is one `Family`: an entry of `FAMILIES`, or a `family` such as those in `gguf_layouts`.
"""

import json
import math
import re
import struct
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import gguf
import ml_dtypes  # noqa: F401 (It teaches NumPy bfloat16.)
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType, TokenType
from safetensors.numpy import load_file


class Writer(gguf.GGUFWriter):
    """Also writes an empty array of strings, as the merges of a vocabulary of single bytes are."""

    def _pack_val(self, val, vtype, add_vtype, sub_type=None):
        if vtype == GGUFValueType.ARRAY and len(val) == 0:
            return struct.pack("<IIQ", vtype, GGUFValueType.STRING, 0)
        return super()._pack_val(val, vtype, add_vtype, sub_type)

    def update(self, metadata):
        """Adds or replaces keys. None removes one."""
        for key, value in metadata.items():
            self.kv_data[0].pop(key, None)
            if value is not None:
                is_count = type(value) is int and value >= 0
                self.add_key_value(
                    key, value, GGUFValueType.UINT32 if is_count else GGUFValueType.get_type(value)
                )

    def finish(self):
        """Gives the first part's path."""
        self.write_header_to_file()
        self.write_kv_data_to_file()
        self.write_tensors_to_file()
        first = Path(self.fout[0].name)
        self.close()
        return first


def head_dim(config):
    return config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]


def rope_settings(config):
    """Old and new checkpoints keep them in different places."""
    stated = config.get("rope_scaling") or config.get("rope_parameters") or {}
    usual = {"rope_theta": config.get("rope_theta", 10000.0), "rope_type": stated.get("type", "default")}
    return usual | stated


def decoder_settings(writer, config):
    heads, rope = config["num_attention_heads"], rope_settings(config)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads)
    writer.add_head_count_kv(config.get("num_key_value_heads") or heads)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(rope["rope_theta"])
    if config.get("head_dim"):
        writer.add_key_length(config["head_dim"])
        writer.add_value_length(config["head_dim"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])
        for name in ("beta_fast", "beta_slow"):
            if name in rope:
                getattr(writer, f"add_rope_scaling_yarn_{name}")(rope[name])


def llama_settings(writer, config):
    decoder_settings(writer, config)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_rope_dimension_count(head_dim(config))


def granite_settings(writer, config):
    llama_settings(writer, config | {"head_dim": None})
    writer.add_attention_scale(config.get("attention_multiplier", 1.0))
    writer.add_embedding_scale(config.get("embedding_multiplier", 1.0))
    writer.add_residual_scale(config.get("residual_multiplier", 1.0))
    writer.add_logit_scale(config.get("logits_scaling", 1.0))


def granite_hybrid_settings(writer, config):
    """With attention alone it is written as plain Granite, but keeps the keys of experts and Mamba layers."""
    assert set(config["layer_types"]) <= {"attention", "full_attention"} and not config["num_local_experts"]
    kv_heads = [config["num_key_value_heads"]] * config["num_hidden_layers"]
    granite_settings(writer, config | {"num_key_value_heads": kv_heads})
    writer.add_expert_count(0)
    writer.add_expert_used_count(0)
    writer.add_expert_shared_feed_forward_length(config["shared_intermediate_size"])
    writer.add_ssm_conv_kernel(config.get("mamba_d_conv", 4))
    writer.add_ssm_state_size(config.get("mamba_d_state", 256))
    writer.add_ssm_group_count(config.get("mamba_n_groups", 1))
    writer.add_ssm_inner_size(config.get("mamba_expand", 2) * config["hidden_size"])
    writer.add_ssm_time_step_rank(config.get("mamba_n_heads", 128))
    writer.add_rope_scaling_finetuned(True)  # Here it means that the model has rotary embeddings at all.


def unchanged(tensors, _config):
    return tensors


def llama_tensors(tensors, config):
    """llama.cpp rotates neighbouring elements of a Llama's head, where Transformers pairs its two halves."""
    changed, size = dict(tensors), head_dim(config)
    for name, x in tensors.items():
        if ".q_proj." in name or ".k_proj." in name:
            changed[name] = x.reshape(len(x) // size, 2, size // 2, -1).swapaxes(1, 2).reshape(x.shape)
    if (rope := rope_settings(config))["rope_type"] == "llama3":
        changed["rope_freqs.weight"] = llama3_divisors(rope, size)
    return changed


def stacked_experts(tensors, _config=None):
    """A tensor for each projection of a layer, in place of one for each expert."""
    changed = {name: x for name, x in tensors.items() if ".experts." not in name}
    roles = {
        "w1": "gate",
        "w3": "up",
        "w2": "down",
        "gate_proj": "gate",
        "up_proj": "up",
        "down_proj": "down",
    }
    for name in tensors:
        if found := re.fullmatch(r"model\.layers\.(\d+)\.\w+\.experts\.0\.(\w+)\.weight", name):
            each = (tensors.get(name.replace(".experts.0.", f".experts.{e}.")) for e in range(100))
            changed[f"blk.{found[1]}.ffn_{roles[found[2]]}_exps.weight"] = np.stack(
                [x for x in each if x is not None]
            )
    return changed


def llama3_divisors(rope, size):
    """What Llama 3's scaling divides each rotary frequency by."""
    wavelengths = 2 * math.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return 1 / (kept + (1 - kept) / rope["factor"])


def granite_hybrid_tensors(tensors, config):
    changed = {}
    for name, x in llama_tensors(tensors, config).items():
        layer, _, rest = name.partition("shared_mlp.")
        if rest == "input_linear.weight":
            changed[f"{layer}mlp.gate_proj.weight"], changed[f"{layer}mlp.up_proj.weight"] = np.split(x, 2)
        else:
            changed[f"{layer}mlp.down_proj.weight" if rest else name] = x
    return changed


@dataclass(frozen=True)
class Family:
    architecture: gguf.MODEL_ARCH
    settings: Callable
    """Takes the writer and the config."""
    tensors: Callable = unchanged
    """Takes the tensors and the config, and gives what to write. `gguf` translates the names it knows."""


FAMILIES = {
    "llama": Family(gguf.MODEL_ARCH.LLAMA, llama_settings, llama_tensors),
    "mistral": Family(gguf.MODEL_ARCH.LLAMA, llama_settings, llama_tensors),
    "qwen2": Family(gguf.MODEL_ARCH.QWEN2, decoder_settings),
    "qwen3": Family(gguf.MODEL_ARCH.QWEN3, decoder_settings),
    "granite": Family(gguf.MODEL_ARCH.GRANITE, granite_settings, llama_tensors),
    "granitemoehybrid": Family(gguf.MODEL_ARCH.GRANITE, granite_hybrid_settings, granite_hybrid_tensors),
}


def write_gguf(folder, path, *, family=None, types="F16", pre="gpt-2", metadata=None, tensors_per_part=0):
    """Gives the path of the file, or of its first part.

    Args:
        types: the matrices' type, or a function that gives one from a GGUF name. Vectors are F32. The `gguf`
            package encodes floats, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0 and MXFP4; the rest need `llama-quantize`.
        pre: llama.cpp's name for the tokenizer's way of splitting words.
        metadata: keys to add or replace. None removes one.
    """
    folder = Path(folder)
    config = json.loads((folder / "config.json").read_bytes())
    config |= config.get("text_config", {})
    family = family or FAMILIES[config["model_type"]]
    writer = Writer(path, gguf.MODEL_ARCH_NAMES[family.architecture], split_max_tensors=tensors_per_part)
    writer.add_type("model")
    writer.add_name(Path(path).stem)
    family.settings(writer, config)
    add_vocabulary(writer, folder, config["vocab_size"], pre)
    writer.update(metadata or {})

    tensors = {
        re.sub(r"^(model\.)?language_model\.", r"\1", name): x
        for file in sorted(folder.glob("*.safetensors"))
        for name, x in load_file(file).items()
        if not re.search("visual|vision|audio|multi_modal", name)
    }
    names = gguf.get_tensor_name_map(family.architecture, config["num_hidden_layers"])
    for theirs, x in family.tensors(tensors, config).items():
        name = names.get_name(theirs, try_suffixes=(".weight", ".bias")) or theirs
        chosen = "F32" if x.ndim == 1 else types(name) if callable(types) else types
        kind = GGMLQuantizationType[chosen]
        writer.add_tensor(name, gguf.quantize(x.astype(np.float32), kind), raw_dtype=kind)
    return writer.finish()


def write_metadata(path, metadata, blocks=None):
    """A file of just these keys, and a tensor for each of `blocks`, which are bytes by their type's name."""
    writer = Writer(path, "llama")
    writer.update(metadata)
    for name, data in (blocks or {}).items():
        writer.add_tensor(name, data, raw_dtype=GGMLQuantizationType[name])
    return writer.finish()


def add_vocabulary(writer, folder, size, pre):
    """A byte-level BPE vocabulary, padded to the embedding's size, with its special tokens and template."""
    if not (folder / "tokenizer.json").exists():
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(size)
        return
    definition = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = {number: (f"[PAD{number}]", TokenType.UNUSED) for number in range(size)}
    tokens |= {number: (text, TokenType.NORMAL) for text, number in definition["model"]["vocab"].items()}
    for token in definition["added_tokens"]:
        text = token["content"]
        is_control = token["special"] or (text.startswith("<|") and text.endswith("|>"))
        tokens[token["id"]] = (text, TokenType.CONTROL if is_control else TokenType.USER_DEFINED)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(pre)
    writer.add_token_list([text for text, _ in tokens.values()])
    writer.add_token_types([int(kind) for _, kind in tokens.values()])
    special = gguf.SpecialVocab(folder, load_merges=bool(definition["model"]["merges"]), n_vocab=size)
    special.add_to_gguf(writer, quiet=True)
    if not special.merges:
        writer.update({gguf.Keys.Tokenizer.MERGES: []})


def _convert(model, path, pre="gpt-2"):
    from huggingface_hub import snapshot_download

    wanted = ["*.json", "*.jinja", "model*.safetensors"]
    folder = model if Path(model).is_dir() else snapshot_download(model, allow_patterns=wanted)
    print(write_gguf(folder, path, pre=pre))


if __name__ == "__main__":
    _convert(*sys.argv[1:])
