"""The tokenizer in a GGUF file, against SentencePiece, the tokenizer that it was made from, and llama.cpp."""

import json
import re
import subprocess

import pytest
import sentencepiece
import tokenizers

import rushlight
from rushlight.checkpoints.gguf_files import open_gguf
from rushlight.checkpoints.gguf_tokenizer import PRE_TOKENIZERS, gguf_stop_ids, gguf_tokenizer
from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.tokenizer import read_tokenizer
from tests.support.checkpoints import VOCABULARY, write_checkpoint
from tests.support.gguf_files import write_gguf, write_metadata
from tests.support.vocabularies import TEXTS, definition, gguf_vocabulary, sentencepiece_model

HELLO = [{"role": "user", "content": "Hello \N{LLAMA}"}]
PLAIN = [text for text in TEXTS if "<s>" not in text and "<mask>" not in text]


def test_a_converted_checkpoint_keeps_its_tokenizer_and_template(tmp_path):
    folder = write_checkpoint(tmp_path / "model", vocab_size=VOCABULARY + 4)
    metadata = open_gguf(write_gguf(folder, tmp_path / "tiny.gguf")).metadata
    ours, original = gguf_tokenizer(metadata), read_tokenizer(Repository(str(folder)))
    assert ours.encode_chat(HELLO) == original.encode_chat(HELLO)
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text)
    every = list(range(VOCABULARY + 4))
    assert ours.decode(every) == original.decode(every)
    assert (ours.end_id, gguf_stop_ids(metadata)) == (2, {2})


@pytest.mark.parametrize("has_prefix", [True, False])
def test_sentencepiece_gives_the_same_ids(has_prefix):
    ours = gguf_tokenizer(gguf_vocabulary("llama", add_space_prefix=has_prefix))
    theirs = sentencepiece.SentencePieceProcessor(
        model_proto=sentencepiece_model(add_dummy_prefix=has_prefix)
    )
    for text in PLAIN:
        assert ours.encode(text) == theirs.encode(text, add_bos=True)
        assert ours.decode(ours.encode(text)) == text


def test_runs_of_spaces_that_tie_merge_from_the_left():
    tokens = ["<unk>", "<s>", "</s>", "▁▁", "▁▁▁▁", "▁▁▁", "a", "▁"]
    ours = gguf_tokenizer(gguf_vocabulary("llama", tokens=tokens, scores=[0.0] * 3 + [-1e9] * 3 + [-1.0] * 2))
    assert ours.encode(" " * 6 + "a") == [1, 4, 5, 6]


def test_gemma4_is_the_tokenizer_that_it_was_made_from():
    ours, original = (
        gguf_tokenizer(gguf_vocabulary("gemma4")),
        tokenizers.Tokenizer.from_str(definition("spaces")),
    )
    original.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    for text in TEXTS:
        assert ours.encode(text) == original.encode(text).ids
    assert [ours.decode(ours.encode(text)) for text in PLAIN] == PLAIN


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", "I|'|M| 12345|  | McCoy|'s| नमस|्|त|े/|\n|\n|/|a"),
        ("smollm", "I|'|M| |1|2|3|4|5|  | McCoy|'s| नमस|्|त|े/|\n|\n|/|a"),
        ("llama-bpe", "I|'M| |123|45|  | McCoy|'s| नमस|्त|े/\n\n|/a"),
        ("qwen2", "I|'M| |1|2|3|4|5|  | McCoy|'s| नमस|्त|े/\n\n|/a"),
        ("qwen35", "I|'M| |1|2|3|4|5|  | McCoy|'s| नमस्ते|/\n\n|/a"),
        ("tekken", "I|'M| |1|2|3|4|5|  | Mc|Coy|'s| नमस्ते|/\n\n/|a"),
        ("gpt-4o", "I'M| |123|45|  | Mc|Coy's| नमस्ते|/\n\n/|a"),
        ("deepseek-v3", "I|'M| |123|45|  | McCoy|'s| नमस्ते|/\n\n|/a"),
    ],
)
def test_each_pre_tokenizer_finds_its_words(pre, words):
    words = words.split("|")
    text, backend = "".join(words), gguf_tokenizer(gguf_vocabulary("gpt2", pre=pre)).backend
    assert [text[slice(*span)] for _, span in backend.pre_tokenizer.pre_tokenize_str(text)] == words


