"""The engine and the public interface, on a tiny random model."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rushlight
from rushlight.checkpoints.random_tensors import SHAPES
from rushlight.checkpoints.template import ChatTemplate
from rushlight.checkpoints.tensors import HEAD
from rushlight.llm import bench, decoder
from tests.support.checkpoints import VOCABULARY, random_tensors, write_checkpoint
from tests.support.cli import cli
from tests.support.interrupts import interrupt_submission
from tests.support.llama_export import export_llama

CONTEXT, CHUNK = 64, 8
PROMPT = list(range(10, 31))
SEEDED = {"temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.3, "seed": 3}


def load(folder, device, context=CONTEXT):
    return rushlight.LLM(folder, weights="f32", kv_cache="f32", context=context, device=device)


@pytest.fixture(scope="module")
def llm(tmp_path_factory, device):
    """It never stops by itself, prefills in short chunks, and runs ahead as it would on a GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder, "_SOFTWARE_CHUNK", CHUNK)
        patch.setattr(decoder, "_GPU_CHUNK", CHUNK)
        loaded = load(write_checkpoint(tmp_path_factory.mktemp("llm"), eos_token_id=None), device)
    loaded._engine._depth = 3
    with loaded:
        yield loaded


@pytest.fixture
def steps(llm, monkeypatch):
    """Each submitted step's position and token count."""
    recorded, submit = [], llm._engine.runner.submit

    def spy(step, **options):
        recorded.extend((segment.position, segment.length) for segment in step.segments)
        return submit(step, **options)

    monkeypatch.setattr(llm._engine.runner, "submit", spy)
    return recorded


def stepwise(llm, prompt, count, penalty=1.0):
    ids = list(prompt)
    for _ in range(count):
        scores = llm.logits(ids)
        scores[ids] = np.where(scores[ids] < 0, scores[ids] * penalty, scores[ids] / penalty)
        ids.append(int(scores.argmax()))
    return ids[len(prompt) :]


@pytest.mark.parametrize("penalty", [1.0, 0.5, 2.0])
def test_steps_fed_on_the_gpu_equal_steps_chosen_on_the_host(llm, penalty):
    completion = llm.generate(PROMPT, max_tokens=16, repetition_penalty=penalty)
    assert completion.tokens == stepwise(llm, PROMPT, 16, penalty)
    assert (completion.finish_reason, completion.prompt_tokens) == ("length", len(PROMPT))


def test_logits_do_not_depend_on_earlier_calls(llm):
    first = llm.logits(PROMPT)
    llm.generate([*PROMPT[:9], 5], max_tokens=5, **SEEDED)
    np.testing.assert_array_equal(llm.logits(np.array(PROMPT)), first)
    assert (first.shape, first.dtype) == ((VOCABULARY,), np.float32)


def test_a_second_turn_prefills_only_its_new_tokens(llm, steps):
    prompt = [99, *PROMPT]
    following = [*prompt, *llm.generate(prompt, max_tokens=4).tokens, 7, 8]
    steps.clear()
    completion = llm.generate(following, max_tokens=2)
    assert completion.cached_tokens == len(following) - 3
    tokens = completion.tokens
    assert steps == [(len(following) - 3, 3), (len(following), 1)]
    assert tokens == stepwise(llm, following, 2)


def test_steps_run_ahead_of_an_abandoned_stream_are_not_taken_for_cached(llm):
    stream = llm.stream(PROMPT)
    next(stream)
    following = [*PROMPT, *stream.completion.tokens, 7, 8, 9, 10]
    assert llm.generate(following, max_tokens=4).tokens == stepwise(llm, following, 4)


def test_generation_ends_when_the_cache_is_full_and_never_runs_past_it(llm, steps):
    completion = llm.generate([5] * (CONTEXT - 4), max_tokens=10)
    assert (len(completion.tokens), completion.finish_reason) == (5, "length")
    assert max(position + count for position, count in steps) == CONTEXT
    assert len(llm.generate([5] * CONTEXT).tokens) == 1
    for call in (llm.generate, llm.stream, llm.logits):
        with pytest.raises(rushlight.Error, match=f"{CONTEXT + 1} tokens.*cache is full.*{CONTEXT}"):
            call([5] * (CONTEXT + 1))


