"""Who is let in, what happens under load and at the end, and what an operator sees."""

import contextlib
import json
import logging
import os
import re
import subprocess
import sys
import threading
import tracemalloc
from types import SimpleNamespace

import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

import rushlight
from rushlight.checkpoints.tokenizer import Tokenizer
from rushlight.core.errors import DeviceError
from rushlight.llm.reply import Completion, Delta
from rushlight.server import admission
from tests.support.cli import cli
from tests.support.serving import (
    HELLO,
    PATIENCE,
    checked,
    connect,
    eventually,
    fetch,
    reply_to,
    send,
    serving,
)

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"


class Endless(rushlight.LLM):
    """Stands for a model of one lane, so that a test decides when a generation ends."""

    context = 128
    _chat = SimpleNamespace(dialect=SimpleNamespace(hides_markers=False))
    _engine = SimpleNamespace(layout=SimpleNamespace(lanes=1))

    def __init__(self, failure=None):
        self.streams, self._failure = [], failure
        self.is_tokenising, self.may_tokenise = threading.Event(), threading.Event()

    def stream(self, prompt, **_):
        if len(prompt) > 1000:
            self.is_tokenising.set()
            self.may_tokenise.wait(PATIENCE)
        self.streams.append(EndlessStream(self._failure))
        return self.streams[-1]


class EndlessStream:
    completion = Completion("a", [1], "stop", 1)

    def __init__(self, failure):
        self.started, self.closed, self._failure = threading.Event(), threading.Event(), failure

    def close(self):
        self.closed.set()

    def deltas(self):
        self.started.set()
        yield Delta("a", content="a")
        if self._failure:
            raise self._failure
        self.closed.wait(PATIENCE)


def metrics(client):
    families = text_string_to_metric_families(fetch(client, "GET", "/metrics").text)
    return {(x.name, *x.labels.values()): x.value for family in families for x in family.samples}


def active(client):
    return metrics(client)["rushlight_requests_active",]


def test_api_key(served_llm, device):
    with serving(served_llm, device, api_key="key") as client:
        assert client.completions.create(model="any", prompt="a", max_tokens=1).usage.completion_tokens == 1
        stranger = client.with_options(api_key="other")
        for call in (stranger.models.list, lambda: stranger.completions.create(model="any", prompt="a")):
            with pytest.raises(openai.AuthenticationError, match="API key"):
                call()
        assert [fetch(client, "GET", path).status for path in ("/health", "/metrics")] == [200, 401]


def test_pages_of_other_sites_are_refused(client):
    assert client.models.list(extra_headers={"Origin": "http://localhost:3000"}).data
    with pytest.raises(openai.PermissionDeniedError):
        client.models.list(extra_headers={"Origin": "http://localhost.example"})


def test_cors_lets_in_the_sites_that_it_names(served_llm, device):
    def outcome(origin, method, body=None, **headers):
        response = fetch(client, method, COMPLETIONS, body, {"Origin": origin, **headers})
        return response.status, response.getheader("access-control-allow-origin")

    site, other, body = "https://app.example", "https://other.example", {"prompt": "a", "max_tokens": 1}
    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    with serving(served_llm, device, origins=[site]) as client:
        assert outcome(site, "OPTIONS", **preflight) == outcome(site, "POST", body) == (200, site)
        assert outcome(site, "POST", {}) == (400, site)
        assert outcome(other, "OPTIONS", **preflight) == (400, None)
        assert outcome(other, "POST", body) == (403, None)


def test_an_origin_with_a_path_is_refused_before_loading():
    outcome = cli("serve", "./absent", "--cors", "https://app.example/chat")
    assert (outcome.code, "--cors takes a scheme and a host" in outcome.err) == (1, True)


def test_health_follows_the_gpu():
    gpu = SimpleNamespace(lost=False)
    with serving(Endless(), SimpleNamespace(_gpu=gpu)) as client:
        assert fetch(client, "GET", "/health").json == {"status": "ok"}
        gpu.lost = True
        assert fetch(client, "GET", "/health").status == 503


