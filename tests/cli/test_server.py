"""The server, through the real `openai` client, on a loopback port of the test's own."""

import contextlib
import http.client
import json
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import openai
import pytest

import rushlight
from rushlight.core.errors import DeviceError
from rushlight.llm.stream import Completion
from rushlight.server.admission import Admission
from rushlight.server.app import application
from rushlight.server.listening import http_server, reserve, url_of
from tests.support.checkpoints import write_checkpoint

HELLO = [{"role": "user", "content": "Hello"}]
PATIENCE = 60

# The client marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@contextlib.contextmanager
def serving(llm, *, api_key=None, capacity=40):
    server = http_server(application(llm, "tiny/model", Admission(api_key, 4096), capacity))
    with reserve("127.0.0.1", 0) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        direct = openai.DefaultHttpxClient(trust_env=False)
        try:
            with openai.OpenAI(
                base_url=url_of(listener), api_key="key", max_retries=0, timeout=PATIENCE, http_client=direct
            ) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join()


def send(client, method, path, body=None, headers=None):
    """A request that the client would not make. Returns its connection."""
    connection = http.client.HTTPConnection(urlsplit(str(client.base_url)).netloc, timeout=PATIENCE)
    connection.request(method, path, body, headers or {})
    return connection


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.fixture(scope="module")
def llm(device, tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("served"))
    with rushlight.LLM(folder, weights="f32", context=128, device=device) as model:
        yield model


@pytest.fixture(scope="module")
def client(llm):
    with serving(llm) as connected:
        yield connected


def usage_of(completion):
    read, written = completion.prompt_tokens, len(completion.tokens)
    return {"prompt_tokens": read, "completion_tokens": written, "total_tokens": read + written}


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny/model"]
    assert client.models.retrieve("tiny/model").id == "tiny/model"
    with pytest.raises(openai.NotFoundError, match="the only model here is tiny/model"):
        client.models.retrieve("other")


def test_chat(client, llm):
    expected = llm.chat(HELLO, max_tokens=9, temperature=0)
    reply = client.chat.completions.create(
        model="any", messages=HELLO, max_completion_tokens=9, temperature=0
    )
    [choice] = reply.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert (reply.object, reply.model, choice.finish_reason) == ("chat.completion", "tiny/model", "length")
    assert reply.usage.to_dict() == usage_of(expected)
    openai.types.chat.ChatCompletion.model_validate(reply.to_dict())


def test_streamed_chat(client, llm):
    expected = llm.chat(HELLO, max_tokens=9, temperature=0)
    *chunks, last = client.chat.completions.create(
        model="any", messages=HELLO, max_tokens=9, stream=True, stream_options={"include_usage": True}
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, last.usage.to_dict()) == ([], usage_of(expected))
    assert len({chunk.id for chunk in [*chunks, last]}) == 1


