"""Recurrent states and window rings cannot go back to any token, as a full KV cache can.

Whatever ran before, a reply must be the one that Transformers gives afresh.
"""

from contextlib import closing

import pytest

from rushlight.llm import decoder
from rushlight.llm.scheduler import Sequence
from tests.support.families import PROMPT, TinyModel
from tests.support.hybrids import LFM2, QWEN3_5

WINDOWS = {"model_type": "qwen3", "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
CHUNK = 20


class Rig:
    def __init__(self, model, llm):
        self.model, self.llm, self.computed = model, llm, 0
        submit = llm._engine.runner.submit

        def counted(step, **options):
            self.computed += len(step.tokens)
            return submit(step, **options)

        llm._engine.runner.submit = counted

    def assert_fresh(self, prompt, tokens):
        assert tokens == self.model.logits(prompt + tokens)[len(prompt) - 1 : -1].argmax(1).tolist() != []

    def reply(self, prompt, count=6, **options):
        self.computed = 0
        reply = self.llm.generate(prompt, max_tokens=count, **options)
        self.assert_fresh(prompt, reply.tokens)
        return reply


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((QWEN3_5, "device"), id="delta"),
        pytest.param((WINDOWS, "device"), id="window"),
        pytest.param((QWEN3_5, "gpu_kernels"), id="delta-gpu", marks=pytest.mark.slow),
        pytest.param((LFM2, "device"), id="convolution", marks=pytest.mark.heavy),
    ],
)
def rig(request, tmp_path_factory):
    """It prefills in short chunks, and runs ahead of the host as it would on a GPU."""
    config, kernels = request.param
    model = TinyModel(tmp_path_factory.mktemp("state"), config)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoder, "_SOFTWARE_CHUNK", CHUNK)
        patch.setattr(decoder, "_GPU_CHUNK", CHUNK)
        llm = model.load(request.getfixturevalue(kernels), parallel=3)
    llm._engine._depth = 3
    assert llm._engine.layout.snapshots or llm._engine.layout.rewind
    with llm:
        yield Rig(model, llm)


def test_a_second_turn_computes_only_its_new_tokens(rig):
    first = PROMPT[:45]
    second = first + rig.reply(first).tokens + PROMPT[100:110]
    # The reply's last token was sampled, and never read.
    assert (rig.reply(second, 1).cached_tokens, rig.computed) == (50, 11)


def test_so_it_does_after_steps_ran_past_a_stop_token(rig):
    first = PROMPT[1:46]
    tokens = rig.reply(first, 12).tokens
    stop = next(at for at in range(3, 9) if tokens[at] not in tokens[:at])
    sequence = Sequence(list(first), 100, stop_ids=frozenset([tokens[stop]]))
    assert list(rig.llm._engine.generate(sequence)) == tokens[: stop + 1]
    assert rig.reply(first + tokens[:stop] + PROMPT[100:110]).cached_tokens == len(first) + stop


def test_a_turn_that_rewords_the_end_of_the_last_prompt_keeps_the_rest(rig):
    """Qwen3.5's template drops an earlier turn's thinking."""
    first = PROMPT[2:47]
    rig.reply(first, 10)
    assert rig.reply(first[:-3] + PROMPT[100:110]).cached_tokens >= len(first) - 8


@pytest.mark.parametrize("shared", [1, 10, 37, 44, 45, 48])
def test_a_branch_gives_a_fresh_runs_answer(rig, shared):
    first = PROMPT[3:48]
    rig.reply((first + rig.reply(first).tokens)[:shared] + PROMPT[100:104], 3)


def test_so_does_a_prompt_after_an_abandoned_stream(rig):
    first = PROMPT[4:30]
    with closing(rig.llm.stream(first, max_tokens=40)) as stream:
        while len(stream.completion.tokens) < 4:
            next(stream)
    rig.reply(first + stream.completion.tokens + PROMPT[100:104])
    rig.reply(first)


def test_so_does_a_prompt_after_a_stop_string(rig):
    first = PROMPT[5:30]
    whole = rig.reply(first, 20)
    stopped = rig.reply(first, 20, stop=next(letter for letter in whole.text[3:] if letter.isascii()))
    assert stopped.finish_reason == "stop"
    rig.reply(first + stopped.tokens[:-1] + PROMPT[100:104])


def test_so_does_each_of_a_batch_with_more_prompts_than_lanes(rig):
    prompts = [PROMPT[6:stop] for stop in (7, 40, 16, 40, 60, 8, 25)]
    for prompt, reply in zip(prompts, rig.llm.batch(prompts, max_tokens=5), strict=True):
        rig.assert_fresh(prompt, reply.tokens)