def test_the_log_and_the_metrics_count_each_request_and_quote_none(served_llm, device, caplog):
    caplog.set_level(logging.INFO, "rushlight.server")
    with serving(served_llm, device) as client:
        usage = client.completions.create(model="any", prompt="secret", max_tokens=3).usage
        fetch(client, "POST", COMPLETIONS, {"prompt": "a", "secret": "secret"})
        fetch(client, "GET", "/a%0Ab?secret")
        eventually(lambda: len(caplog.messages) == 3)
        lines, values = [re.sub(r"\d+\.\d+s", "T", line) for line in caplog.messages], metrics(client)
    cached = usage.prompt_tokens_details.cached_tokens
    assert lines == [
        "POST /v1/completions 200 time=T first_token=T model=tiny/model prompt_tokens=7 "
        f"cached_tokens={cached} completion_tokens=3",
        "POST /v1/completions 400 time=T error=unsupported_parameter",
        "GET /a%0Ab 404 time=T",
    ]
    expected = {
        ("rushlight_requests_total", COMPLETIONS, "200"): 1,
        ("rushlight_requests_total", COMPLETIONS, "400"): 1,
        ("rushlight_requests_total", "other", "404"): 1,
        ("rushlight_prompt_tokens_total", "tiny/model"): 7,
        ("rushlight_completion_tokens_total", "tiny/model"): 3,
        ("rushlight_time_to_first_token_seconds_count", "tiny/model"): 1,
        ("rushlight_requests_active",): 0,
    }
    assert {name: values[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, lambda text: {"prompt": text}),
        (CHAT, lambda text: {"messages": [{"role": "user", "content": text}]}),
        ("/v1/responses", lambda text: {"input": text}),
    ],
)
def test_a_huge_text_is_refused_mostly_unread(client, monkeypatch, path, body):
    encode, lengths = Tokenizer.encode, []

    def counting(*arguments, **options):
        lengths.append(len(ids := encode(*arguments, **options)))
        return ids

    monkeypatch.setattr(Tokenizer, "encode", counting)
    response = fetch(client, "POST", path, body("1" * 2_000_000))
    assert (response.status, response.json["error"]["code"]) == (400, "context_length_exceeded")
    assert 0 < sum(lengths) < 50_000


@pytest.mark.parametrize(
    ("content", "named"),
    [
        ([1] * 600_000, "more than 100128 JSON values"),
        ([{}] * 450_000, "more than 100128 JSON values"),
        ([""] * 450_000, "more than 100128 JSON values"),
        ([1] * 100_000, "messages.0.content.0 is not valid"),
        ('[{,\\"' * 200_000, "the prompt is too long"),  # Inside a string, these are not values.
    ],
    ids=["numbers", "objects", "strings", "just few enough", "text"],
)
def test_a_huge_list_is_refused_in_bounded_memory(client, content, named):
    body = json.dumps({"messages": [{"role": "user", "content": content}]}).encode()
    tracemalloc.start()
    try:
        response = fetch(client, "POST", CHAT, body)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (response.status, named in response.json["error"]["message"]) == (400, True), response.text
    assert peak < 16 << 20


def test_large_requests_take_turns_within_a_budget_and_hold_up_no_small_one(device):
    model, body = Endless(), {"prompt": "a" * 99_000, "stream": True}
    with serving(model, device, most_body_bytes=100_000) as client, contextlib.ExitStack() as stack:
        stack.callback(model.may_tokenise.set)
        for _ in range(33):  # One more than the budget holds.
            stack.callback(send(client, "POST", COMPLETIONS, body).close)
        assert model.is_tokenising.wait(PATIENCE)
        eventually(lambda: metrics(client).get(("rushlight_requests_total", COMPLETIONS, "429")) == 1)
        with client.completions.create(model="any", prompt="a", stream=True) as small:
            assert next(small).choices[0].text == "a"
        assert len(model.streams) == 1
        stack.close()
        eventually(lambda: fetch(client, "POST", COMPLETIONS, b" " * 99_000).status == 400)