def test_a_warm_generation_creates_nothing(llm, device):
    llm.generate(PROMPT, max_tokens=8, **SEEDED)
    before = device.stats
    next(llm.stream(PROMPT[::-1], **SEEDED))
    llm.generate(PROMPT[3:], max_tokens=20, **SEEDED)
    after = device.stats
    assert (after.buffers_created, after.pipelines_created) == (
        before.buffers_created,
        before.pipelines_created,
    )


def test_a_seed_repeats_and_other_seeds_differ(llm):
    def drawn(**change):
        return tuple(llm.generate(PROMPT, max_tokens=12, **SEEDED | change).tokens)

    assert drawn() == drawn()
    assert len({drawn(), drawn(seed=-3), drawn(seed=None), drawn(seed=None)}) == 4
    assert drawn(top_k=1) == drawn(temperature=0) == drawn(temperature=1e-6)


def test_interleaved_streams_and_threads_each_get_their_solo_answer(llm):
    prompts = ["Once upon", "Twice upon", "Thrice upon", "Never"]

    def streamed(prompt):
        return "".join(llm.stream(prompt, max_tokens=10, **SEEDED))

    solo = [llm.generate(prompt, max_tokens=10, **SEEDED) for prompt in prompts]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(streamed, prompts)) == [completion.text for completion in solo]
    streams = [llm.stream(prompt, max_tokens=10, **SEEDED) for prompt in prompts[:2]]
    for _ in range(11):
        for stream in streams:
            next(stream, None)
    assert [stream.completion for stream in streams] == solo[:2]


def test_a_stream_abandoned_in_one_thread_does_not_block_another(llm):
    expected = llm.generate(PROMPT, max_tokens=3)
    abandoned = llm.stream("Once")
    next(abandoned)
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(llm.generate, PROMPT, max_tokens=3).result(timeout=60) == expected
    abandoned.close()
    assert (list(abandoned), abandoned.completion.finish_reason) == ([], None)


def test_ctrl_c_in_a_step_harms_no_later_call(llm, monkeypatch):
    expected = llm.generate(PROMPT, max_tokens=6)

    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(llm._engine.runner.executable, "collect", interrupt)
        llm.generate([*PROMPT[:15], 3, 4, 5])
    assert llm.generate(PROMPT, max_tokens=6) == expected


def test_a_stop_string_ends_the_text_before_it(llm):
    text = llm.generate("Once", max_tokens=40).text
    stop = next(text[i : i + 2] for i in range(1, len(text)) if text[i : i + 2].isascii())
    completion = llm.generate("Once", max_tokens=40, stop=["absent", stop])
    assert (completion.text, completion.finish_reason) == (text[: text.index(stop)], "stop")


def test_a_stop_string_may_name_a_special_token(tmp_path, device):
    tensors = random_tensors()
    tensors[HEAD][:] = 0  # Every token ties, so the first is chosen: <pad>.
    with load(write_checkpoint(tmp_path, tensors=tensors), device) as padding:
        assert padding.generate("Hi", max_tokens=2, stop="<turn>").tokens == [0, 0]
        completion = padding.generate("Hi", max_tokens=2, stop="<pad>")
        assert (completion.tokens, completion.finish_reason) == ([], "stop")


def test_variables_reach_the_chat_template(llm, monkeypatch):
    template = ChatTemplate("{{ messages[0].content }}{{ 'abc' if enable_thinking is false }}", {})
    monkeypatch.setattr(llm._source.tokenizer, "template", template)
    messages, quiet = [{"role": "user", "content": "Hi"}], {"enable_thinking": False}
    assert llm.chat(messages, max_tokens=0).prompt_tokens == 2
    assert llm.chat(messages, max_tokens=0, chat_template_kwargs=quiet).prompt_tokens == 5
    assert llm.stream(messages, chat_template_kwargs=quiet).completion.prompt_tokens == 5
    for given, variables in ((messages, {"messages": []}), (messages, "quiet"), ("Hi", quiet)):
        with pytest.raises(rushlight.Error, match="chat_template_kwargs"):
            llm.stream(given, chat_template_kwargs=variables)


