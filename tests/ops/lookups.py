"""Reading and writing through index tensors."""

import torch
import torch.nn.functional as F

from rushlight.testing import Call, Case, Dim, booleans, integers, randn, suite, values

COUNT = Dim("count", max=40)


def refused(*indices):
    """Calls whose second input holds a bad index, and then a good one to show that the program recovers."""
    return [*(Call(None, values(index), error="out of range") for index in indices), Call()]


@suite()
def lookups():
    yield Case(
        "along_an_axis",
        lambda x, i, g: [
            F.embedding(i.view(-1, 1), x[0]),
            x.index_select(1, i),
            x.index_select(-1, i),
            x.gather(1, g),
            x.transpose(0, 2).gather(0, g),
        ],
        [randn(3, 4, 5), integers(COUNT, high=4), integers(2, 3, 2, high=4)],
    )
    yield Case(
        "advanced",
        lambda x, i, j: {
            "first": x[i],
            "middle": x[:, :, j],
            "neighbours": x[:, i, j],
            "apart": x[:, i, :, j],
            "all": x[j, i, j, i],
        },
        [randn(3, 4, 3, 5), integers(2, 1, low=-3, high=3), integers(Dim("n", max=4), low=-3, high=3)],
    )
    table, good = randn(4, 3), values([0, 3])
    yield Case("bad_row", lambda x, i: F.embedding(i, x), [table, good], calls=refused([0, 4], [-1, 0]))
    yield Case(
        "bad_index", lambda x, i: x[i + 0], [table, good], calls=refused([0, 4], [-5, 0]), via="compile"
    )
    # In row-major order these would land on another row's element.
    calls = refused([[3], [0]], [[0], [-1]])
    yield Case(
        "bad_gather", lambda x, i: x.gather(1, i), [table, values([[2], [0]])], calls=calls, via="compile"
    )
    yield Case(
        "bad_scatter",
        lambda x, i: x.scatter(1, i, 1.0),
        [table, values([[2], [0]])],
        calls=calls,
        via="compile",
    )


class Cache(torch.nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("keys", torch.zeros(1, 2, 48, 4, dtype=dtype))
        self.register_buffer("entries", torch.zeros(1, 48, 3, dtype=dtype))

    def forward(self, x, positions):
        self.keys.index_copy_(2, positions, x)
        self.entries[:, positions] = x[:, 0, :, 1:]
        return self.keys.sum(1), self.entries * 2


@suite()
def scatters():
    sizes = [Call(route="scatter"), Call(count=16, route="scatter_few"), Call(count=17, route="scatter")]
    yield Case(
        "last_wins",
        lambda x, i, y: [x.scatter(1, i, y), x.scatter(0, i[:, :3] % 3, 2.5), x.scatter_add(1, i, y)],
        [randn(3, 6), integers(1, Dim("count", min=4, max=40), high=6), randn(2, 40)],
        calls=sizes,
        via="portable",
    )
    yield Case(
        "index_put",
        lambda x, i, j, y: [
            torch.ops.aten.index_put(x, [None, i], y),
            torch.ops.aten.index_put(x, [i, None, j], x[0, :, 0]),
            x.index_put((i, j * 0), y, accumulate=True),
        ],
        [randn(4, 5, 3), values([[0], [-1]]), values([2, 1]), randn(3)],
    )
    yield Case(
        "masks",
        lambda x, m, y: [
            x.index_put((m,), y[0, 0]),
            x.index_put((m[:, 0],), y[0], accumulate=True),
            x.index_put((m,), y[1, :3]),
            x.masked_scatter(m[0], y),
        ],
        [randn(2, 4), values([[True, False, False, True], [False, True, False, False]]), randn(3, 4)],
        via="compile",
    )
    yield Case(
        "older_forms",
        lambda x, i: [x.scatter(1, i, 3.0, reduce="multiply"), x.diagonal_scatter(x[0, :2], 2)],
        [randn(3, 4), integers(3, 5, high=4)],
        via="compile",
    )
    for include_self in (True, False):
        yield Case(
            "reduce" if include_self else "reduce_without_self",
            lambda x, i, y, keep=include_self: {
                name: x.scatter_reduce(0, i, y, name, include_self=keep) for name in ("prod", "mean", "amax")
            },
            [randn(5, 2), integers(7, 2, high=4), randn(7, 2)],
            via="compile",
        )
    yield Case(
        "crowded",
        lambda x, i, y, b: [x.index_add(0, i, y), b.index_put((i,), y[:, 0] > 8)],
        [
            integers(3, 2),
            integers(Dim("n", max=20000), high=3),
            integers(Dim("n", max=20000), 2),
            booleans(3),
        ],
        golden_fn=lambda x, i, y, b: [
            x.index_add(0, i, y),
            torch.stack([y[i == k][-1, 0] > 8 for k in range(3)]),
        ],
        via="compile",
    )
    for via, dtype in (("portable", "float32"), ("compile", "float16")):
        calls = [Call(None, values(range(a, b)), count=b - a) for a, b in ((0, 20), (20, 21), (3, 5))]
        calls.insert(2, Call(None, values([48]), count=1, error="out of range"))
        yield Case(
            f"cache_{via}",
            Cache(getattr(torch, dtype)),
            [randn(1, 2, COUNT, 4, dtype=dtype), integers(COUNT)],
            calls=calls,
            via=via,
        )


@suite()
def bags():
    yield Case(
        "modes",
        lambda w, i, offsets, s: [
            F.embedding_bag(i, w, offsets, mode="sum", per_sample_weights=s),
            F.embedding_bag(i, w, offsets, mode="mean", padding_idx=2, include_last_offset=True),
            F.embedding_bag(i, w, offsets, mode="mean", include_last_offset=True),
            F.embedding_bag(i, w, offsets, mode="max"),
            F.embedding_bag(i.view(2, 4), w),
        ],
        [randn(6, 3), values([1, 2, 4, 5, 4, 3, 2, 0]), values([0, 3, 3, 4, 8]), randn(8)],
        calls=[Call(), Call(None, None, values([0, 1, 1, 2, 5]))],
        golden_dtype="float32",
        via="compile",
    )


@suite()
def counts():
    def counted(x, i):
        tame = (x * 2).round()
        return {
            "histc": [x.histc(5, -1, 1), tame.histc(4)],
            "mode": [tame.mode(0).values, tame[:, :5].mode(1, keepdim=True).indices],
            "take": x.take(i),
            "put": x.put(i, x[0, :4], accumulate=True),
            "index_reduce": x.index_reduce(0, i.abs(), x[:4], "amax", include_self=False),
        }

    yield Case("counted", counted, [randn(6, 9), values([3, -1, 3, 0])], via="compile")
    yield Case(
        "many_bins",
        lambda x: x.histc(4096, 0, 4096),
        [integers(2000, high=4097, dtype="float32")],
        via="compile",
        heavy=True,
    )
