"""Log-probabilities, penalties, biases and grammars, on a tiny random model."""

import json
import random
import re
import threading
from collections import Counter

import jsonschema
import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.api.model import Model
from rushlight.core.dtypes import DType
from rushlight.ir.sampling import Likeliest
from rushlight.llm import grammar
from rushlight.llm.stream import finish_together
from tests.support.checkpoints import VOCABULARY, write_checkpoint
from tests.support.scripted import scripted_llm

PROMPT = [10, 20, 30, 20]
NEVER_END = {2: -100}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llm"), num_hidden_layers=1, max_position_embeddings=4096)


@pytest.fixture(scope="module")
def llm(folder, device):
    """It runs ahead as it would on a GPU."""
    with rushlight.LLM(folder, weights="f32", kv_cache="f32", device=device) as loaded:
        loaded._engine._depth = 3
        yield loaded


@pytest.fixture(scope="module")
def logits_of(folder):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float64)
    return lambda ids: model(torch.tensor([ids])).logits[0].detach()


def test_logprobs_are_transformers_whatever_steers_the_choice(llm, logits_of):
    options = {
        "temperature": 2,
        "seed": 1,
        "frequency_penalty": 1,
        "regex": "[a-z]{9}",
        "logit_bias": {70: 3},
    }
    for reply in (
        llm.generate(PROMPT, logprobs=5, **options),
        llm.generate(PROMPT, logprobs=5, max_tokens=9),
    ):
        expected = logits_of(PROMPT + reply.tokens[:-1])[len(PROMPT) - 1 :].log_softmax(1)
        assert [entry.token for entry in reply.logprobs] == reply.tokens
        for entry, row in zip(reply.logprobs, expected, strict=True):
            assert list(entry.top) == row.topk(5).indices.tolist()
            ours = [entry.logprob, *entry.top.values()]
            np.testing.assert_allclose(ours, row[[entry.token, *entry.top]], atol=2e-5)
    streamed = llm.stream(PROMPT, logprobs=0, max_tokens=9).deltas()
    assert [(x.token, x.top) for delta in streamed for x in delta.logprobs] == [(t, {}) for t in reply.tokens]
    assert llm.generate(PROMPT, max_tokens=1).logprobs is None


