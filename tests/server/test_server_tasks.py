"""Several models on one server: embeddings and reranking."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest

import rushlight
from rushlight.server.catalog import Catalog
from rushlight.server.search import Embeddings
from tests.support.batches import SMALL, chat_line, read_results, write_lines
from tests.support.cli import cli
from tests.support.serving import HELLO, checked, eventually, fetch, serving
from tests.support.task_models import write_embedder, write_reranker

TEXTS = ["a cat", "", "the long way home " * 200, "na\N{LATIN SMALL LETTER I WITH DIAERESIS}ve"]


@pytest.fixture(scope="module")
def embedder_folder(tmp_path_factory):
    return write_embedder(tmp_path_factory.mktemp("served") / "embedder")


@pytest.fixture(scope="module")
def embedder(device, embedder_folder):
    with rushlight.Embedder(embedder_folder, device=device) as model:
        yield model


@pytest.fixture(scope="module")
def reranker(device, tmp_path_factory):
    with rushlight.Reranker(write_reranker(tmp_path_factory.mktemp("reranker")), device=device) as model:
        yield model


@pytest.fixture(scope="module")
def client(served_llm, embedder, reranker, device):
    with serving({"talk": served_llm, "a": embedder, "b": embedder, "rank": reranker}, device) as connected:
        yield connected


def vectors_of(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data])


def test_a_name_is_needed_only_among_models_of_one_kind(client, embedder, served_llm, device):
    lengths = {card.id: card.context_length for card in client.models.list()}
    assert (list(lengths), lengths["a"]) == (["talk", "a", "b", "rank"], embedder.max_seq_length)
    assert client.chat.completions.create(model="a", messages=HELLO, max_tokens=1).model == "talk"
    assert client.embeddings.create(model="b", input="x").model == "b"
    with pytest.raises(openai.NotFoundError, match="model must be one of a, b"):
        client.embeddings.create(model="talk", input="x")
    with serving(served_llm, device) as lone, pytest.raises(openai.NotFoundError, match="Embedder"):
        lone.embeddings.create(model="any", input="x")


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings(client, embedder, options):
    reply = checked(client.embeddings.create(model="a", input=TEXTS, **options))
    np.testing.assert_array_equal(vectors_of(reply), embedder.embed(TEXTS))
    assert reply.usage.prompt_tokens == sum(len(text.ids) for text in embedder.tokenize(TEXTS))
    assert [each.truncated for each in reply.data] == [False, False, True, False]


def test_one_text_token_ids_and_fewer_dimensions(client, embedder):
    ids = embedder.tokenize(["a cat"])[0].ids
    for given in ("a cat", ids, [ids]):
        reply = client.embeddings.create(model="a", input=given, dimensions=8)
        np.testing.assert_array_equal(vectors_of(reply), embedder.embed(["a cat"], truncate_dim=8))


def test_requests_that_wait_are_embedded_together(embedder, device, monkeypatch):
    catalog, embed, sizes = Catalog({"a": embedder}, device), embedder.embed, []
    asked = [Embeddings(input=[f"a {n}"] * n, dimensions=8 if n == 2 else None) for n in (1, 2, 3, 4)]
    jobs = [each.prepare(catalog) for each in asked]
    monkeypatch.setattr(embedder, "embed", lambda texts, **x: sizes.append(len(texts)) or embed(texts, **x))
    with ThreadPoolExecutor(4) as pool, catalog.served["a"].turn:
        for job in jobs:
            pool.submit(job.work)
        eventually(lambda: len(catalog.served["a"].waiting) == 4)
    assert sorted(sizes) == [2, 8]
    for each, job in zip(asked, jobs, strict=True):
        reply = openai.types.CreateEmbeddingResponse.model_validate_json(job.body())
        np.testing.assert_allclose(
            vectors_of(reply), embed(each.input, truncate_dim=each.dimensions), atol=1e-5
        )


def test_reranking(client, reranker):
    scores = 1 / (1 + np.exp(-reranker.score("a cat", TEXTS)))
    asked = {"query": "a cat", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]]}
    reply = fetch(client, "POST", "/v1/rerank", asked).json
    order = [result["index"] for result in reply["results"]]
    assert order == np.argsort(-scores).tolist()
    assert [result["relevance_score"] for result in reply["results"]] == pytest.approx(
        scores[order], abs=1e-6
    )
    assert [result["index"] for result in reply["results"] if result["truncated"]] == [2]
    assert reply["usage"]["total_tokens"] == sum(len(pair.ids) for pair in reranker.tokenize("a cat", TEXTS))
    asked |= {"top_n": 1, "return_documents": True}
    [best] = fetch(client, "POST", "/v1/rerank", asked).json["results"]
    assert best["document"] == {"text": TEXTS[order[0]]}


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        ("embeddings", {"input": []}, "token ids"),
        ("embeddings", {"input": ["a"] * 2049}, "at most 2048 items"),
        ("embeddings", {"input": ["1" * 100_001]}, "at most 100000 characters"),
        ("embeddings", {"input": "1" * 100_001}, "at most 100000 characters"),
        ("embeddings", {"input": [10**9]}, "token ids must hold integers"),
        ("embeddings", {"input": "a", "dimensions": 10**6}, "dimensions must be at most"),
        ("embeddings", {"input": "a", "prompt_name": "none such"}, "none such"),
        ("rerank", {"query": "a", "documents": []}, "documents is not valid"),
        ("rerank", {"query": "1" * 50_000, "documents": ["a"] * 100}, "over 4000000 characters"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_past_a_limit_is_refused(client, path, body, named):
    response = fetch(client, "POST", f"/v1/{path}", body | {"model": "a"})
    assert (response.status, named in response.json["error"]["message"]) == (400, True), response.text


def test_a_batch_of_chats_and_embeddings(tmp_path, served_folder, served_llm, embedder_folder, embedder):
    requests, output = tmp_path / "requests.jsonl", tmp_path / "results.jsonl"
    lines = [
        {"custom_id": text, "url": "/v1/embeddings", "body": {"input": text}}
        for text in TEXTS[:1] + TEXTS[2:]
    ]
    write_lines(requests, [*lines, chat_line(0)])
    outcome = cli("batch", served_folder, embedder_folder, requests, "-o", output, *SMALL)
    assert (outcome.code, outcome.out) == (0, "")
    bodies = {result["custom_id"]: result["response"]["body"] for result in read_results(output)}
    assert (
        bodies.pop("r0")["choices"][0]["message"]["content"] == served_llm.chat(**chat_line(0)["body"]).text
    )
    vectors = [body["data"][0]["embedding"] for body in bodies.values()]
    np.testing.assert_allclose(vectors, embedder.embed(list(bodies)), atol=1e-5)
    assert (len(bodies), {body["model"] for body in bodies.values()}) == (3, {"embedder"})


@pytest.mark.parametrize(
    ("more", "named"),
    [
        (["--lora", "x"], "--lora belongs to one language model"),
        (["--context", 9], "--context is for language"),
    ],
)
def test_an_option_that_fits_no_model_is_refused(embedder_folder, more, named):
    assert named in cli("serve", embedder_folder, "--port", 0, *more).err
    assert "the same name" in cli("serve", embedder_folder, embedder_folder, "--port", 0).err