@pytest.mark.parametrize(
    ("changes", "around"),
    [
        ({}, ([], [])),
        ({"pre": "llama-bpe"}, ([1], [])),
        ({"pre": "llama-bpe", "add_bos_token": False, "add_eos_token": True}, ([], [2])),
        ({"add_bos_token": True, "bos_token_id": 2**32 - 1}, ([], [])),
    ],
)
def test_bos_and_eos_are_added_as_the_file_says(changes, around):
    ours = gguf_tokenizer(gguf_vocabulary("gpt2", **changes))
    assert ours.encode("a") == [*around[0], *ours.encode("a", add_special_tokens=False), *around[1]]


@pytest.mark.parametrize("start", ["", "{{ bos_token }}", "<s>", "  {% if true %}\n{% endif %}"])
def test_a_chat_starts_with_one_bos(start):
    ours = gguf_tokenizer(
        gguf_vocabulary("llama") | {"tokenizer.chat_template": start + "{{ messages[0].content }}"}
    )
    assert ours.encode_chat(HELLO) == ours.encode(HELLO[0]["content"])


def test_tools_have_a_template_of_their_own():
    templates = {"tokenizer.chat_template": "a", "tokenizer.chat_template.tool_use": "{{ tools[0].name }}"}
    template = gguf_tokenizer(gguf_vocabulary("gpt2") | templates).template
    assert (template.render(HELLO), template.render(HELLO, tools=[{"name": "b"}])) == ("a", "b")


def test_control_tokens_leave_no_text_and_user_defined_ones_do():
    ours = gguf_tokenizer(gguf_vocabulary("gpt2"))
    ids = ours.encode("<mask><think>")
    assert (len(ids), ours.decode(ids), ours.special_ids(["<mask>", "<think>"])) == (2, "<think>", {ids[0]})


def test_phi3s_special_tokens_swallow_the_spaces_after_them():
    ours = gguf_tokenizer(gguf_vocabulary("llama") | {"general.name": "Phi-3-mini"})
    assert ours.encode("</s>\n  a") == ours.encode("</s>a") and ours.encode("<s>\na") != ours.encode("<s>a")


# Tokens, and whether each ends a generation.
ENDINGS = [
    {"<|eot_id|>": True, "<|eom_id|>": True, "<|end_of_text|>": True, "<|start_header_id|>": False},
    {
        "<|im_end|>": True,
        "<|fim_pad|>": True,
        "<|repo_name|>": True,
        "<|file_sep|>": True,
        "<|fim_prefix|>": False,
    },
    {"<|return|>": True, "<|call|>": True, "<|end|>": False},
    {"<|end|>": True, "<end_of_turn>": True, "<|user|>": False},
    {"<turn|>": True, "<|tool_response>": True, "<eos>": True, "</s>": False},
]


def with_endings(endings):
    """The vocabulary, whose own EOS is its mask token, and its stop ids."""
    usual = gguf_vocabulary("gpt2")["tokenizer.ggml.tokens"]
    tokens = [*(text.replace("</s>", "<x>").replace("<|endoftext|>", "<y>") for text in usual), *endings]
    stops = {4, *(tokens.index(text) for text, ends in endings.items() if ends)}
    return gguf_vocabulary("gpt2", tokens=tokens, token_type=[1] * len(tokens), eos_token_id=4), stops


