"""Random ops, by their moments. `test_randomness.py` looks closer."""

import torch
import torch.nn.functional as F

from rushlight.testing import Case, suite, uniform

COUNT = 40_000


def moments(*draws):
    table = torch.stack([x.float() for x in draws])
    return table.mean(1), table.square().mean(1)


def exportable(x):
    order = torch.randperm(60)
    weights = torch.arange(3.0)
    return (
        *moments(torch.rand(COUNT), torch.rand_like(x), x.clone().uniform_(-1, 1), F.dropout(x, 0.25)),
        *moments(
            torch.randn(COUNT), torch.randn_like(x), torch.normal(x, x), torch.normal(0.5, 0.1, [COUNT])
        ),
        *moments(torch.randint(2, [COUNT]), torch.randint(-1, 2, [COUNT]), x.clone().exponential_(2)),
        *moments(
            torch.randint_like(x, 2), torch.randint_like(x, -1, 1), weights.multinomial(COUNT, True) - 1
        ),
        order.sort().values,
    )


def in_place(x):
    keys = x[:2, None]
    attended = F.scaled_dot_product_attention(x[:, None], keys, keys, dropout_p=0.2, is_causal=True)[:, 0]
    return moments(
        x.clone().normal_(0.5, 0.5), x.clone().log_normal_(-1, 0.5), x.clone().bernoulli_(0.3), attended
    )


# The golden is PyTorch's own draw. The tolerance is about five standard deviations of the difference.
@suite(atol=0.05, rtol=0, golden_dtype="float32")
def randomness():
    yield Case("exportable", exportable, [uniform(COUNT)], via="compile")
    yield Case("in_place", in_place, [uniform(COUNT)], via="compile")
