"""The chat page turns text into tokens, and tokens into text, as Python does."""

import json
from importlib.resources import files

import pytest

from rushlight.checkpoints.gguf_tokenizer import PRE_TOKENIZERS, gguf_tokenizer
from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.tokenizer import read_tokenizer
from rushlight.llm.npm import library_files
from tests.support.checkpoints import write_json
from tests.support.text_vectors import VECTORS
from tests.support.vocabularies import TEXTS, definition, gguf_vocabulary

STREAM = """async ([definition, tokens, preceding, stops]) => {
  const { Tokenizer } = await import("/huggingface/tokenizers.js");
  const { TextStream } = await import("/text.js");
  const tokenizer = new Tokenizer(JSON.parse(definition), { clean_up_tokenization_spaces: false });
  const decode = tokenizer.decode.bind(tokenizer);
  let decoded = 0;
  tokenizer.decode = (ids, options) => ((decoded += ids.length), decode(ids, options));
  const stream = new TextStream(tokenizer, preceding, stops);
  const pieces = tokens.flatMap((token) => (stream.stopped ? [] : [stream.push(token)]));
  return { pieces: [...pieces, stream.finish()], stopped: stream.stopped, decoded };
}"""
ENCODE = """async ([definition, texts]) => {
  const { Tokenizer } = await import("/huggingface/tokenizers.js");
  const tokenizer = new Tokenizer(JSON.parse(definition), {});
  return texts.map((text) => tokenizer.encode(text).ids);
}"""


@pytest.fixture(scope="module", autouse=True)
def modules(site):
    ours = {"text.js": files("rushlight").joinpath("player/pages/chat/text.js").read_bytes()}
    for name, data in (library_files() | ours).items():
        (site.root / name).parent.mkdir(exist_ok=True)
        (site.root / name).write_bytes(data)


def test_the_shared_vectors(page):
    for name, vector in VECTORS.items():
        backend, tokens, preceding = vector.tokenizer()
        result = page.evaluate(STREAM, [backend.to_str(), tokens, preceding, list(vector.stops)])
        assert (result["pieces"], result["stopped"]) == (vector.pieces, vector.stopped), name


def assert_page_agrees(page, tokenizer):
    stored, tokens = tokenizer.backend.to_str(), tokenizer.encode("".join(TEXTS))
    assert page.evaluate(ENCODE, [stored, TEXTS]) == [tokenizer.encode(text) for text in TEXTS]
    result = page.evaluate(STREAM, [stored, tokens, [], []])
    assert "".join(result["pieces"]) == tokenizer.decode(tokens)
    assert result["decoded"] < 10 * len(tokens)  # And not the whole text again at each token.


def test_the_page_reads_a_gguf_files_tokenizer(page):
    distinct = {splitting: name for name, splitting in PRE_TOKENIZERS.items()}.values()
    for model, pre in [("llama", None), ("gemma4", None), *(("gpt2", name) for name in distinct)]:
        assert_page_agrees(page, gguf_tokenizer(gguf_vocabulary(model, pre=pre)))


@pytest.mark.parametrize(
    ("kind", "name"),
    [("spaces", "Llama"), ("spaces", "Gemma"), ("byte-level", "GPT2"), ("byte-level", "Qwen2")],
)
def test_the_page_reads_a_tokenizer_that_its_class_rebuilt(page, kind, name, tmp_path):
    write_json(tmp_path / "tokenizer.json", json.loads(definition(kind)))
    write_json(tmp_path / "tokenizer_config.json", {"tokenizer_class": f"{name}Tokenizer"})
    assert_page_agrees(page, read_tokenizer(Repository(str(tmp_path))))
