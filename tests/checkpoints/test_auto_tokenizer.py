"""A checkpoint's tokenizer is the one that Transformers' `AutoTokenizer` makes of the same files."""

import json
import random

import pytest
from tokenizers import Tokenizer

import rushlight
from rushlight.checkpoints import bpe, tokenizer_classes
from rushlight.checkpoints.repository import Repository, open_repository
from rushlight.checkpoints.tokenizer import read_tokenizer
from tests.support.checkpoints import write_json
from tests.support.vocabularies import TEXTS, definition, sentencepiece_model

# The kind of vocabulary, the model's type, and the class that the checkpoint names.
CHECKPOINTS = [
    ("spaces", "llama", "LlamaTokenizer"),
    ("spaces", "llama", "PreTrainedTokenizerFast"),
    ("spaces", "mistral", "LlamaTokenizer"),
    ("spaces", "phi3", "LlamaTokenizerFast"),
    ("spaces", "gemma3_text", "GemmaTokenizer"),
    ("spaces", "gemma2", None),
    ("byte-level", "llama", "LlamaTokenizerFast"),
    ("byte-level", "llama", None),
    ("byte-level", "llama", "GPT2Tokenizer"),
    ("byte-level", "granite", "GPT2Tokenizer"),
    ("byte-level", "gpt2", None),
    ("byte-level", "phi", "CodeGenTokenizer"),
    ("byte-level", "qwen2", "LlamaTokenizerFast"),
    ("byte-level", "qwen3", "Qwen2Tokenizer"),
    ("byte-level", "qwen3", "TokenizersBackend"),
    ("byte-level", "qwen3_5", "Qwen2Tokenizer"),
    ("byte-level", "roberta", None),
    ("byte-level", "whisper", "WhisperTokenizer"),
    ("wordpiece", "bert", "BertTokenizerFast"),
    ("wordpiece", "bert", "PreTrainedTokenizerFast"),
    ("wordpiece", "distilbert", "DistilBertTokenizer"),
    ("wordpiece", "mpnet", "MPNetTokenizer"),
    ("unigram", "xlm-roberta", None),
    ("unigram", "bert", "PreTrainedTokenizerFast"),
]
# What each class reads where there is no tokenizer.json.
OLDER = [
    ("tokenizer.model", "llama", "LlamaTokenizer"),
    ("tokenizer.model", "mistral", "LlamaTokenizer"),
    ("tokenizer.model", "gemma", "GemmaTokenizer"),
    ("unigram tokenizer.model", "llama", None),
    ("sentencepiece.bpe.model", "xlm-roberta", None),
    ("vocab.json", "gpt2", None),
    ("vocab.json", "qwen2", "Qwen2Tokenizer"),
    ("vocab.txt", "bert", None),
    ("vocab.txt", "mpnet", None),
]
FLAGS = [
    *("add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "split_special_tokens"),
    *("clean_up_tokenization_spaces", "do_lower_case", "strip_accents", "tokenize_chinese_chars"),
    *("predict_timestamps", "clean_up_tokenization_spaces_for_bpe_even_though_it_will_corrupt_output"),
]


def write_vocabulary(folder, kind):
    """Gives its size, and the tokens that the file itself adds."""
    if kind.endswith(".model"):
        is_bpe = kind == "tokenizer.model"
        data = (
            sentencepiece_model(user_defined_symbols="<tool>") if is_bpe else sentencepiece_model("unigram")
        )
        (folder / kind.split()[-1]).write_bytes(data)
        return 1000, {}
    values = json.loads(definition({"vocab.json": "byte-level", "vocab.txt": "wordpiece"}.get(kind, kind)))
    model, added = values["model"], {token.pop("id"): token for token in map(dict, values["added_tokens"])}
    if kind == "vocab.json":
        write_json(folder / kind, model["vocab"])
        (folder / "merges.txt").write_text(
            "\n".join(["#version: 0.2", *map(" ".join, model["merges"])]), "utf-8"
        )
    elif kind == "vocab.txt":
        (folder / kind).write_text("\n".join(model["vocab"]) + "\n", "utf-8")
    else:
        write_json(folder / "tokenizer.json", values)
    return max(added) + 1, added


def write_files(folder, kind, model_type, named, generator=None):
    """With a generator, tokens and settings are strewn over every file that can hold them."""
    folder.mkdir(exist_ok=True)
    size, added = write_vocabulary(folder, kind)
    write_json(folder / "config.json", {"model_type": model_type})
    config = {"tokenizer_class": named} if named else {}
    if generator:
        config |= strew(folder, size, added, generator)
    write_json(folder / "tokenizer_config.json", config)
    return folder


def strew(folder, size, added, generator):
    def some(values):
        return {key: value for key, value in values.items() if generator.random() < 0.4}

    def spelt(text, **more):
        options = {
            name: generator.random() < 0.5 for name in ("lstrip", "rstrip", "normalized", "single_word")
        }
        return {"content": text, **options, **more}

    def roles(**more):
        texts = {
            "bos_token": "<s>",
            "eos_token": generator.choice(["</s>", "<|end|>"]),
            "pad_token": "<think>",
        }
        texts |= {"mask_token": "<mask>", "image_token": "<tool>"}
        return some({role: generator.choice([text, spelt(text, **more)]) for role, text in texts.items()})

    config = some({flag: generator.random() < 0.6 for flag in FLAGS}) | roles(
        __type="AddedToken", special=True
    )
    extra = generator.choice([["<extra>", "<think>"], {"audio_token": "<extra>"}, {}])
    listed = added | {size: spelt("<|end|>", special=generator.random() < 0.5)}
    listed |= {number: spelt(token["content"], special=True) for number, token in some(added).items()}
    config |= some(
        {"extra_special_tokens": extra, "additional_special_tokens": ["<eos>"], "task": "transcribe"}
    )
    config |= some({"added_tokens_decoder": listed})
    others = {
        "special_tokens_map.json": roles() | some({"additional_special_tokens": ["<extra>"]}),
        "added_tokens.json": {"<|end|>": size, "<extra>": size + 1, "<eos>": size + 2},
    }
    for file, values in some(others).items():
        write_json(folder / file, values)
    return config


def assert_same(ours, theirs):
    assert ours.backend.get_vocab() == theirs.get_vocab()
    assert ours.end_id == theirs.eos_token_id
    for text in TEXTS:
        ids = theirs.encode(text)
        assert ours.encode(text) == ids, text
        assert ours.encode(text, add_special_tokens=False) == theirs.encode(text, add_special_tokens=False)
        assert ours.decode(ids) == theirs.decode(ids, skip_special_tokens=True)
    if "Whisper" not in type(theirs).__name__:
        pair, expected = ours.backend.encode(*TEXTS[2:4]), theirs(*TEXTS[2:4], return_token_type_ids=True)
        assert (pair.ids, pair.type_ids) == (expected["input_ids"], expected["token_type_ids"])


def both(folder):
    from transformers import AutoTokenizer

    return read_tokenizer(Repository(str(folder))), AutoTokenizer.from_pretrained(folder)


@pytest.mark.parametrize("count", [4, pytest.param(30, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("kind", "model_type", "named"), CHECKPOINTS + OLDER)
def test_any_files_give_transformers_tokenizer(kind, model_type, named, count, tmp_path):
    for number in range(count):
        generator = random.Random(f"{kind} {model_type} {named} {number}") if number else None
        assert_same(*both(write_files(tmp_path / str(number), kind, model_type, named, generator)))


@pytest.mark.parametrize(("legacy", "spaces"), [(False, 1), (True, 3)])
def test_a_space_follows_a_special_token_only_in_a_legacy_llama(legacy, spaces, tmp_path):
    write_files(tmp_path, "spaces", "llama", None)
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": "LlamaTokenizer", "legacy": legacy})
    ours, theirs = both(tmp_path)
    ids = ours.encode("one</s>two</s>three")
    assert ids == theirs.encode("one</s>two</s>three")
    assert "".join(map(ours.backend.id_to_token, ids)).count("▁") == spaces


@pytest.mark.slow
@pytest.mark.parametrize(("model_type", "is_fixed"), [("mistral", True), ("llama", False)])
def test_mistrals_pattern_is_fixed_on_request(model_type, is_fixed, tmp_path):
    backend = Tokenizer.from_str(definition("byte-level"))
    bpe.use_bytes(backend, [bpe.LLAMA3])
    backend.add_tokens([f"<{number}>" for number in range(100_000)])
    write_files(tmp_path, "byte-level", model_type, None)
    backend.save(str(tmp_path / "tokenizer.json"))
    write_json(tmp_path / "tokenizer_config.json", {"fix_mistral_regex": True})
    ours, theirs = both(tmp_path)
    assert_same(ours, theirs)
    assert len(ours.backend.pre_tokenizer.pre_tokenize_str("123")) == (3 if is_fixed else 1)


def test_each_model_type_has_transformers_class():
    from transformers.models.auto import tokenization_auto as auto

    for model_type, name in (tokenizer_classes._USUAL | tokenizer_classes._FORCED).items():
        theirs = auto.TOKENIZER_MAPPING_NAMES[model_type]
        assert theirs == (f"{name}Tokenizer" if name else "TokenizersBackend")
        is_forced = not name or model_type in auto.MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS
        assert (model_type in tokenizer_classes._FORCED) == is_forced


def test_a_class_for_another_kind_of_vocabulary_is_not_applied(tmp_path):
    """Transformers would drop the spaces, and every character that is not ASCII."""
    ours = read_tokenizer(Repository(str(write_files(tmp_path, "spaces", "qwen2", None))))
    assert ours.decode(ours.encode("a \N{LLAMA}")) == " a \N{LLAMA}"


@pytest.mark.parametrize("kind", ["vocab.json", "vocab.txt"])
def test_a_vocabulary_saved_by_another_tool_is_the_same(kind, tmp_path):
    _, theirs = both(write_files(tmp_path, kind, "bert" if kind == "vocab.txt" else "gpt2", None))
    [path] = tmp_path.glob("*.txt")
    text = path.read_text("utf-8")
    for end in ("\r\n", "\r", " \n"):
        path.write_bytes(text.replace("\n", end).encode("utf-8-sig"))
        assert_same(read_tokenizer(Repository(str(tmp_path))), theirs)
    for encoding in ("utf-16", "utf-16-le"):
        path.write_text(text, encoding)
        with pytest.raises(rushlight.Error, match=f"{path.name} is not UTF-8"):
            read_tokenizer(Repository(str(tmp_path)))


@pytest.mark.parametrize(
    ("kind", "file", "content", "message"),
    [
        ("vocab.json", "merges.txt", "Ġthe Ġthe", "merge 'Ġthe Ġthe' does not make a token"),
        ("vocab.json", "merges.txt", "", "merges.txt is empty"),
        ("vocab.json", "added_tokens.json", '{"a": "b", "c": 1}', "damaged"),
        ("byte-level", "tokenizer_config.json", '{"added_tokens_decoder": {"0": 1}}', "damaged"),
        (
            "byte-level",
            "tokenizer_config.json",
            '{"add_prefix_space": "no"}',
            "add_prefix_space.*true or false",
        ),
        ("tokenizer.model", "tokenizer.model", "version https://git-lfs", "tokenizer.model.*damaged"),
    ],
)
def test_a_damaged_file_is_refused(kind, file, content, message, tmp_path):
    write_files(tmp_path, kind, "llama" if kind == "tokenizer.model" else "gpt2", None)
    (tmp_path / file).write_text(content, "utf-8")
    with pytest.raises(rushlight.Error, match=message):
        read_tokenizer(Repository(str(tmp_path)))


def test_without_a_vocabulary_there_is_no_tokenizer(tmp_path):
    assert read_tokenizer(Repository(str(tmp_path))) is None
    (tmp_path / "tokenizer.model").write_text("IQ== 0\nIg== 1\n")  # tiktoken's format.
    assert read_tokenizer(Repository(str(tmp_path))) is None


@pytest.mark.heavy
@pytest.mark.parametrize(
    "name",
    [
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "ibm-granite/granite-4.0-350m",
        "openai-community/gpt2",
        "openai/whisper-tiny",
        "google-bert/bert-base-cased",
        "FacebookAI/roberta-base",
        "FacebookAI/xlm-roberta-base",
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        "cross-encoder/ms-marco-MiniLM-L6-v2",
    ],
)
def test_published_tokenizers(name):
    from transformers import AutoTokenizer

    assert_same(read_tokenizer(open_repository(name)), AutoTokenizer.from_pretrained(name))
