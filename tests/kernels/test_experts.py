"""Routing and the experts' products, on every route, against a loop over tokens in PyTorch."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rushlight import ir, nn
from rushlight.ir import weights
from rushlight.ir.experts import GroupedLinear
from rushlight.ir.reference import computed
from tests.support.graphs import Loaded, dim, graph_of, has_tensor_cores, open_device, randn, weight

EXPERTS, TOP_K, HIDDEN, INNER = 5, 2, 96, 64


def mixture(kind, most, *, paired=False, hidden=HIDDEN):
    """A graph of the tokens and their scores, and the same in PyTorch."""
    gate, up = (weight(kind, EXPERTS * INNER, hidden, seed=seed) for seed in (1, 2))
    down, bias = weight("int8", EXPERTS * hidden, INNER), randn(EXPERTS, hidden)
    both = weights.stack([gate, up])

    def layer(x, scores):
        routing = nn.route(scores, TOP_K)
        inner = GroupedLinear(range(EXPERTS), True, paired)(routing.dispatch(x), both, routing.groups)
        y = GroupedLinear(range(EXPERTS))(inner, down, routing.groups)
        return routing.combine(y + ir.take(ir.constant(bias), routing.experts, checked=False))

    first, last = (torch.tensor(np.float64(computed(w))) for w in (both, down))
    halves = (
        first.view(EXPERTS, 2, INNER, hidden)
        if paired
        else first.view(2, EXPERTS, INNER, hidden).swapaxes(0, 1)
    )

    def eager(x, scores):
        result = torch.zeros(x.shape, dtype=torch.float64)
        best, chosen = torch.tensor(scores).double().topk(TOP_K)
        for token, row in enumerate(torch.tensor(x).double()):
            for share, expert in zip(best[token].softmax(0), chosen[token], strict=True):
                opened, lifted = halves[expert] @ row
                y = last.view(EXPERTS, hidden, INNER)[expert] @ (torch.nn.functional.silu(opened) * lifted)
                result[token] += share * (y + torch.tensor(bias[expert]))
        return result.numpy()

    tokens = dim("tokens", most)
    return graph_of(layer, (tokens, hidden), (tokens, EXPERTS)), eager


def routes_of(device, kind, counts, tolerance=2e-5, **options):
    """One expert is never chosen and another nearly always, so groups are empty, short and long."""
    graph, eager = mixture(kind, max(counts), **options)
    loaded, routes = Loaded(graph, device, rounds_activations=True), []
    for count in counts:
        x = randn(count, options.get("hidden", HIDDEN))
        scores = randn(count, EXPERTS) + np.float32([0, -50, 0, 2, 0])
        loaded.executable.poison_scratch()
        call, expected = loaded.executable.submit("forward", [x, scores]), eager(x, scores)
        for got in (call.result()[0], loaded.interpret(x, scores)[0]):
            np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * abs(expected).max())
        routes.append([dispatch.route for dispatch in call.run.dispatches])
    return routes


def test_on_a_software_adapter():
    many, one = routes_of(open_device("cpu"), "f32", [23, 1], paired=True)
    assert many[:4] == ["route_tokens", "route_tokens", "f32_gemm", "int8_gemm"]
    assert one[:3] == ["route_one_token", "f32_gemv", "int8_gemv"]


def test_with_a_gpus_kernels():
    tiles, few, two, one = routes_of(open_device("gpu"), "int4", [300, 11, 2, 1])
    assert (tiles[2], few[2], two[2], one[1]) == (
        "int4_gemm_32x32",
        "int4_few_rows",
        "int4_gemv",
        "int4_gemv",
    )
    assert len(one) == 4


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["Q5_K", "MXFP4", "f16"])
def test_within_a_browsers_limits(kind):
    routes = routes_of(open_device("gpu", "baseline"), kind, [70, 5, 1], paired=True, hidden=256)
    assert [next(r for r in taken if r.startswith(kind.lower())) for taken in routes] == [
        f"{kind.lower()}_{route}" for route in ("gemm_32x32", "few_rows", "gemv")
    ]


@pytest.mark.slow
def test_in_integers():
    [taken] = routes_of(open_device("integer"), "int4", [150], tolerance=2e-2)
    assert taken[2] == "int4_integer_gemm_64x64"


@pytest.mark.skipif(not has_tensor_cores(), reason="the adapter has no subgroup matrices")
def test_on_tensor_cores():
    routes = routes_of(open_device("tensor"), "Q4_K", [8200, 70], tolerance=3e-3, hidden=256)
    assert [taken[2] for taken in routes] == ["q4_k_tensor_gemm_128x128", "q4_k_tensor_gemm_32x64"]


@pytest.mark.parametrize("paired", [False, True])
def test_experts_beyond_the_binding_limit_are_split(paired, monkeypatch):
    device = open_device("cpu")
    monkeypatch.setattr(device._gpu, "profile", replace(device._gpu.profile, binding_bytes=110_000))
    [taken] = routes_of(device, "f32", [9], paired=paired)
    assert taken.count("f32_gemm") == 3


@pytest.mark.parametrize("renormalize", [False, True])
def test_routing_among_many_experts_with_ties(renormalize):
    def choices(scores):
        routing = nn.route(scores, 10, renormalize=renormalize)
        return [routing.weights, routing.chosen, ir.take(routing.tokens, routing.rows), routing.experts]

    loaded = Loaded(graph_of(choices, (dim("tokens", 20), 300)), open_device("cpu"))
    for count in (20, 1):
        scores = np.round(randn(count, 300) * 2)
        shares, chosen, tokens, experts = loaded.executable.submit("forward", [scores]).result()
        best, expected = (x[:, :10] for x in torch.tensor(scores).sort(descending=True, stable=True))
        wanted = best.softmax(1) if renormalize else torch.tensor(scores).softmax(1).gather(1, expected)
        np.testing.assert_allclose(shares, wanted, rtol=1e-5)
        assert chosen.tolist() == expected.tolist()
        assert tokens.tolist() == [[token] * 10 for token in range(count)]
        assert experts.tolist() == sorted(expected.flatten().tolist())


def test_a_nan_score_spoils_its_own_token_alone():
    graph, eager = mixture("f32", 4)
    x, scores = randn(4, HIDDEN), randn(4, EXPERTS)
    expected = eager(x, scores)
    scores[2] = np.nan
    [got] = Loaded(graph, open_device("cpu")).executable.submit("forward", [x, scores]).result()
    assert np.isnan(got[2]).all()
    np.testing.assert_allclose(got[[0, 1, 3]], expected[[0, 1, 3]], atol=1e-4)
