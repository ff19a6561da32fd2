"""Many sequences in one step, on a tiny random model."""

import math
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import rushlight
from rushlight.checkpoints.tensors import EMBEDDING
from rushlight.llm import decoder, engine
from rushlight.llm.scheduler import Sequence
from tests.support.checkpoints import VOCABULARY, random_tensors, write_checkpoint

CONTEXT = 96
SETTINGS = [
    {},
    {"repetition_penalty": 1.6},
    {"temperature": 1.2, "top_p": 0.9, "seed": 1},
    {"temperature": 0.8, "top_k": 20, "repetition_penalty": 1.3, "seed": 2},
]


def load(folder, device, **options):
    """It prefills in short chunks, and runs ahead as it would on a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder, "_SOFTWARE_CHUNK", 16)
        patch.setattr(decoder, "_GPU_CHUNK", 16)
        llm = rushlight.LLM(
            folder, device=device, **{"weights": "f32", "kv_cache": "f32", "context": CONTEXT} | options
        )
    llm._engine._depth = 3
    return llm


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("llm"), eos_token_id=None)


@pytest.fixture(scope="module")
def llm(folder, device):
    with load(folder, device) as loaded:
        yield loaded


def mixed_requests():
    chance = random.Random(0)
    opening = chance.choices(range(VOCABULARY), k=20)
    prompts = [
        opening[: chance.choice([0, 7, 20])] + chance.choices(range(VOCABULARY), k=chance.choice([1, 5, 40]))
        for _ in range(32)
    ]
    return [
        (prompt, {"max_tokens": chance.choice([2, 9, 30])} | chance.choice(SETTINGS)) for prompt in prompts
    ]


def check_thirty_two(llm, alone, monkeypatch):
    requests, widths, preempted = mixed_requests(), [], []
    monkeypatch.setattr(engine, "_REPEAT_SECONDS", 0)
    solo = [alone.generate(prompt, **options).tokens for prompt, options in requests]
    monkeypatch.setattr(engine, "_REPEAT_SECONDS", math.inf)
    submit, preempt = llm._engine.runner.submit, llm._engine._scheduler._preempt
    monkeypatch.setattr(
        llm._engine.runner, "submit", lambda step, **how: widths.append(len(step.runs)) or submit(step, **how)
    )
    monkeypatch.setattr(llm._engine._scheduler, "_preempt", lambda run: preempted.append(run) or preempt(run))

    def read(number):
        stream = llm.stream(requests[number][0], **requests[number][1])
        if number % 5:
            list(stream)
        else:
            next(stream, None)
            number % 10 and stream.close()  # The others are only left unread.
        return stream

    with ThreadPoolExecutor(32) as pool:
        streams = list(pool.map(read, range(32)))
    for number, (stream, expected) in enumerate(zip(streams, solo, strict=True)):
        tokens = stream.completion.tokens
        assert tokens == (expected if number % 5 else expected[: len(tokens)])
    assert max(widths) > 2
    assert preempted
    for number in range(0, 32, 10):  # A stream that was left can still be read to its end.
        list(streams[number])
        assert streams[number].completion.tokens == solo[number]


def test_thirty_two_requests_in_a_small_cache_each_get_their_solo_answer(llm, folder, device, monkeypatch):
    with load(folder, device, parallel=1) as alone:
        check_thirty_two(llm, alone, monkeypatch)


@pytest.mark.slow
def test_so_they_do_with_a_gpus_kernels_and_windows(tmp_path, gpu_kernels, monkeypatch):
    windows = {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
    folder = write_checkpoint(tmp_path, eos_token_id=None, **windows)
    with load(folder, gpu_kernels, parallel=4) as llm, load(folder, gpu_kernels, parallel=5) as whole:
        assert (llm._engine.layout.rewind, whole._engine.layout.rewind) == (16, None)
        check_thirty_two(llm, whole, monkeypatch)


@pytest.mark.parametrize("window", [None, 6])
def test_steps_that_share_a_submission_give_the_same_tokens(tmp_path, device, monkeypatch, window):
    windows = {"model_type": "mistral", "sliding_window": window} if window else {}
    folder, prompts = write_checkpoint(tmp_path, eos_token_id=None, **windows), [[1, 2, 3], [4] * 20, [5]]
    with load(folder, device, context=256, parallel=3) as llm:
        answers, submissions = [], []
        for seconds in (0, math.inf):
            monkeypatch.setattr(engine, "_REPEAT_SECONDS", seconds)
            before = device.stats.submissions
            answers.append(
                [[x.tokens for x in llm.batch(prompts, max_tokens=50, **each)] for each in SETTINGS]
            )
            submissions.append(device.stats.submissions - before)
    assert answers[0] == answers[1]
    assert submissions[1] < submissions[0] / 2


@pytest.mark.parametrize("window", [None, 70])
def test_sharing_a_submission_changes_no_rounding(tmp_path, gpu_kernels, monkeypatch, window):
    """The clock decides which steps share one, and a seed must give the same reply whatever it says."""
    windows = {"model_type": "mistral", "sliding_window": window} if window else {}
    # Attention then splits its keys, and so sums in another order, from the 65th on.
    tuning = (("whole_head_elements", 64 * 16), ("split_head_threads", 16))
    monkeypatch.setattr(gpu_kernels._gpu, "profile", replace(gpu_kernels._gpu.profile, tuning=tuning))
    folder = write_checkpoint(tmp_path, eos_token_id=None, **windows)

    def logits_after_decoding(seconds):
        monkeypatch.setattr(engine, "_REPEAT_SECONDS", seconds)
        with load(folder, gpu_kernels, context=256, parallel=1) as llm:
            for length in (50, 51):
                list(llm._engine.generate(reply := Sequence([length, *range(1, length)], 70)))
                list(llm._engine.generate(sequel := Sequence(reply.tokens, 71, wants_logits=True)))
                assert sequel.cached_tokens == 69
                yield sequel.logits

    np.testing.assert_array_equal(list(logits_after_decoding(0)), list(logits_after_decoding(math.inf)))


def test_a_batch_takes_every_kind_of_prompt_and_keeps_their_order(llm):
    messages, options = [{"role": "user", "content": "Hi"}], {"max_tokens": 6, **SETTINGS[3]}
    prompts = [f"Prompt {number}" * (1 + number % 3) for number in range(40)]
    expected = [llm.chat(messages, **options), *(llm.generate(p, **options) for p in ([1, 2, 3], *prompts))]
    assert llm.batch([messages, np.array([1, 2, 3]), *prompts], **options) == expected
    assert llm.batch([]) == []


@pytest.mark.parametrize(
    ("requests", "message"),
    [
        ("a prompt", "list of prompts"),
        ([{"role": "user", "content": "Hi"}], "list of prompts"),
        (["fine", [5] * (CONTEXT + 1)], "request 1 of the batch.*too long"),
        ([1, 2], "request 0"),
    ],
)
def test_a_bad_batch_is_refused_before_any_work(llm, device, requests, message):
    before = device.stats.submissions
    with pytest.raises(rushlight.Error, match=message):
        llm.batch(requests)
    assert device.stats.submissions == before


def test_a_cached_prefix_is_shared_and_survives_other_requests(llm):
    system = list(range(100, 140))
    replies = llm.batch([[*system, number] for number in range(4)], max_tokens=3)
    assert [reply.cached_tokens for reply in replies] == [0, 40, 40, 40]
    llm.generate([7] * 20, max_tokens=3)
    assert llm.generate([*system[:33], 9], max_tokens=1).cached_tokens == 33


def test_one_sequences_nan_harms_no_other(tmp_path, device):
    tensors = random_tensors()
    tensors["model.layers.0.input_layernorm.weight"][0] = 1e7  # Only token 9 has this channel.
    tensors[EMBEDDING][:, 0] = np.arange(VOCABULARY) == 9
    with load(write_checkpoint(tmp_path, tensors=tensors), device, kv_cache="f16") as llm:
        expected = llm.generate([1, 2, 3], max_tokens=8).tokens
        sound, spoilt = llm.stream([1, 2, 3], max_tokens=8), llm.stream([1, 2, 9, 3], max_tokens=8)
        next(sound)
        with pytest.raises(rushlight.Error, match='kv_cache="f32"'):
            next(spoilt)
        list(sound)
        assert sound.completion.tokens == expected


def test_a_lone_user_pays_for_no_second_cache(folder, device):
    def memory(**options):
        before = device.stats.live_bytes
        with rushlight.LLM(folder, context=8192, device=device, **options):
            return device.stats.live_bytes - before

    cache = 8192 * 2 * 2 * 2 * 16 * 2
    assert memory() - memory(parallel=1) < cache / 4


@pytest.mark.parametrize("parallel", [0, 257, 1.5, True])
def test_parallel_is_checked(folder, parallel):
    with pytest.raises(rushlight.Error, match="parallel must be an integer from 1 to 256"):
        rushlight.LLM(folder, parallel=parallel)
