"""`torch.compile(model, backend="rushlight")`, against eager PyTorch."""

import copy
import gc
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional

import rushlight
from rushlight.api.program import Method

assert_close = partial(torch.testing.assert_close, atol=1e-4, rtol=1e-4)


@pytest.fixture
def compiled(device):
    torch.manual_seed(0)
    yield partial(torch.compile, backend="rushlight", options={"device": device})
    torch.compiler.reset()


@pytest.fixture
def ran(monkeypatch):
    """The methods that calls reach, in order."""
    methods, execute = [], Method.execute
    monkeypatch.setattr(Method, "execute", lambda self, inputs: methods.append(self) or execute(self, inputs))
    return methods


@torch.no_grad()
def test_graph_breaks_and_new_shapes(compiled, ran):
    layer = nn.Linear(4, 6)

    def model(x, shift):
        y = layer(x).relu()
        y = -y if y.sum() > 6 else y / x.shape[0]
        return y.flatten()[1:] + shift, x.shape[0] * 2

    fast = compiled(model)
    for rows, shift in ((2, 1), (3, 2), (4, 70), (40, 0), (1, 5), (100, -3)):
        x, before = torch.randn(rows, 4), len(ran)
        assert_close(fast(x, shift), model(x, shift))
        assert len(ran) == before + 2


@torch.no_grad()
def test_one_element_written_through_data_is_seen(compiled):
    model, x = nn.Linear(40, 8), torch.randn(2, 40)
    fast = compiled(model)
    fast(x)
    model.weight.data[3, 8] = 9
    assert_close(fast(x), model(x))


@torch.no_grad()
def test_contents_are_hashed_only_for_a_caller_that_checks_them(compiled, device, monkeypatch):
    model, x = nn.Linear(40, 8), torch.randn(2, 40)
    with monkeypatch.context() as patch:
        patch.delattr("rushlight.frontends.dynamo.weights._digest")
        trusting = compiled(lambda x: model(x), options={"device": device, "check_contents": False})
        assert_close(trusting(x), model(x))
    model.weight.data[3, 8] = 9
    assert_close(compiled(lambda x: -model(x))(x), -model(x))


@torch.no_grad()
def test_weights_that_change_afterwards_are_seen(compiled, ran):
    model, x = nn.Sequential(nn.Linear(40, 8), nn.BatchNorm1d(8)).eval(), torch.randn(2, 40)
    fast, layer = compiled(model), model[0]
    changes = [
        lambda: layer.weight[3, 7].add_(5),
        lambda: layer.weight.data.mul_(2),
        lambda: setattr(layer.weight, "data", torch.randn(8, 40)),
        lambda: setattr(layer, "bias", nn.Parameter(torch.randn(8))),
        lambda: model[1].running_mean.fill_(3),
        lambda: layer.load_state_dict(nn.Linear(40, 8).state_dict()),
    ]
    for change in [lambda: None, *changes]:
        change()
        for _ in range(2):
            assert_close(fast(x), model(x))
        assert ran[-1] is ran[-2]
    layer.weight.neg_()  # By now it is an input, so this needs no new program.
    assert_close(fast(x), model(x))
    assert ran[-1] is ran[-2]


@torch.no_grad()
def test_graphs_share_a_weight_and_free_it_with_its_module(compiled):
    with rushlight.Device() as device:
        call = compiled(lambda layer, x: layer(x), options={"device": device})
        layers, size = [nn.Linear(256, 256) for _ in range(2)], 4 * 256 * 256
        for x in (torch.randn(1, 256), torch.randn(3, 256)):
            for index in range(2):
                assert_close(call(layers[index], x), layers[index](x))
        assert device.stats.live_bytes // size == 2
        torch.compiler.reset()
        layers.clear()
        gc.collect()
        assert device.stats.live_bytes < size


def test_changed_inputs_aliases_and_layouts_are_as_in_eager(compiled):
    def model(x, y):
        x[0].mul_(2)
        product = y.t() * torch.tensor([1.0, 2, 3])
        return x[1:], product, product.t().view(-1), y, None

    inputs = torch.randn(3, 2), torch.randn(3, 2)
    copies = copy.deepcopy(inputs)
    results, expected = compiled(model)(*inputs), model(*copies)
    for each in (results, expected):
        each[0].add_(1)
        each[2].add_(1)
    assert_close((results, inputs), (expected, copies), check_stride=True)


@pytest.mark.slow
def test_a_model_trains(compiled, ran):
    model, x = (
        nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 2)),
        torch.randn(5, 4),
    )
    twin = copy.deepcopy(model)
    for module in (compiled(model), twin):
        optimizer = torch.optim.SGD(module.parameters(), 0.1)
        for rows in (5, 5, 5, 5, 3, 4):
            optimizer.zero_grad()
            module(x[:rows]).square().sum().backward()
            optimizer.step()
    assert_close(model.state_dict(), twin.state_dict())
    assert len(ran) == 12


@pytest.mark.slow
def test_gradients_left_on_cost_nothing_until_they_are_asked_for(compiled, ran):
    convolution = [nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(2)]
    model = nn.Sequential(*convolution, nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)).eval()
    x = torch.randn(2, 3, 6, 6)
    assert_close(compiled(model)(x), model(x))
    [method] = ran
    assert len(method._executable.plan.methods["forward"].outputs) == 1


@pytest.mark.slow
def test_attention_is_fused_and_rare_ops_decompose(compiled, ran, gpu_kernels):
    def model(q):
        return functional.scaled_dot_product_attention(q, q * 2, q, is_causal=True), torch.renorm(q, 2, 0, 1)

    fast = compiled(model, options={"device": gpu_kernels})
    for length in (5, 9):
        q = torch.randn(1, 2, length, 16)
        assert_close(fast(q), model(q))
        assert any("attention" in dispatch.kernel for dispatch in ran[-1].last_run.dispatches)


@pytest.mark.slow
def test_dropout_follows_torchs_seed_and_its_gradient_follows_it(compiled):
    fast, x = compiled(lambda x: functional.dropout(x, 0.5)), torch.ones(200, requires_grad=True)
    draws = []
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        draws.append(fast(x))
    assert draws[0].equal(draws[2])
    assert not draws[0].equal(draws[1])
    assert_close(torch.autograd.grad(draws[1].sum(), x)[0], draws[1])


def test_what_cannot_run_is_refused_by_name(compiled):
    with pytest.raises(Exception, match="no option 'fast'"):
        compiled(lambda x: x + 1, options={"fast": True})(torch.ones(2))
    with pytest.raises(Exception, match=r"not supported: aten\._linalg_svd"):
        compiled(lambda x: torch.linalg.svd(x))(torch.ones(2, 2))
