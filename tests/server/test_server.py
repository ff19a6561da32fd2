"""Chat and plain completions, through the real `openai` client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.support.serving import HELLO, checked, fetch

# The client marks /v1/completions so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


@pytest.fixture
def llm(served_llm):
    return served_llm


def usage_of(*completions):
    read, written = completions[0].prompt_tokens, sum(len(each.tokens) for each in completions)
    return read, written, read + written


def counts(usage):
    return usage.prompt_tokens, usage.completion_tokens, usage.total_tokens


def test_models(client):
    assert [model.id for model in client.models.list()] == ["tiny/model"]
    card = checked(client.models.retrieve("tiny/model"))
    assert (card.id, card.context_length, card.max_model_len) == ("tiny/model", 128, 128)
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
    assert counts(reply.usage) == usage_of(expected)
    checked(reply)


def test_streamed_chat(client, llm):
    expected = llm.chat(HELLO, max_tokens=9, temperature=0)
    *chunks, last = client.chat.completions.create(
        model="any", messages=HELLO, max_tokens=9, stream=True, stream_options={"include_usage": True}
    )
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    assert (last.choices, counts(last.usage)) == ([], usage_of(expected))
    assert len({checked(chunk).id for chunk in [*chunks, last]}) == 1
    assert [chunk.to_dict()["usage"] for chunk in chunks] == [None] * len(chunks)


@pytest.mark.parametrize(("sent", "meant"), [("Once", "Once"), (["Once"], "Once"), ([[5, 6]], [5, 6])])
def test_completions(client, llm, sent, meant):
    expected = llm.generate(meant, max_tokens=16)
    reply = client.completions.create(model="any", prompt=sent)
    assert (reply.choices[0].text, counts(reply.usage)) == (expected.text, usage_of(expected))
    chunks = list(client.completions.create(model="any", prompt=sent, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected.text
    assert chunks[-1].choices[0].finish_reason == expected.finish_reason
    assert not any("usage" in chunk.to_dict() for chunk in chunks)


def test_cached_tokens(client):
    messages = [{"role": "user", "content": "Nobody asked this before"}]
    first, again = (
        client.chat.completions.create(model="any", messages=messages, max_tokens=1) for _ in "ab"
    )
    assert first.usage.prompt_tokens_details.cached_tokens <= len("12user\n")
    assert again.usage.prompt_tokens_details.cached_tokens == again.usage.prompt_tokens - 1


def test_n_choices_have_successive_seeds(client, llm):
    settings = {"max_tokens": 6, "temperature": 1.5}
    expected = [llm.chat(HELLO, seed=seed, **settings) for seed in (3, 4, 5)]
    reply = checked(client.chat.completions.create(model="any", messages=HELLO, n=3, seed=3, **settings))
    texts = {choice.index: choice.message.content for choice in reply.choices}
    assert texts == {index: each.text for index, each in enumerate(expected)}
    assert len(set(texts.values())) == 3
    assert counts(reply.usage) == usage_of(*expected)

    chunks = client.chat.completions.create(model="any", messages=HELLO, n=3, seed=3, stream=True, **settings)
    choices = [chunk.choices[0] for chunk in chunks]
    for index, each in enumerate(expected):
        own = [choice for choice in choices if choice.index == index]
        assert "".join(choice.delta.content or "" for choice in own) == each.text
        assert (own[0].delta.role, own[-1].finish_reason) == ("assistant", each.finish_reason)


def test_chat_logprobs(client, llm):
    expected = llm.chat(HELLO, max_tokens=8, logprobs=2).logprobs
    asked = {"model": "any", "messages": HELLO, "max_tokens": 8, "logprobs": True, "top_logprobs": 2}
    [choice] = checked(client.chat.completions.create(**asked)).choices
    chunks = [checked(chunk).choices[0] for chunk in client.chat.completions.create(**asked, stream=True)]
    streamed = [each for chunk in chunks if chunk.logprobs for each in chunk.logprobs.content]
    for logprobs in (choice.logprobs.content, streamed):
        assert (
            b"".join(bytes(each.bytes) for each in logprobs).decode(errors="replace")
            == choice.message.content
        )
        assert [each.logprob for each in logprobs] == pytest.approx([x.logprob for x in expected], abs=1e-4)
        top = [[bytes(other.bytes) for other in each.top_logprobs] for each in logprobs]
        assert top == [[llm.token_bytes(token) for token in each.top] for each in expected]


def test_completion_logprobs(client, llm):
    forced = {"regex": "a\N{EURO SIGN}b"}
    expected = llm.generate("Once", logprobs=0, **forced).logprobs
    reply = client.completions.create(model="any", prompt="Once", logprobs=0, extra_body=forced)
    logprobs = checked(reply).choices[0].logprobs
    assert logprobs.tokens == ["a", r"bytes:\xe2", r"bytes:\x82", r"bytes:\xac", "b"]
    assert logprobs.text_offset == [4, 5, 5, 5, 6]
    assert logprobs.token_logprobs == pytest.approx([each.logprob for each in expected], abs=1e-4)
    assert logprobs.top_logprobs == [
        dict([x]) for x in zip(logprobs.tokens, logprobs.token_logprobs, strict=True)
    ]
    chunks = client.completions.create(model="any", prompt="Once", logprobs=0, extra_body=forced, stream=True)
    streamed = [chunk.choices[0].logprobs for chunk in chunks]
    assert [offset for each in streamed if each for offset in each.text_offset] == logprobs.text_offset


@pytest.mark.parametrize(
    "option", [{"presence_penalty": -2.0}, {"frequency_penalty": -2.0}, {"logit_bias": {"70": 100}}], ids=str
)
def test_penalties_and_biases_reach_the_model(client, llm, option):
    reply = client.chat.completions.create(model="any", messages=HELLO, max_tokens=8, **option)
    assert reply.choices[0].message.content == llm.chat(HELLO, max_tokens=8, **option).text
    assert reply.choices[0].message.content != llm.chat(HELLO, max_tokens=8).text


def test_formats_are_enforced(client):
    def content(**asked):
        return client.chat.completions.create(model="any", messages=HELLO, **asked).choices[0].message.content

    schema = {"type": "array", "items": {"const": 7}, "minItems": 2, "maxItems": 2}
    wanted = {"type": "json_schema", "json_schema": {"name": "pair", "schema": schema}}
    assert json.loads(content(response_format=wanted)) == [7, 7]
    assert content(response_format={"type": "json_object"}, max_tokens=4).lstrip().startswith("{")
    assert re.fullmatch(r"\d{3}", content(extra_body={"regex": "[0-9]{3}"}))
    assert content(extra_body={"grammar": 'start: "yes" | "no"'}) in ("yes", "no")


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


def with_schema(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"n": 17}, "n is not valid: Input should be less than or equal to 16"),
        ({"presence_penalty": 3}, "presence_penalty must be"),
        ({"top_logprobs": 2}, "top_logprobs needs logprobs"),
        ({"logprobs": True, "top_logprobs": 21}, "logprobs must be"),
        ({"logit_bias": {"x": 10}}, "logit_bias"),
        ({"response_format": {"type": "yaml"}}, "response_format is not valid"),
        (with_schema(None), "response_format.json_schema.schema is not valid"),
        (with_schema({"type": "array", "uniqueItems": True}), "uniqueItems"),
        (with_schema({"enum": ["x" * 200_000]}), "limit of 100,000 characters"),
        (with_schema(json.loads('{"items":' * 70 + "{}" + "}" * 70)), "limit of 64 levels"),
        ({"grammar": "x" * 200_000}, "limit of 100,000 characters"),
        ({"tools": [{"type": "function", "function": {"name": f"f{i}"}} for i in range(129)]}, "128"),
        ({"functions": [{"name": "f"}]}, "functions is not supported"),
        ({"chat_template_kwargs": {"x": []}}, "chat_template_kwargs is not valid"),
        ({"never_heard_of": 1}, "never_heard_of"),
        ({"temperature": -1}, "temperature must be"),
        ({"max_tokens": "3"}, "max_tokens is not valid"),
        ({"stop": list("abcdefghijklmnopq")}, "stop is not valid"),
        ({"messages": []}, "messages is not valid"),
        ({"messages": [{"role": "critic", "content": "x"}]}, "messages.0.role"),
        ({"messages": HELLO * 4097}, "messages is not valid: List should have at most 4096"),
        ({"messages": [{"role": "user"}]}, "message 0 must have a role and a content"),
        ({"messages": [{**HELLO[0], "audio": {}}]}, "messages.0.audio is not supported"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "messages.0.content.0.type"),
        ({"messages": [{**HELLO[0], "tool_calls": [{}]}]}, "messages.0.tool_calls.0.function"),
        ({"messages": [{"role": "user", "content": "x" * 200}]}, "prompt is too long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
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
        ("POST", "/v1/completions", b'{"prompt": "a", "echo": true}', 400),
        ("POST", "/v1/completions", b'{"prompt": "a", "temperature": NaN}', 400),
        ("POST", "/v1/completions", b" " * (2**21 + 1), 413),
        ("POST", "/v1/completions", (b" " * (2**20 + 1),) * 2, 413),  # Sent in chunks, with no length.
        ("GET", "/v1/completions", None, 405),
        ("POST", "/v1/completions", b"[]", 400),
        ("GET", "/v1/files", None, 404),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_get_openai_errors(client, method, path, body, status):
    response = fetch(client, method, path, body)
    assert response.status == status
    assert response.json["error"].keys() == {"message", "type", "param", "code"}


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