@pytest.mark.parametrize("endings", ENDINGS)
def test_ends_of_turn_are_known_by_their_spelling(endings):
    metadata, stops = with_endings(endings)
    assert gguf_stop_ids(metadata) == stops
    assert gguf_stop_ids(metadata | {"tokenizer.ggml.eot_token_id": 3}) == stops | {3}
    ours, [first, *_] = gguf_tokenizer(metadata), endings
    assert ours.special_ids([first]) == set(ours.encode(first)) <= stops  # Although its type is normal.


@pytest.mark.parametrize(
    "metadata", [{}, {"tokenizer.ggml.model": "none"}, {"tokenizer.ggml.model": "no_vocab"}]
)
def test_a_file_may_have_no_vocabulary(metadata):
    assert gguf_tokenizer(metadata) is None
    assert gguf_stop_ids(metadata) == set()
    assert gguf_stop_ids(metadata | {"tokenizer.ggml.eos_token_id": 7}) == {7}


@pytest.mark.parametrize(
    ("model", "changes", "message"),
    [
        ("gpt2", {"model": "rwkv"}, "kind 'rwkv'.*tokenizer="),
        ("gpt2", {"pre": "kimi-k2"}, "'kimi-k2' is not implemented.*tokenizer="),
        ("gpt2", {"pre": None}, "does not say how its tokenizer splits words"),
        ("gpt2", {"pre": 3}, "pre must be of type str, not int"),
        ("gpt2", {"tokens": [1, 2]}, "tokens must hold items of type str"),
        ("gpt2", {"tokens": ["a", "a"]}, "holds one twice"),
        ("gpt2", {"token_type": [1]}, "token_type is shorter"),
        ("gpt2", {"merges": None}, "no merges"),
        ("gpt2", {"merges": ["<unk> <unk>"]}, "does not make a token"),
        ("gpt2", {"merges": ["<un k>"]}, "<un.* out of vocabulary"),
        ("gpt2", {"merges": ["a b"] * (2**20 + 1)}, "limit of 1,048,576 merges"),
        ("gpt2", {"tokens": ["a"] * (2**19 + 1)}, "limit of 524,288 tokens"),
        (
            "gpt2",
            {"tokens": ["a" * 2**21], "token_type": [3], "merges": []},
            "characters of special tokens",
        ),
        ("llama", {"tokens": ["a" * 9000]}, "squared lengths"),
    ],
)
def test_a_tokenizer_that_cannot_be_built_is_refused_by_name(model, changes, message):
    with pytest.raises(rushlight.Error, match=message):
        gguf_tokenizer(gguf_vocabulary(model, **changes))


# Older builds of llama.cpp give Pixtral the pattern of Llama 3.
COMPARED = [name for name in PRE_TOKENIZERS if name != "pixtral"]


def llama_tokenize(path, text):
    command = ["llama-tokenize", "--model", path, "--stdin", "--ids", "--no-escape"]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    stops = re.findall(r"EOG token += (\d+)", done.stderr.decode(errors="replace"))
    return json.loads(done.stdout), set(map(int, stops))


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("model", "pre"), [("llama", "default"), ("gemma4", "gemma4"), *(("gpt2", pre) for pre in COMPARED)]
)
def test_llama_cpp_gives_the_same_ids(model, pre, tmp_path):
    """It needs llama.cpp's programs on PATH."""
    path = write_metadata(tmp_path / "a.gguf", gguf_vocabulary(model, pre=pre))
    ours = gguf_tokenizer(open_gguf(path).metadata)
    # llama.cpp only approximates the patterns that tell cases apart, beyond ASCII.
    is_cased = model == "gpt2" and r"\p{Lu}" in PRE_TOKENIZERS[pre].patterns[0]
    for text in (text for text in TEXTS[1:] if text.isascii() or not is_cased):
        assert ours.encode(text) == llama_tokenize(path, text)[0], text


@pytest.mark.heavy
@pytest.mark.parametrize("endings", ENDINGS)
def test_llama_cpp_has_the_same_stop_ids(endings, tmp_path):
    metadata, stops = with_endings(endings)
    assert llama_tokenize(write_metadata(tmp_path / "a.gguf", metadata), "a")[1] == stops