def test_a_stalled_upload_is_ended(client, monkeypatch):
    monkeypatch.setattr(admission, "_SILENT_SECONDS", 0.01)
    assert fetch(client, "POST", COMPLETIONS, b"{", {"Content-Length": "100"}).status == 408


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_clients_that_leave_give_up_their_work(device, stream):
    model, body = Endless(), {"prompt": "a", "stream": stream}
    with serving(model, device, most_waiting=1) as client:
        first = send(client, "POST", COMPLETIONS, body)
        eventually(lambda: active(client) == 1)
        second = send(client, "POST", COMPLETIONS, body)
        eventually(lambda: active(client) == 2)
        with pytest.raises(openai.RateLimitError):
            client.completions.create(model="any", prompt="a")

        second.close()
        assert model.streams[1].closed.wait(PATIENCE)
        assert not model.streams[0].closed.is_set()
        with pytest.raises(openai.RateLimitError):  # Each choice takes a place.
            client.completions.create(model="any", prompt="a", n=2)
        with client.completions.create(model="any", prompt="a", stream=True) as admitted:
            assert next(admitted).choices[0].text == "a"
        first.close()
        eventually(lambda: all(each.closed.is_set() for each in model.streams) and active(client) == 0)


def test_shutting_down_tells_every_client(device):
    model = Endless()
    with serving(model, device) as client:
        chunks = client.chat.completions.create(model="any", messages=HELLO, stream=True)
        events = send(client, "POST", "/v1/responses", {"input": "a", "stream": True})
        uploading = send(client, "POST", COMPLETIONS, b"{", {"Content-Length": "100"})
        waiting = send(client, "POST", COMPLETIONS, {"prompt": "a"})
        eventually(lambda: active(client) == 3)
        client.server.should_exit = True
        with pytest.raises(openai.APIError, match="the server is shutting down"):
            list(chunks)
        for response in map(reply_to, (waiting, uploading)):
            assert (response.status, response.json["error"]["code"]) == (503, "shutting_down")
        *_, error, failed = map(json.loads, re.findall("^data: (.*)", reply_to(events).text, re.MULTILINE))
        assert openai.types.responses.ResponseErrorEvent.model_validate(error).code == "shutting_down"
        assert checked(openai.types.responses.ResponseFailedEvent(**failed)).response.status == "failed"
    assert all(stream.closed.is_set() for stream in model.streams)


@pytest.mark.parametrize(
    ("failure", "told"),
    [(DeviceError("the GPU was lost"), "the GPU was lost"), (TimeoutError("a bug"), "its log has the cause")],
)
def test_a_failure_in_the_middle_reaches_the_client(device, failure, told):
    with serving(Endless(failure), device) as client:
        with pytest.raises(openai.InternalServerError, match=told):
            client.completions.create(model="any", prompt="a", n=2)
        with pytest.raises(openai.APIError, match=told):
            list(client.completions.create(model="any", prompt="a", stream=True))
        with pytest.raises(openai.APIError, match=told):
            list(client.responses.create(model="any", input="a", stream=True))


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="It sends a signal.")
def test_the_command_logs_and_ends_a_stream_on_sigterm(served_folder):
    arguments = ["serve", served_folder, "--port", 0, "--parallel", 1, "--weights", "f32"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([sys.executable, "-m", "rushlight", *map(str, arguments)], **pipes) as process:
        try:
            with connect(process.stdout.readline().split()[-1]) as client:
                long = {"model": "any", "prompt": "a", "n": 16, "max_tokens": 250, "logit_bias": {"2": -100}}
                next(chunks := client.completions.create(**long, stream=True))
                process.terminate()
                with pytest.raises(openai.APIError, match="the server is shutting down"):
                    list(chunks)
            log = process.communicate(timeout=PATIENCE)[1]
        finally:
            process.kill()
    assert re.search(r"T[\d:]+ POST /v1/completions 503 .* error=shutting_down\n", log)
    assert "Traceback" not in log
