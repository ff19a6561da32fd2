"""GGUF files as language models, against Transformers on the checkpoints that they were written from."""

import itertools
import random

import numpy as np
import pytest

import rushlight
from rushlight.checkpoints import cache
from rushlight.llm import decoder
from rushlight.llm.source import read_source
from rushlight.plan.profile import BASELINE
from rushlight.quant import GGUF_FORMATS
from tests.llm.test_llm_checkpoints import GRANITE_4, IDS, LLAMA3, MULTIPLIERS, STRETCHED, reference_logits
from tests.support.checkpoints import CONFIG, random_tensors, write_checkpoint
from tests.support.cli import cli
from tests.support.ggml_blocks import decoded, random_blocks
from tests.support.gguf_files import Writer, write_gguf

FORMS = {
    "llama, llama3 rope, tied, biases": {
        "rope_scaling": LLAMA3,
        "tie_word_embeddings": True,
        "attention_bias": True,
    },
    "qwen2, linear rope": {"model_type": "qwen2", "rope_scaling": {"type": "linear", "factor": 3.0}},
    "qwen3, yarn": {"model_type": "qwen3", "head_dim": 32, "rope_scaling": {"type": "yarn", **STRETCHED}},
    "granite": {"model_type": "granite", **MULTIPLIERS},
    "granite 4": GRANITE_4 | {"position_embedding_type": "rope", "shared_intermediate_size": 96},
}


def check(file, folder, device, atol=1e-4):
    with rushlight.LLM(file, kv_cache="f32", context=48, device=device) as llm:
        logits, tokens = llm.logits(IDS), llm.generate(IDS, max_tokens=4).tokens
    expected = reference_logits(folder, IDS + tokens)[len(IDS) - 1 :]
    np.testing.assert_allclose(logits, expected[0], atol=atol)
    assert tokens == expected[: len(tokens)].argmax(axis=1).tolist() != []


@pytest.mark.parametrize("form", FORMS)
def test_each_family_matches_transformers(form, tmp_path, device):
    folder = write_checkpoint(tmp_path / "model", **FORMS[form])
    check(write_gguf(folder, tmp_path / "model.gguf", types="F32", tensors_per_part=9), folder, device)


def write_mixed(tmp_path):
    """A Llama with a matrix of every type, and a checkpoint of what the `gguf` package decodes from it."""
    import gguf

    config = CONFIG | {"hidden_size": 256, "intermediate_size": 256, "head_dim": 64}
    tensors, names = random_tensors(config), gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, 2)
    plain = gguf.GGUFReader(
        write_gguf(write_checkpoint(tmp_path / "plain", **config), tmp_path / "plain.gguf")
    )
    writer, kinds = Writer(tmp_path / "mixed.gguf", "llama"), itertools.cycle([*GGUF_FORMATS, "BF16", "F16"])
    writer.update({key: field.contents() for key, field in plain.fields.items() if key.startswith("llama.")})
    for seed, (name, x) in enumerate(tensors.items()):
        kind = next(kinds) if x.ndim == 2 else "F32"
        ggml_type = gguf.GGMLQuantizationType[kind]
        data = random_blocks(kind, *x.shape, seed) if kind in GGUF_FORMATS else gguf.quantize(x, ggml_type)
        writer.add_tensor(names.get_name(name, [".weight"]), data, raw_dtype=ggml_type)
        tensors[name] = values = decoded(kind, data)
        if "q_proj" in name or "k_proj" in name:  # The file pairs neighbouring rows for rope.
            tensors[name] = values.reshape(-1, 32, 2, 256).swapaxes(1, 2).reshape(x.shape)
    return writer.finish(), write_checkpoint(tmp_path / "decoded", tensors=tensors, **config)


def test_types_mix_freely_and_stay_packed(tmp_path, device):
    file, folder = write_mixed(tmp_path)
    # On a GPU, a quantised product may round its activations to f16.
    check(file, folder, device, atol=1e-4 if device._gpu.profile.software else 0.02)
    assert read_source(file, context=8).compile(BASELINE, None).plan.weight_bytes < 1.05 * file.stat().st_size


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("gguf"), generation={"max_new_tokens": 5})


@pytest.fixture
def file(folder, tmp_path):
    return write_gguf(folder, tmp_path / "tiny-Q8_0.gguf", types="Q8_0")


