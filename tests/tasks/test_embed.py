"""`Embedder` and `Reranker` against sentence-transformers, on tiny random models and on real ones."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer

import rushlight
from rushlight.nn.texts import POOLINGS
from rushlight.tasks import encoding
from rushlight.tasks.kinds import model_kind
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import cli
from tests.support.processes import output_of
from tests.support.task_models import write_embedder, write_reranker

TEXTS = [
    "A cat sat on the mat.",
    "",
    "  Spaces, and a <pad> in the middle ",
    "Быстрая лиса 猫が好きです。 مرحبا 🙂",
    "x",
    "The quick brown fox jumps over the lazy dog. " * 60,
]
XLM_ROBERTA = {"model_type": "xlm-roberta", "type_vocab_size": 1}
QWEN3 = {"model_type": "qwen3", "num_key_value_heads": 1, "head_dim": 24, "rms_norm_eps": 1e-6}


def reference(model, texts=TEXTS, **options):
    return SentenceTransformer(str(model), device="cpu").encode(texts, **options)


def assert_close(actual, expected):
    assert actual.dtype == np.float32
    np.testing.assert_allclose(actual, expected, atol=2e-5 * np.abs(expected).max(), rtol=0, strict=True)


def cosines(a, b):
    return (a * b).sum(1) / np.linalg.norm(a, axis=1) / np.linalg.norm(b, axis=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    settings = {"prompts": {"query": "Ask: ", "passage": "Read: "}, "default_prompt_name": "passage"}
    return write_embedder(tmp_path_factory.mktemp("models") / "tiny", settings=settings)


@pytest.fixture(scope="module")
def embedder(folder, device):
    with rushlight.Embedder(folder, device=device) as loaded:
        yield loaded


@pytest.mark.parametrize(
    ("kernels", "options"),
    [
        ("device", {"modules": ("Dense", "Normalize"), "own": {"do_lower_case": True}}),
        pytest.param("device", XLM_ROBERTA | {"pooling": {"pooling_mode": "cls"}}, marks=pytest.mark.slow),
        ("device", {"model_type": "mpnet", "modules": ()}),
        ("device", QWEN3 | {"pooling": {"pooling_mode_lasttoken": True}}),
        pytest.param("gpu_kernels", {"model_type": "mpnet"}, marks=pytest.mark.heavy),
        pytest.param("gpu_kernels", QWEN3, marks=pytest.mark.heavy),
    ],
    ids=lambda x: x if isinstance(x, str) else x.get("model_type", "bert"),
)
def test_a_family_gives_the_references_vectors(tmp_path, request, kernels, options):
    expected = reference(write_embedder(tmp_path, **options))
    with rushlight.Embedder(tmp_path, device=request.getfixturevalue(kernels)) as embedder:
        embedder._batcher.executable.poison_scratch()
        assert_close(embedder.embed(TEXTS), expected)
        assert_close(np.array([embedder.embed(text) for text in TEXTS]), expected)


def test_every_pooling_can_leave_the_prompt_out(tmp_path, device):
    write_embedder(tmp_path, pooling={"pooling_mode": list(POOLINGS), "include_prompt": False}, modules=())
    with rushlight.Embedder(tmp_path, device=device) as embedder:
        assert embedder.dimensions == 32 * len(POOLINGS)
        for options in ({}, {"prompt": "Ask: "}, {"normalize_embeddings": True, "truncate_dim": 40}):
            assert_close(embedder.embed(TEXTS, **options), reference(tmp_path, **options))


def test_prompts_and_shorter_vectors(embedder, folder):
    for options in ({}, {"prompt_name": "query"}, {"prompt_name": "document"}, {"prompt": ""}):
        assert_close(embedder.embed(TEXTS, **options), reference(folder, **options))
    assert_close(
        embedder.embed(TEXTS, truncate_dim=8), reference(folder, truncate_dim=8, normalize_embeddings=True)
    )


def test_a_model_that_the_reference_saved_loads(folder, tmp_path, device):
    SentenceTransformer(str(folder), device="cpu", truncate_dim=16).save(
        str(tmp_path), create_model_card=False
    )
    with rushlight.Embedder(tmp_path, device=device) as embedder:
        assert (embedder.dimensions, embedder.max_seq_length) == (16, 160)
        assert_close(embedder.embed(TEXTS), reference(tmp_path, normalize_embeddings=True))


def test_many_texts_keep_their_order_from_any_thread(embedder, folder, monkeypatch):
    monkeypatch.setattr(encoding, "_TEXTS_SORTED_TOGETHER", 64)
    texts = [f"{number} " * (number % 13) for number in range(150)]
    with ThreadPoolExecutor(2) as pool:
        forwards, backwards = pool.map(embedder.embed, [texts, reversed(texts)])
    assert_close(forwards, reference(folder, texts))
    assert_close(backwards[::-1], forwards)
    assert embedder.embed([]).shape == (0, 32)


def test_batches_are_full_or_little_padded():
    lengths = [500, *np.random.default_rng(0).integers(1, 60, 2000).tolist()]
    batches = list(encoding.group_by_length(lengths, 1024))
    sizes = [len(batch) * max(lengths[batch[0]], 4) for batch in batches]
    assert sorted(i for batch in batches for i in batch) == list(range(len(lengths)))
    assert (
        max(sizes) <= 1024 and sum(sizes) < 1.05 * sum(lengths) and len(batches) < 1.2 * sum(lengths) / 1024
    )


def test_a_plan_refuses_more_tokens_than_its_buffers_hold(embedder):
    batcher = embedder._batcher
    with pytest.raises(rushlight.Error, match=r"a batch holds \d+ tokens, not 16000"):
        batcher.executable.submit("forward", batcher._inputs(embedder.tokenize(TEXTS[-1:] * 100)))


def test_truncation_is_reported(embedder, caplog):
    tokens = embedder.tokenize(TEXTS)
    assert [text.truncated for text in tokens] == [False] * 5 + [True]
    assert len(tokens[-1].ids) == 160
    from_tokens, from_ids = embedder.embed(tokens), embedder.embed([text.ids for text in tokens])
    assert not caplog.text
    assert_close(from_tokens, embedder.embed(TEXTS))
    assert_close(from_ids, from_tokens)
    assert "1 of 6 texts had more than 160 tokens" in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"weights": "int8"}, {"precision": "f16"}], ids=str)
def test_fewer_bits_stay_close(embedder, folder, device, options):
    with rushlight.Embedder(folder, device=device, **options) as narrow:
        vectors = narrow.embed(TEXTS)
    assert cosines(vectors, embedder.embed(TEXTS)).min() > 0.999
    assert np.abs(vectors - embedder.embed(TEXTS)).max() > 1e-6


@pytest.mark.parametrize(
    ("texts", "options", "message"),
    [
        (None, {}, "must be a list of strings"),
        ([None], {}, "must be a string or a list of token ids"),
        ([b"bytes"], {}, "must be a string or a list of token ids"),
        ([[1, 9999]], {}, "integers from 0 to 258"),
        ([[]], {}, "integers from 0 to 258"),
        (["\ud800"], {}, "lone surrogate"),
        (["a"], {"prompt_name": "other"}, "it has query, passage"),
        (["a"], {"truncate_dim": 33}, "truncate_dim must be an integer from 1 to 32"),
    ],
)
def test_bad_input_is_named(embedder, texts, options, message):
    with pytest.raises(rushlight.Error, match=message):
        embedder.embed(texts, **options)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("config.json", '"bert"', '"t5"', "'t5' is not implemented.*xlm-roberta"),
        ("config.json", '"pad_token_id": 1', '"hidden_act": "relu"', "hidden_act='relu'"),
        ("config.json", '"num_hidden_layers": 2', '"num_hidden_layers": 1', "holds encoder.layer.1"),
        ("modules.json", "Normalize", "LSTM", "the module LSTM is not implemented"),
        ("modules.json", "[", "", "must be a JSON list"),
        ("1_Pooling/config.json", '_mean_tokens": true', '": "median"', "'median' is not implemented"),
    ],
)
def test_what_would_change_the_vectors_is_refused(tmp_path, device, file, old, new, message):
    path = write_embedder(tmp_path) / file
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(rushlight.Error, match=message):
        rushlight.Embedder(tmp_path, device=device)


def test_each_kind_of_model_is_told_apart(folder, tmp_path, device):
    llm = write_checkpoint(tmp_path / "llm", architectures=["LlamaForCausalLM"])
    qwen3 = write_embedder(tmp_path / "qwen3", architectures=["Qwen3ForCausalLM"], **QWEN3)
    reranker = write_reranker(tmp_path / "reranker")
    kinds = [model_kind(model) for model in (llm, "x.gguf", "x.pte", folder, qwen3, reranker)]
    assert kinds == ["language"] * 3 + ["embedder"] * 2 + ["reranker"]
    for kind, model, remedy in [
        (rushlight.Embedder, llm, "rushlight.LLM"),
        (rushlight.Embedder, reranker, "rushlight.Reranker"),
        (rushlight.Reranker, folder, "rushlight.Embedder"),
    ]:
        with pytest.raises(rushlight.Error, match=remedy):
            kind(model, device=device)


@pytest.mark.parametrize("model_type", ["bert", pytest.param("xlm-roberta", marks=pytest.mark.slow)])
def test_a_reranker_gives_the_references_logits(tmp_path, device, model_type, caplog):
    model = CrossEncoder(str(write_reranker(tmp_path, model_type=model_type)), device="cpu")
    passages = [*TEXTS, "b" * 22, "b" * 23, "b" * 30]
    with rushlight.Reranker(tmp_path, device=device) as reranker:
        for query in ("Where?", "a" * 23, "a" * 30, ""):
            pairs = [(query, passage) for passage in passages]
            expected = model.predict(pairs, activation_fn=torch.nn.Identity())
            assert_close(reranker.score(query, passages), expected)
        assert "2 of 9 pairs had more than 48 tokens" in caplog.text
        with pytest.raises(rushlight.Error, match="put a single one in a list"):
            reranker.score("query", "passage")


def test_the_command_embeds_each_line(embedder, folder, tmp_path):
    texts, output = tmp_path / "texts.txt", tmp_path / "out.npy"
    texts.write_text("\r\n".join(TEXTS) + "\r\n", "utf-8-sig", newline="")
    script = "import sys, rushlight.cli\ntry: rushlight.cli.main()\nfinally: print('torch' in sys.modules)"
    assert (
        output_of("-c", script, "embed", folder, texts, "-o", output, "--prompt-name", "query") == "False\n"
    )
    assert_close(np.load(output), embedder.embed(TEXTS, prompt_name="query"))

    texts.write_text("a\nb", "utf-16-le")
    failed = cli("embed", folder, texts, "-o", tmp_path / "none.npy")
    assert failed.code == 1 and "is not UTF-8 text" in failed.err
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out.npy", "texts.txt"]


@pytest.mark.parametrize(
    "name",
    [
        pytest.param("sentence-transformers/all-MiniLM-L6-v2", marks=pytest.mark.slow),
        pytest.param("sentence-transformers/all-mpnet-base-v2", marks=pytest.mark.heavy),
        pytest.param("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", marks=pytest.mark.heavy),
        pytest.param("intfloat/e5-small-v2", marks=pytest.mark.heavy),
    ],
)
def test_a_real_embedder(name, device):
    expected = reference(name)
    with rushlight.Embedder(name, device=device) as embedder:
        together, alone = embedder.embed(TEXTS), np.array([embedder.embed(text) for text in TEXTS[:4]])
    print(name, 1 - cosines(together, expected).min(), np.abs(together - expected).max())
    assert min(*cosines(together, expected), *cosines(alone, expected[:4])) > 0.9999
    np.testing.assert_allclose(together, expected, atol=1e-4)


@pytest.mark.heavy
def test_a_real_reranker(device):
    name, query = "cross-encoder/ms-marco-MiniLM-L6-v2", "Where did the cat sit?"
    expected = CrossEncoder(name, device="cpu").predict([(query, text) for text in TEXTS])
    with rushlight.Reranker(name, device=device) as reranker:
        np.testing.assert_allclose(reranker.score(query, TEXTS), expected, atol=1e-4)
