"""Attention's backward pass on tensor cores, against PyTorch's in float64."""

import numpy as np
import pytest

from rushlight import ir
from rushlight.ir.attention_gradients import Attended
from tests.support.graphs import Loaded, dim, graph_of, has_tensor_cores, open_device, randn

needs_tensor_cores = pytest.mark.skipif(not has_tensor_cores(), reason="the adapter has no subgroup matrices")
WINDOW = 70


def by_pytorch(q, k, v, dy, scale):
    """The result of causal attention within a window, and the gradients of q, k and v."""
    import torch

    operands = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in (q, k, v)]
    age = torch.arange(q.shape[1])[:, None] - torch.arange(q.shape[1])
    y = torch.nn.functional.scaled_dot_product_attention(
        *(x.transpose(1, 2) for x in operands), (age >= 0) & (age < WINDOW), scale=scale, enable_gqa=True
    ).transpose(1, 2)
    return y.detach().float().numpy(), [x.numpy() for x in torch.autograd.grad(y, operands, torch.tensor(dy))]


@pytest.mark.parametrize(
    ("kernels", "channels"),
    [
        pytest.param("cpu", 8, marks=pytest.mark.slow),
        *(pytest.param("tensor", channels, marks=needs_tensor_cores) for channels in (20, 64, 128)),
    ],
)
def test_halves_keep_gradients_of_any_magnitude(kernels, channels):
    scale = channels**-0.5

    def gradients(q, k, v, y, dy):
        firsts = ir.apply("maximum", ir.iota(q.shape[1]) - (WINDOW - 1), 0)
        use = Attended(q, k, v, scale, causal=True, firsts=firsts, in_halves=True)
        return use.gradients(y, dy, use.log_totals())

    counts = 4, 2, 2, 4, 4
    loaded = Loaded(
        graph_of(gradients, *((2, dim("n", 160), n, channels) for n in counts)), open_device(kernels)
    )
    for length, magnitude in ((151, 1e-9), (3, 1e7)):
        q, k, v, dy = (randn(2, length, n, channels, seed=seed) for seed, n in enumerate(counts[:4]))
        v, dy = v * np.float32(300), dy * np.float32(magnitude)
        y, wanted = by_pytorch(q, k, v, dy, scale)
        loaded.executable.poison_scratch()
        call = loaded.executable.submit("forward", [q, k, v, y, dy])
        for got, expected in zip(call.result(), wanted, strict=True):
            np.testing.assert_allclose(got, expected, rtol=0, atol=5e-3 * abs(expected).max())
        routes = {dispatch.route for dispatch in call.run.dispatches}
        assert ("attention_backward_tensor" in routes) == (kernels == "tensor")