@pytest.mark.parametrize(("kernels", "size"), [("device", 7), ("device", 5003), ("gpu_kernels", 2050)])
def test_the_likeliest_tokens_are_ranked_through_ties_and_infinities(kernels, size, request):
    def build(trace):
        return trace.finish([Likeliest(20)(trace.input((3, size), DType.F32), trace.input((3,), DType.I64))])

    scores = np.random.default_rng(0).normal(0, 3, (3, size)).astype(np.float32)
    scores[1], scores[2, :-3], tokens = scores[1].round(), -np.inf, np.array([5, size - 1, 0])
    executable = Model({"forward": ir.trace(build)}).load(request.getfixturevalue(kernels)._gpu)
    executable.poison_scratch()
    [ours] = executable.submit("forward", [scores, tokens]).result()
    np.testing.assert_allclose(
        ours, Likeliest(20).evaluate(int, scores.astype(float), tokens), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(("presence", "frequency"), [(1.5, 0), (0, 0.3), (-0.7, 0.4), (0, 0)])
def test_penalties_and_biases_follow_openais_formula(llm, logits_of, presence, frequency):
    """The favoured tokens are in the prompt, which must not count."""
    bias = NEVER_END | {10: 3, 20: 3.5, "30": 4}
    options = {"presence_penalty": presence, "frequency_penalty": frequency, "logit_bias": bias}
    tokens = llm.generate(PROMPT, max_tokens=24, **options).tokens
    for at, row in enumerate(logits_of(PROMPT + tokens[:-1])[len(PROMPT) - 1 :]):
        for token, count in Counter(tokens[:at]).items():
            row[token] -= count * frequency + presence
        for token, added in bias.items():
            row[int(token)] += added
        assert tokens[at] == row.argmax()
    assert len(set(tokens)) < len(tokens) == 24


def test_steering_costs_no_dispatch_and_leaves_nothing_for_the_next_request(llm):
    plain, kernels = llm.generate(PROMPT, max_tokens=6), llm.last_run.dispatches
    assert [dispatch.kernel for dispatch in kernels].count("argmax") == 2
    steered = llm.batch([PROMPT] * 8, regex="[0-9]{9}", logit_bias={20: 100}, max_tokens=6)
    assert {reply.text for reply in steered} == {"111111"}
    assert llm.batch([PROMPT] * 8, max_tokens=6) == [plain] * 8
    llm.generate(PROMPT, regex="[0-9]{9}", logit_bias={20: 100}, max_tokens=6)
    assert llm.last_run.dispatches == kernels


def test_steering_fits_in_the_first_kernel_under_a_browsers_limit_on_bindings(llm, folder):
    options = {"temperature": 1, "seed": 0, "max_tokens": 3, "regex": "[a-z]+", "presence_penalty": 1}
    with rushlight.Device(profile="baseline") as device:
        limited = rushlight.LLM(folder, weights="f32", kv_cache="f32", context=16, device=device)
        assert limited.generate(PROMPT, **options) == llm.generate(PROMPT, **options)
        kernels = [dispatch.kernel for dispatch in limited.last_run.dispatches]
    assert "gemv" in kernels[kernels.index("sample_survey") - 1]


def test_a_model_may_suppress_tokens_and_name_its_end_in_its_text_config(llm, tmp_path, device):
    usual = llm.generate(PROMPT, max_tokens=1, logprobs=3).logprobs[0].top
    first, second, third = usual
    config = {"num_hidden_layers": 1, "eos_token_id": None, "text_config": {"eos_token_id": third}}
    write_checkpoint(tmp_path, generation={"suppress_tokens": [first, 10**6]}, **config)
    with rushlight.LLM(tmp_path, weights="f32", kv_cache="f32", context=8, device=device) as other:
        assert other.generate(PROMPT, max_tokens=1, logit_bias={first: 100}).tokens == [second]
        assert other.generate(PROMPT, logit_bias={third: 100}).tokens == []


def random_schema(chance, depth=2):
    """One whose every value is short."""
    kind = chance.choice(["object", "object", "array", "anyOf"] if depth == 2 else range(6 + 3 * depth))
    if kind in ("object", 6):
        names = chance.sample(["a", "é", 'b"', "c d"], chance.randint(1, 3))
        properties = {name: random_schema(chance, depth - 1) for name in names}
        required = chance.sample(names, chance.randint(0, len(names)))
        return {
            "type": "object",
            "properties": properties,
            "required": required,
            "additionalProperties": False,
        }
    if kind in ("array", 7):
        items = random_schema(chance, depth - 1)
        return {"type": "array", "items": items, "minItems": chance.randint(0, 2), "maxItems": 2}
    if kind in ("anyOf", 8):
        return {"anyOf": [random_schema(chance, depth - 1) for _ in range(2)]}
    return [
        {"type": "integer", "minimum": (low := chance.randint(-50, 50)), "maximum": low + 30},
        {"type": "string", "minLength": 1, "maxLength": chance.randint(1, 3)},
        {"type": "string", "pattern": "^[A-C]{2}[0-9]$"},
        {"enum": ["x", 1.5, None, [True]]},
        {"type": ["boolean", "null"]},
        {"type": "integer", "multipleOf": 7, "exclusiveMinimum": 0, "maximum": 99},
    ][kind]


@pytest.mark.parametrize(
    "seeds", [range(8), pytest.param(range(8, 200), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_weights_give_valid_json_alone_and_beside_free_requests(llm, seeds):
    def stream(seed, **options):
        # Otherwise most of the time would go on indents.
        bias = dict.fromkeys(llm._source.tokenizer.encode("\n", add_special_tokens=False), -3)
        return llm.stream([seed % 250 + 4], temperature=1, seed=seed, logit_bias=bias, **options)

    requests = [(seed, {"json_schema": random_schema(random.Random(seed))}) for seed in seeds]
    requests += [(seed, {"max_tokens": 12}) for seed in seeds[::4]]
    requests.sort(key=lambda request: request[0])
    finish_together(llm._engine, together := [stream(seed, **options) for seed, options in requests])
    for (seed, options), batched in zip(requests, together, strict=True):
        alone = "".join(stream(seed, **options))
        assert alone == batched.completion.text
        if "json_schema" in options:
            jsonschema.validate(json.loads(alone), options["json_schema"])
            assert batched.completion.finish_reason == "stop"


def test_a_regex_and_a_lark_grammar_hold_at_any_temperature(llm):
    sums = 'start: term ("+" term){1,2}\nterm: DIGIT | "(" DIGIT ")"\nDIGIT: /[0-9]/'
    for temperature in (0, 1, 1e5):
        options = {"temperature": temperature, "seed": 0}
        assert re.fullmatch(r"[0-9]{2}/(é|\n)", llm.generate("A", regex=r"\d{2}/(é|\n)", **options).text)
        text = llm.chat([{"role": "user", "content": "A"}], grammar=sums, top_k=40, **options).content
        assert re.fullmatch(r"(\d|\(\d\))(\+(\d|\(\d\))){1,2}", text)


@pytest.mark.parametrize("late", [(), (2, 3, 7)], ids=["in time", "late"])
def test_a_step_begins_before_its_mask_is_known_and_gives_the_same_tokens(llm, monkeypatch, late):
    options = {"regex": "([a-m][0-9]){6}", "temperature": 1, "seed": 3, "frequency_penalty": 1}
    with monkeypatch.context() as patch:
        patch.setattr(llm._engine, "_depth", 1)
        expected = [llm.generate([5], max_tokens=9, logit_bias=NEVER_END), llm.generate([6], **options)]

    begun, begin, has_mask, missed = [], llm._engine.runner.begin, grammar.Matcher.has_mask, Counter(late * 2)

    def arrives(matcher, count):
        missed[count] -= 1
        return missed[count] < 0 and has_mask(matcher, count)

    monkeypatch.setattr(grammar, "_PATIENCE_SECONDS", 60)
    monkeypatch.setattr(grammar.Matcher, "has_mask", arrives)
    monkeypatch.setattr(llm._engine.runner, "begin", lambda step: begun.append(step) or begin(step))
    streams = [llm.stream([5], max_tokens=9, logit_bias=NEVER_END), llm.stream([6], **options)]
    finish_together(llm._engine, streams)
    assert [stream.completion.tokens for stream in streams] == [reply.tokens for reply in expected]
    assert re.fullmatch(options["regex"], streams[1].completion.text) and len(begun) >= 9


def test_a_stream_may_be_dropped_while_its_sampler_is_held_back(llm, monkeypatch):
    monkeypatch.setattr(grammar, "_PATIENCE_SECONDS", 60)
    expected = llm.generate(PROMPT, max_tokens=4, logit_bias=NEVER_END).tokens
    stream = llm.stream(PROMPT, regex="a{20}")
    assert next(stream) == "a" and llm._engine._unsampled
    stream.close()
    assert llm.generate(PROMPT, max_tokens=4, logit_bias=NEVER_END).tokens == expected


def test_a_mask_that_takes_long_holds_up_no_other_request(monkeypatch):
    llm, released, mask_after = scripted_llm(["abc"]), threading.Event(), grammar.Matcher._mask_after
    slow = llm.stream("A", regex="abc")
    monkeypatch.setattr(grammar.Matcher, "_mask_after", lambda *given: released.wait() and mask_after(*given))
    assert next(slow) == "a"
    assert llm.generate("B").text == "abc"
    monkeypatch.setattr(grammar, "GRAMMAR_SECONDS", 0)
    with pytest.raises(rushlight.Error, match="regex needs more than the limit"):
        next(slow)
    released.set()


def nested(depth):
    return {"type": "array", "items": nested(depth - 1)} if depth else {}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"not": {"type": "null"}, "x-guidance": {"lenient": True}}}, '"not"'),
        ({"json_schema": {"oneOf": [{"type": "integer"}, {"type": "number"}]}}, "oneOf"),
        ({"json_schema": {"$ref": "#/$defs/absent"}}, "absent"),
        ({"json_schema": nested(65)}, "limit of 64 levels"),
        ({"json_schema": {"enum": list(range(30_000))}}, "limit of 100,000 characters"),
        ({"json_schema": {"properties": {str(i): {} for i in range(2000)}}}, "limit of 2,000 subschemas"),
        ({"json_schema": '{"type": "object"}'}, "must be a dict"),
        ({"regex": "a("}, "regex cannot be enforced.*unclosed group"),
        ({"regex": "a" * 10_001}, "limit of 10,000"),
        ({"regex": "\ud800"}, "regex must be made of"),
        ({"regex": "a", "grammar": "b"}, "choose one"),
        ({"grammar": "start: absent"}, "absent"),
        ({"grammar": "start: " + "(" * 9000}, "too deeply nested"),
        ({"logit_bias": {VOCABULARY: 1}}, "outside the vocabulary"),
        ({"logit_bias": {-1: 1}}, "token ids as its keys"),
        ({"logit_bias": {1: float("nan")}}, "from -100 to 100"),
        ({"logprobs": 21}, "from 0 to 20"),
        ({"presence_penalty": 2.5}, "from -2 to 2"),
    ],
)
def test_what_cannot_be_honoured_is_refused_at_once_by_name(llm, options, message):
    with pytest.raises(rushlight.Error, match=message) as caught:
        llm.stream(PROMPT, **options)
    assert caught.value.option in options


def test_long_chains_of_rules_and_references_do_not_overflow_the_stack(llm):
    rules = "".join(f"a{i}:a{i + 1}\n" for i in range(8000))
    assert llm.generate(PROMPT, grammar=f'start: a0\n{rules}a8000: "x"').text == "x"
    chain = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(1990)} | {"1990": {"type": "null"}}
    assert llm.generate(PROMPT, json_schema={"$ref": "#/$defs/0", "$defs": chain}).text == "null"
