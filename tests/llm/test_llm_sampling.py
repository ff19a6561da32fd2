"""The kernels that choose a token, against the exact distribution and the primitive's NumPy meaning."""

from collections import Counter

import numpy as np
import pytest

import rushlight
from rushlight import ir
from rushlight.api.model import Model
from rushlight.core.batch import Settings
from rushlight.core.dtypes import DType
from rushlight.ir.sampling import Sample
from rushlight.llm.sampling import Sampling
from tests.support.checkpoints import write_checkpoint
from tests.support.graphs import dim

# Temperature, top-k, top-p and min-p.
SETTINGS = [
    (1.0, 0, 1.0, 0.0),
    (0.7, 40, 1.0, 0.0),
    (1.0, 0, 0.5, 0.0),
    (2.0, 0, 0.95, 0.0),
    (1.3, 1500, 0.8, 0.0),
    (1.5, 0, 1.0, 0.1),
    (1000.0, 2, 1.0, 0.0),
    (0.01, 5, 0.9, 0.05),
    (1.0, 0, 1e-9, 0.0),
]
SIZE = 5003


def operands(scores, settings):
    """The row is given twice: to be taken greedily, and to be drawn from."""
    temperature, top_k, top_p, min_p, *seeds = settings
    drawn = Settings(1.0, temperature, top_k, top_p, min_p, 1, *seeds, position=len(scores))
    greedy = Sampling().settings((0, 0), 0)
    return [np.array([scores] * 2, np.float32), np.array([greedy, drawn], np.float32)]


def chooser(device, size):
    def build(trace):
        rows = dim("rows", 2)
        inputs = trace.input((rows, size), DType.F32), trace.input((rows, len(Settings._fields)), DType.F32)
        return trace.finish([Sample(rows - 1)(*inputs)])

    executable = Model({"forward": ir.trace(build)}).load(device._gpu)

    def choose(scores, settings):
        inputs, results = operands(scores, settings), []
        for count in (1, 2):  # Alone, the greedy row takes the other route.
            executable.poison_scratch()
            results += executable.submit("forward", [x[:count] for x in inputs]).result()[0].tolist()
        assert results[0] == results[1]
        return tuple(results[1:])

    return choose


@pytest.fixture(scope="module", params=["device", "gpu_kernels"])
def choose(request):
    return chooser(request.getfixturevalue(request.param), SIZE)


def check_draws(choose, size, settings, draws):
    generator = np.random.default_rng(0)
    for draw in range(draws):
        scores = generator.normal(-4, (0.1, 1, 3)[draw % 3], size).astype(np.float32)
        scores[generator.integers(size, size=size // 10)] = -np.inf
        given = scores, [*settings, *generator.integers(1 << 24, size=2)]
        expected = Sample(1).evaluate(int, *(x.astype(np.float64) for x in operands(*given)))
        assert choose(*given) == tuple(expected)


@pytest.mark.parametrize("settings", SETTINGS)
def test_each_draw_is_the_references(choose, settings):
    check_draws(choose, SIZE, settings, draws=12)


@pytest.mark.slow
@pytest.mark.parametrize("size", [1, 151936])
def test_the_smallest_and_a_large_vocabulary(size, gpu_kernels):
    check_draws(chooser(gpu_kernels, size), size, (1.0, 100000, 0.9, 0.0), draws=3)


def test_a_cut_falls_exactly_between_close_neighbours(choose):
    scores = np.full(SIZE, -20.0)
    scores[[4000, 7, 2500, 1024]] = 1 - 1e-4 * np.arange(4)
    for top_k, top_p in ((3, 1.0), (0, 0.74), (4, 0.51)):
        drawn = {choose(scores, [1, top_k, top_p, 0, seed, 0])[1] for seed in range(30)}
        assert drawn == {4000, 7, 2500}


def test_equal_scores_give_the_first_greedily_and_all_survive_a_cut(choose):
    greedy, drawn = zip(*(choose(np.ones(SIZE), [1, 2, 0.5, 0, 0, seed]) for seed in range(8)), strict=True)
    assert (set(greedy), len(set(drawn))) == ({0}, 8)


@pytest.mark.parametrize(("rest", "value"), [(0, np.nan), (0, np.inf), (-np.inf, -np.inf)])
def test_scores_that_are_not_numbers_give_no_token(choose, rest, value):
    scores = np.full(SIZE, rest, np.float32)
    scores[3000] = value
    assert choose(scores, [1, 40, 0.9, 0, 1, 2]) == (-1, -1)


@pytest.fixture(scope="module")
def llm(tmp_path_factory, device):
    folder = write_checkpoint(tmp_path_factory.mktemp("llm"), num_hidden_layers=1, eos_token_id=None)
    with rushlight.LLM(folder, weights="f32", kv_cache="f32", context=32, device=device) as loaded:
        yield loaded


def test_the_draws_of_one_generation_are_independent(llm):
    """At this temperature all tokens are alike, so noise that repeated would repeat a token."""
    tokens = llm.generate([1], temperature=1e5, seed=0).tokens
    assert len(set(tokens)) > 0.8 * len(tokens) > 20


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.6},
        {"temperature": 1.4, "top_k": 30, "top_p": 0.8, "repetition_penalty": 1.5},
        {"temperature": 0.8, "min_p": 0.2},
    ],
)
def test_frequencies_fit_the_distribution_that_transformers_would_draw_from(llm, options):
    import torch
    import transformers

    processors = {
        "repetition_penalty": transformers.RepetitionPenaltyLogitsProcessor,
        "temperature": transformers.TemperatureLogitsWarper,
        "top_k": transformers.TopKLogitsWarper,
        "top_p": transformers.TopPLogitsWarper,
        "min_p": transformers.MinPLogitsWarper,
    }
    prompt, draws = list(range(0, 240, 8)), 800
    scores = torch.tensor(llm.logits(prompt))[None]
    for name in filter(options.__contains__, processors):
        scores = processors[name](options[name])(torch.tensor([prompt]), scores)
    expected = draws * scores[0].double().softmax(0).numpy()

    drawn = Counter(
        llm.generate(prompt, max_tokens=1, seed=seed, **options).tokens[0] for seed in range(draws)
    )
    counts = np.array([drawn[token] for token in range(len(expected))])
    assert not counts[expected == 0].any()
    common = expected >= 5
    counts, expected = (np.append(x[common], x[~common].sum()) for x in (counts, expected))
    counts, expected = counts[expected > 0], expected[expected > 0]
    chi_squared = ((counts - expected) ** 2 / expected).sum()
    p_value = torch.special.gammaincc(torch.tensor((len(counts) - 1) / 2), torch.tensor(chi_squared / 2))
    assert len(counts) > 5
    assert p_value > 0.001
