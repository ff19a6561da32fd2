"""What a front end must get right whatever the ops: state, dynamic sizes and their bounds."""

import torch

from rushlight.testing import Call, Case, Dim, randn, suite, values


class Accumulator(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.tensor([1.0, 2.0]))
        self.register_buffer("calls", torch.zeros((), dtype=torch.int64))

    def forward(self, x):
        before = self.total * 2
        self.total.add_(x)
        self.calls.add_(1)
        return {"before": before, "after": self.total.clone(), "calls": self.calls + 0}


@suite()
def state():
    for via in ("vulkan", "portable", "compile"):
        yield Case(f"buffers_{via}", Accumulator(), [values([1.0, 1.0])], calls=[Call()] * 3, via=via)


@suite()
def data():
    ints = values([0, 3, 2])
    yield Case(
        "one_hot",
        lambda i: torch.nn.functional.one_hot(i, 4),
        [ints],
        calls=[Call(), *(Call(values([0, i, 2]), error="assertions") for i in (4, -1)), Call()],
        via="compile",
    )

    def numbers_from_tensors(x, i):
        most = i.max().item()
        torch._check(most < 9)
        return x.clamp(-2, i.max()), x * (most // 2 - 2), i + most * 100_000_001, 1 << i, 64 >> i, 7 % (i + 1)

    for via in ("portable", "compile"):
        calls = [Call(), Call(None, ints * 2), Call(None, ints * 3, error="assertions")]
        yield Case(
            f"numbers_from_tensors_{via}",
            numbers_from_tensors,
            [randn(9, std=5), ints],
            calls=calls if via == "compile" else calls[:2],
            via=via,
        )
    yield Case(
        "truths_stay_bools",
        lambda x, flag: (flag.item(), x.any().item(), (x > 0)._is_all_true(), x.shape[0] > 3),
        [values([0.0, 1.0]), values(True)],
        calls=[Call(), Call(values([0.0, 0.0]), values(False))],
        via="compile",
    )


@suite()
def sizes():
    rows, columns = Dim("rows", max=4), Dim("columns", max=4)
    for via in ("vulkan", "compile"):
        yield Case(
            f"bounds_{via}",
            lambda x, y: (x + y).reshape(x.shape[0] * x.shape[1]) * 2,
            [randn(rows, columns), randn(columns)],
            calls=[
                Call(),
                Call(rows=2, columns=6, error="dimension 1"),
                Call(None, randn(3), error="dimension 0"),
                Call(rows=1, columns=3),
            ],
            via=via,
        )
        yield Case(
            f"squeezed_batch_{via}",
            lambda x: x.squeeze().softmax(0),
            [randn(rows, 1, 3)],
            calls=[Call(), Call(rows=1, error="squeezes a dynamic axis"), Call(rows=2)],
            via=via,
        )
    yield Case(
        "mlp",
        torch.nn.Sequential(torch.nn.Linear(8, 5), torch.nn.GELU(), torch.nn.Linear(5, 3)),
        [randn(rows, 8)],
    )
