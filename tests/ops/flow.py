"""Branches, loops, and shapes that depend on data."""

import torch
from torch._higher_order_ops import map as mapped
from torch._higher_order_ops import scan, while_loop

from rushlight.testing import Call, Case, Dim, integers, randn, suite, values

ROWS = Dim("rows", min=2, max=70)


class Recurrent(torch.nn.Module):
    """A branch within a scan, with weights in both, and a map after them."""

    def __init__(self):
        super().__init__()
        self.cell = torch.nn.Linear(4, 4)

    def forward(self, x, start):
        def step(carry, row):
            a, b = carry
            new = torch.cond(row.sum() > 0, lambda a: self.cell(a + row).tanh(), lambda a: -a, (a,))
            return (b + row, new), a * 2

        carry, stacked = scan(step, (start, start * 2), x)
        return *carry, mapped(lambda row, scale: row * scale, stacked, carry[0])


def branches(x, i):
    """The branch that is not taken would fail."""
    looked_up = torch.cond(i.max() < 3, lambda: x[i], lambda: x[:2] * 2)
    some = torch.cond(x[0, 0] > 0, lambda: x[x[:, 1] > 0], lambda: x + 1)
    return looked_up, some, some.sum(0)


def collatz(n):
    def step(count, n, trail):
        return count + 1, torch.where(n % 2 == 0, n // 2, 3 * n + 1), trail.roll(1) + n

    return while_loop(lambda count, n, trail: n > 1, step, (0, n, torch.zeros(3, dtype=torch.int64)))


def nested(x):
    """Two carried tensors swap, and an inner loop runs a different number of times in each round."""

    def outer(k, a, b):
        _, halved = while_loop(lambda j, b: j < k, lambda j, b: (j + 1, b / 2), (torch.zeros_like(k), b))
        return k + 1, halved + a.flip(0), a.clone()

    return while_loop(lambda k, a, b: k < 4, outer, (torch.zeros((), dtype=torch.int64), x, x * 3))


@suite()
def control():
    yield Case("recurrent", Recurrent(), [randn(ROWS, 4), randn(4)], via="compile")
    x = values([[1, 2], [3, -4], [5, 6.0]])
    calls = [
        Call(),
        Call(-x, values([7, 0])),
        Call(x * values([1.0, 0.0])),
        Call(None, values([-9, 0]), error="range"),
    ]
    yield Case("branches", branches, [x, values([2, 0])], calls=[*calls, Call()], via="compile")
    calls = [Call(), Call(values(1)), Call(values(2**30 + 1), error="32-bit"), Call(values(27))]
    yield Case("collatz", collatz, [values(6)], calls=calls, via="compile")
    yield Case("nested", nested, [randn(5)], via="compile", heavy=True)
    yield Case(
        "on_a_size",
        lambda x: torch.cond(x.shape[0] > 30, torch.sin, torch.cos, (x,)),
        [randn(ROWS, 2)],
        via="compile",
        heavy=True,
    )


def selected(x, i):
    mask, count = x > 0, i.max().item()
    torch._check(count >= 0)
    torch._check(count <= 5)
    return {
        "nonzero": mask.nonzero(),
        "static": mask.nonzero_static(size=5),
        "selected": x.masked_select(mask) * x[mask],
        "put": x.index_put([mask], x[mask].exp()),
        "unique": i.unique(return_inverse=True, return_counts=True),
        "read": torch.arange(count * 2),
    }


def counted(i):
    return i.bincount(), i.repeat_interleave(i), i.unique_consecutive(), i.view(-1, 2).unique(dim=0)


def sliced(x, i):
    count = i.max().item()
    torch._check(count >= 0)
    torch._check(count <= 6)
    rows = x[x[:, 0] > 0]
    return x[:count].sum(0), x[:, i[:4] > 1], rows @ x.T, rows.softmax(0), x.new_ones(count, count + 1)


@suite()
def data_sizes():
    x, i = randn(ROWS, 5), integers(9, high=6)
    none, every = randn(ROWS, 5, mean=-99), randn(ROWS, 5, mean=9)
    calls = [Call(), Call(none, integers(9, high=1), rows=3), Call(every), Call(rows=5)]
    yield Case("selected", selected, [x, i], calls=calls, via="compile")
    yield Case(
        "counted", counted, [integers(12, high=3)], calls=[Call(), Call(integers(12, high=1))], via="compile"
    )
    calls = [Call(), Call(randn(6, 4, mean=-99), integers(9, high=1)), Call()]
    yield Case("sliced", sliced, [randn(6, 4), i], calls=calls, via="compile", heavy=True)