def test_its_tokenizer_template_and_stop_ids_come_from_the_file(folder, tmp_path, device):
    messages = [{"role": "user", "content": "Hi 🦙"}]
    with rushlight.LLM(folder, weights="f32", device=device) as llm:
        expected = llm.chat(messages)
    sampled = {"general.sampling.temp": 0.5, "general.sampling.top_k": 1}
    with rushlight.LLM(
        write_gguf(folder, tmp_path / "a.gguf", types="F32", metadata=sampled), device=device
    ) as llm:
        assert llm.chat(messages, max_tokens=5) == expected
        assert llm._source.defaults.options == {"temperature": 0.5, "top_k": 1}
        assert 2 in llm._source.defaults.stop_ids


def test_its_plan_is_kept_until_the_file_changes(file, folder, empty_cache, monkeypatch):
    def weights():
        compiled = read_source(file).compile(BASELINE, None)
        return compiled.plan, {
            key: np.concatenate(read()).tobytes() for key, read in compiled.weights.items()
        }

    expected = weights()
    with monkeypatch.context() as patch:
        patch.setattr(decoder.Checkpoint, "compile", lambda *_, **__: pytest.fail("it compiled again"))
        assert weights() == expected
    write_gguf(folder, file, types="Q4_0")
    assert weights()[0] != expected[0]
    assert [(entry.model, entry.weights) for entry in cache.entries()] == [(str(file), "gguf")]


def test_the_commands_take_it(file, tmp_path):
    assert cli("generate", file, "Hi", "-n", 2).code == 0
    assert "decode at 2" in cli("bench", file, "--decode", 2, "--tokens", 2, "--parallel", 2).out
    inspected = cli("inspect", file, "--profile", "baseline").out
    assert "model: tiny-Q8_0" in inspected
    assert "int8_gemv" in inspected
    assert cli("bundle", file, "-o", tmp_path / "site").code == 0
    assert (tmp_path / "site" / "chat.json").exists()


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({"general.architecture": "rwkv7"}, "'rwkv7' is not implemented.*llama"),
        ({"general.type": "adapter"}, "is an adapter"),
        ({"llama.block_count": 3}, r"lacks blk\.2\."),
        ({"llama.block_count": 1}, r"holds blk\.1\."),
        ({"llama.block_count": 2**31 - 1}, "num_hidden_layers.*4096"),
        ({"llama.block_count": None}, "lacks block_count"),
        ({"llama.feed_forward_length": 128}, r"ffn_gate\.weight has shape \[96, 64\]"),
        ({"llama.attention.head_count_kv": [2, 4]}, "differs between layers"),
        ({"llama.attention.causal": False}, "generates no text"),
        ({"llama.rope.dimension_count": 8}, "partial_rotary_factor"),
        ({"llama.rope.scaling.type": "spiral"}, "spiral"),
        ({"general.sampling.temp": -1.0}, "generation settings, temperature"),
    ],
)
def test_what_is_not_implemented_or_does_not_fit_is_refused_by_name(folder, metadata, message, tmp_path):
    file = write_gguf(folder, tmp_path / "model.gguf", metadata=metadata)
    with pytest.raises(rushlight.Error, match=rf"model\.gguf.*{message}"):
        read_source(file).compile(BASELINE, None)


def test_other_types_and_options_are_refused_by_name(file, tmp_path):
    wide = write_checkpoint(tmp_path / "wide", intermediate_size=256)
    ternary = write_gguf(wide, tmp_path / "t.gguf", types=lambda name: "TQ2_0" if "down" in name else "F16")
    with pytest.raises(rushlight.Error, match=r"type TQ2_0.*Q4_K"):
        read_source(ternary)
    with pytest.raises(rushlight.Error, match="leave `weights` out"):
        read_source(file, weights="int4")


def test_mutated_metadata_gives_a_model_or_an_error(folder, tmp_path):
    import gguf

    keys = [
        key
        for key in gguf.GGUFReader(write_gguf(folder, tmp_path / "0.gguf")).fields
        if key.startswith("llama.")
    ]
    keys += [
        f"llama.rope.scaling.{name}" for name in ("type", "factor", "attn_factor", "original_context_length")
    ]
    values = [
        None,
        0,
        1,
        3,
        2**31 - 1,
        -1,
        0.5,
        float("nan"),
        float("inf"),
        1e38,
        "",
        "yarn",
        True,
        [1],
        [2, 2],
        ["a"],
    ]
    chance, refused = random.Random(0), 0
    for _ in range(150):
        metadata = {key: chance.choice(values) for key in chance.sample(keys, chance.randint(1, 3))}
        try:
            source = read_source(write_gguf(folder, tmp_path / "model.gguf", metadata=metadata))
            source.compile(BASELINE, None)
        except rushlight.Error:
            refused += 1
    assert 100 < refused < 150