def test_ctrl_c_between_a_steps_submissions_harms_no_later_call(llm, monkeypatch):
    expected, gpu = llm.generate(PROMPT, max_tokens=6), llm._engine.runner.executable.gpu
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(gpu, "flops_per_submission", 0)
        interrupt_submission(patch, gpu, 3)
        llm.generate([*PROMPT[:15], 3, 4, 5])
    assert llm.generate(PROMPT, max_tokens=6) == expected


def test_the_models_own_stop_ids_and_defaults_apply_until_overridden(llm, tmp_path, device):
    own = {"temperature": 2.0, "top_k": 9, "repetition_penalty": 1.2}
    drawn = llm.generate(PROMPT, max_tokens=5, seed=1, **own).tokens
    generation = {"do_sample": True, "eos_token_id": [2, drawn[3]], "max_new_tokens": 6, **own}
    with load(write_checkpoint(tmp_path, generation=generation), device) as opinionated:
        completion = opinionated.generate(PROMPT, seed=1)
        assert (completion.tokens, completion.finish_reason) == (drawn[: drawn.index(drawn[3])], "stop")
        greedy = opinionated.generate(PROMPT[:4], temperature=0, repetition_penalty=1)
        assert greedy.tokens == stepwise(llm, PROMPT[:4], 6)


def test_no_tokens_asked_for_means_no_work(llm, steps):
    assert (llm.generate(PROMPT, max_tokens=0).finish_reason, steps) == ("length", [])


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        ([], {}, "empty"),
        ([VOCABULARY], {}, "outside the model's vocabulary"),
        ([-1], {}, "outside the model's vocabulary"),
        ([1.5], {}, "token ids"),
        ("\ud800", {}, "Unicode"),
        ([{"role": "user"}], {}, "message 0"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_p": 1.5}, "top_p"),
        ("a", {"top_k": 2.5}, "top_k"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"stop": [""]}, "stop"),
        ("a", {"temprature": 1}, "no option temprature"),
    ],
)
def test_bad_arguments_are_refused_before_the_first_piece(llm, prompt, options, message):
    with pytest.raises(rushlight.Error, match=message):
        llm.stream(prompt, **options)


def test_logits_that_overflow_raise_and_ids_need_no_tokenizer(tmp_path, device):
    tensors = random_tensors()
    tensors[HEAD] *= 1e30
    tensors["model.norm.weight"] *= 1e30
    with load(write_checkpoint(tmp_path, tensors=tensors, tokenizer=False), device) as broken:
        for call in (broken.logits, broken.generate, lambda ids: broken.generate(ids, temperature=1)):
            with pytest.raises(rushlight.Error, match="NaN or infinite"):
                call([1, 2])
        with pytest.raises(rushlight.Error, match="needs a tokenizer"):
            broken.generate("Hi")
    with pytest.raises(rushlight.Error, match="closed"):
        broken.generate([1])


@pytest.mark.slow
def test_a_pte_generates_in_chunks_within_its_exported_context(device):
    export = export_llama()
    call = export.calls[0]
    with rushlight.LLM(export.path, kv_cache="f32", device=device) as llm:
        np.testing.assert_allclose(llm.logits(call.tokens[0]), call.expected[0], atol=1e-4)
        assert llm.generate(PROMPT, max_tokens=4).tokens == stepwise(llm, PROMPT, 4)
        assert llm.generate(PROMPT).tokens[-1:] == stepwise(llm, PROMPT, 12)[-1:]
        assert (llm.context, llm._source.defaults.stop_ids) == (32, {2})
    with pytest.raises(rushlight.Error, match="exported with a context of 32"):
        rushlight.LLM(export.path, context=33, device=device)


@pytest.mark.parametrize("family", ["tiny-llama", "tiny-qwen3"])
def test_a_decode_step_takes_five_dispatches_a_layer(family, gpu_kernels):
    engine = bench.open_engine(family, context=16, device=gpu_kernels)
    bench.generate(engine, [[1]], 2)
    assert len(engine.last_run.dispatches) <= 5 * SHAPES[family]["num_hidden_layers"] + 6, engine.last_run


def test_bench_reports_each_rate_asked_for():
    outcome = cli("bench", "tiny-llama", "--prefill", 4, "--decode", 2, "--tokens", 2, "--repeats", 1)
    assert [line[:18].strip() for line in outcome.out.splitlines()[1:]] == ["prefill of 4", "decode at 2"]