@pytest.mark.parametrize(("sent", "meant"), [("Once", "Once"), (["Once"], "Once"), ([[5, 6]], [5, 6])])
def test_completions(client, llm, sent, meant):
    expected = llm.generate(meant, max_tokens=16)
    reply = client.completions.create(model="any", prompt=sent)
    assert (reply.choices[0].text, reply.usage.to_dict()) == (expected.text, usage_of(expected))
    chunks = list(client.completions.create(model="any", prompt=sent, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    assert chunks[-1].choices[0].finish_reason == expected.finish_reason


def test_sampling_and_stop_strings_reach_the_model(client, llm):
    standard = {"temperature": 1.5, "top_p": 0.9, "seed": 7, "max_tokens": 24}
    extra = {"top_k": 50, "min_p": 0.01, "repetition_penalty": 1.2}
    whole = llm.generate("Once", **standard, **extra).text
    stop = next(letter for letter in whole[4:] if letter.isascii())
    reply = client.completions.create(model="any", prompt="Once", stop=[stop], extra_body=extra, **standard)
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (whole[: whole.index(stop)], "stop")


def test_template_variables_reach_the_model(client):
    def prompt_tokens(**variables):
        extra = {"chat_template_kwargs": variables}
        reply = client.chat.completions.create(model="any", messages=HELLO, max_tokens=1, extra_body=extra)
        return reply.usage.prompt_tokens

    assert prompt_tokens(bos_token="") == prompt_tokens() - 1


def test_what_clients_send_by_habit_is_accepted(client, llm):
    plain = [{"role": "system", "content": "a\nb"}, {"role": "assistant", "content": "c"}, *HELLO]
    parts = [{"type": "text", "text": text} for text in "ab"]
    echoed = {**plain[1], "refusal": None, "tool_calls": None, "annotations": []}
    idle = {"n": 1, "presence_penalty": 0.0, "logprobs": False, "logit_bias": {}, "user": "me", "stop": None}
    reply = client.chat.completions.create(
        model="any", messages=[{"role": "developer", "content": parts}, echoed, *HELLO], max_tokens=5, **idle
    )
    assert reply.choices[0].message.content == llm.chat(plain, max_tokens=5).text


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"n": 2}, "n is not supported"),
        ({"presence_penalty": 0.5}, "presence_penalty"),
        ({"logprobs": True}, "logprobs"),
        ({"logit_bias": {"5": 10}}, "logit_bias"),
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "tools"),
        ({"never_heard_of": 1}, "never_heard_of"),
        ({"temperature": -1}, "temperature must be"),
        ({"max_tokens": "3"}, "max_tokens is not valid"),
        ({"stop": list("abcdefghijklmnopq")}, "stop is not valid"),
        ({"messages": []}, "messages is not valid"),
        ({"messages": [{"role": "tool", "content": "x"}]}, "messages.0.role"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
        ({"messages": [{**HELLO[0], "tool_calls": [{}]}]}, "messages.0.tool_calls"),
        ({"messages": [{"role": "user", "content": "x" * 200}]}, "prompt is too long"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_refused(client, change, named, stream):
    with pytest.raises(openai.BadRequestError, match=named) as raised:
        client.chat.completions.create(model="any", messages=HELLO, stream=stream, extra_body=change)
    assert raised.value.type == "invalid_request_error"
    assert (raised.value.code == "context_length_exceeded") == ("too long" in named)


@pytest.mark.parametrize(
    ("method", "path", "body", "status"),
    [
        ("POST", "/v1/completions", b"{", 400),
        ("POST", "/v1/completions", b"[" * 3000, 400),
        ("POST", "/v1/completions", b'{"prompt": "\\ud800"}', 400),
        ("POST", "/v1/completions", b'{"prompt": ["a", "b"]}', 400),
        ("POST", "/v1/completions", b'{"prompt": []}', 400),
        ("POST", "/v1/completions", b'{"prompt": [9999]}', 400),
        ("POST", "/v1/completions", b'{"prompt": "a", "logprobs": 0}', 400),
        ("POST", "/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("POST", "/v1/completions", b" " * 5000, 413),
        ("POST", "/v1/completions", (b" " * 3000,) * 2, 413),  # Sent in chunks, with no length.
        ("GET", "/v1/completions", None, 405),
        ("GET", "/v1/embeddings", None, 404),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_get_openai_errors(client, method, path, body, status):
    with contextlib.closing(send(client, method, path, body)) as connection:
        response = connection.getresponse()
        assert response.status == status
        assert json.load(response)["error"].keys() == {"message", "type", "param", "code"}


def test_api_key(llm):
    with serving(llm, api_key="key") as client:
        assert client.completions.create(model="any", prompt="a", max_tokens=1).usage.completion_tokens == 1
        stranger = client.with_options(api_key="other")
        for call in (stranger.models.list, lambda: stranger.completions.create(model="any", prompt="a")):
            with pytest.raises(openai.AuthenticationError, match="API key"):
                call()


def test_pages_of_other_sites_are_refused(client):
    assert client.models.list(extra_headers={"Origin": "http://localhost:3000"}).data
    with pytest.raises(openai.PermissionDeniedError):
        client.models.list(extra_headers={"Origin": "http://localhost.example"})


def test_sixteen_at_once_get_their_solo_answers_though_others_leave(client, llm):
    def settings(number):
        return {"max_tokens": 8 + number, "temperature": number % 2, "seed": number}

    def ask(number):
        chunks = client.completions.create(model="any", prompt=f"{number}!", stream=True, **settings(number))
        with chunks:
            return next(chunks) if number >= 16 else "".join(chunk.choices[0].text for chunk in chunks)

    solo = [llm.generate(f"{number}!", **settings(number)).text for number in range(16)]
    with ThreadPoolExecutor(18) as pool:
        answers = {number: pool.submit(ask, number) for number in [40, *range(8), 41, *range(8, 16)]}
    assert len(set(solo)) == 16
    assert [answers[number].result() for number in range(16)] == solo


class Endless:
    """Stands for a model and its streams, so that a test decides when a generation ends."""

    def __init__(self, failure=None):
        self.streams, self._failure = [], failure
        self.started, self.closed = threading.Event(), threading.Event()
        self.completion = Completion("a", [1], "stop", 1)

    def stream(self, *_, **__):
        self.streams.append(Endless(self._failure))
        return self.streams[-1]

    def close(self):
        self.closed.set()

    def __iter__(self):
        self.started.set()
        yield "a"
        if self._failure:
            raise self._failure
        self.closed.wait(PATIENCE)


@pytest.mark.parametrize("stream", [False, True])
def test_the_queue_is_bounded_and_clients_that_leave_give_up_their_work(stream):
    model, body = Endless(), json.dumps({"prompt": "a", "stream": stream})
    with serving(model, capacity=2) as client:
        running = send(client, "POST", "/v1/completions", body)
        eventually(lambda: model.streams and model.streams[0].started.is_set())
        waiting = send(client, "POST", "/v1/completions", body)
        eventually(lambda: len(model.streams) == 2)
        with pytest.raises(openai.RateLimitError):
            client.completions.create(model="any", prompt="a")

        waiting.close()
        assert model.streams[1].closed.wait(PATIENCE)
        assert not model.streams[0].closed.is_set()
        with client.completions.create(model="any", prompt="a", stream=True) as admitted:
            running.close()
            assert next(admitted).choices[0].text == "a"
        assert model.streams[0].closed.wait(PATIENCE)


def test_a_failure_in_the_middle_reaches_the_client():
    with serving(Endless(DeviceError("the GPU was lost"))) as client:
        with pytest.raises(openai.InternalServerError, match="the GPU was lost"):
            client.completions.create(model="any", prompt="a")
        with pytest.raises(openai.APIError, match="the GPU was lost"):
            list(client.completions.create(model="any", prompt="a", stream=True))
