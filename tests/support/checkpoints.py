"""Tiny random Hugging Face checkpoints, written without torch."""

import json
from itertools import groupby
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from rushlight import models as families
from rushlight import nn
from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.safetensors_tensors import SafetensorsTensors
from rushlight.checkpoints.tensors import EMBEDDING, Tensors
from rushlight.core.dtypes import DType
from rushlight.ir.reference import computed
from rushlight.llm.decoder import Checkpoint

SPECIAL_TOKENS = ["<pad>", "<s>", "</s>", "<turn>"]
VOCABULARY = len(SPECIAL_TOKENS) + 256

CONFIG = {
    "model_type": "llama",
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}<turn>{{ message.role }}\n{{ message.content }}"
    "{{ eos_token }}{% endfor %}{% if add_generation_prompt %}<turn>assistant\n{% endif %}"
)


def write_checkpoint(
    folder, *, dtype="float32", shards=1, tensors=None, generation=None, tokenizer=True, **config
):
    """`config` changes `CONFIG`, and `tensors` replaces the random ones. Returns the folder."""
    folder, config = Path(folder), CONFIG | config
    folder.mkdir(parents=True, exist_ok=True)
    write_json(folder / "config.json", config)
    if generation is not None:
        write_json(folder / "generation_config.json", generation)
    write_tensors(folder, tensors or random_tensors(config), dtype, shards)
    if tokenizer:
        write_tokenizer(folder)
    return folder


class _Shapes(Tensors):
    def __init__(self):
        self.asked = {}

    def __contains__(self, name):
        return name.endswith((".mlp.gate.weight", ".layer_scalar"))  # Of those that a model may do without.

    def form(self, name, shape, *, is_matrix):
        self.asked[name] = shape
        return DType.F32


def shapes_of(config):
    Checkpoint(families.from_config(config), shapes := _Shapes()).survey()
    layers = groupby(shapes.asked.items(), lambda item: item[0].split(".")[:3])
    # Within a layer: matrices, then gains, then biases.
    return dict(x for _, layer in layers for x in sorted(layer, key=lambda x: (-len(x[1]), "bias" in x[0])))


def as_loaded(folder, weights):
    """A checkpoint's tensors after the rounding that `weights` names."""
    repository = Repository(str(folder))
    config = repository.json("config.json")
    family = families.from_config(config)
    tensors = SafetensorsTensors(repository, weights, tied=family.tie_word_embeddings, ignored="")
    tensors.quantize(Checkpoint(family, tensors).survey)
    w = nn.Weights(tensors)
    return {
        name: computed((w.matrix if len(shape) > 1 else w.array)(name, *shape)).astype(np.float32)
        for name, shape in shapes_of(config).items()
    }


def random_tensors(config=CONFIG, seed=0):
    generator, tensors = np.random.default_rng(seed), {}
    for name, shape in shapes_of(config).items():
        noise = generator.standard_normal(shape, np.float32)
        if len(shape) == 1:
            tensors[name] = 0.2 * noise + (not name.endswith("bias"))
        else:
            tensors[name] = noise * (0.3 if name == EMBEDDING else shape[1] ** -0.5)
    return tensors


def write_tensors(folder, tensors, dtype="float32", shards=1):
    files = [f"model-{i + 1:05}-of-{shards:05}.safetensors" for i in range(shards)]
    homes = {name: files[i % shards] if shards > 1 else "model.safetensors" for i, name in enumerate(tensors)}
    for file in set(homes.values()):
        held = {name: x.astype(DType(dtype).numpy) for name, x in tensors.items() if homes[name] == file}
        save_file(held, folder / file, {"format": "pt"})
    if shards > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": homes})


def write_tokenizer(folder, **config):
    """One token for each byte, after the special ones. It adds a BOS, as Llama's does."""
    names = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({name: number for number, name in enumerate(names)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(SPECIAL_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    usual = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
    write_json(folder / "tokenizer_config.json", usual | {"chat_template": TEMPLATE} | config)


def write_json(path, values):
    path.write_text(json.dumps(values, indent=2), encoding="utf-8")
