"""Ragged batches over a paged cache, on each route, against PyTorch's attention on each sequence alone."""

import numpy as np
import pytest

from rushlight import ir
from rushlight.core import expr
from rushlight.core.batch import Place, Segment
from rushlight.core.dtypes import DType
from rushlight.ir.attention import AppendHeads
from rushlight.ir.graph import Node
from rushlight.ir.paged_attention import PagedAttention
from tests.support.graphs import Loaded, has_tensor_cores, open_device, randn

LANES, CONTEXT = 3, 400
needs_tensor_cores = pytest.mark.skipif(not has_tensor_cores(), reason="the adapter has no subgroup matrices")
slow = pytest.mark.slow


class Layer:
    """One attention layer on a device, fed steps of several sequences whose slots are shuffled."""

    def __init__(
        self, device, geometry, *, dtype=DType.F16, rotated=None, normed=False, sinks=False, **options
    ):
        self.heads, self.key_heads, self.channels = geometry
        self.dtype, self.options = dtype, options
        self.rotated = self.channels if rotated is None else rotated
        self.gains = 1 + randn(2, self.channels) / 4 if normed else None
        self.sinks = randn(self.heads) + 2 if sinks else np.zeros(0, np.float32)
        self.pages = np.random.default_rng(0).permutation(LANES * CONTEXT).reshape(LANES, CONTEXT)
        self.projections = [
            randn(CONTEXT, self.heads + 2 * self.key_heads, self.channels, seed=s) for s in range(LANES)
        ]
        # Later keys score higher, so that running maxima have to move.
        for x in self.projections:
            x[:, self.heads : -self.key_heads] *= np.linspace(1, 4, CONTEXT).reshape(-1, 1, 1)
        angles = np.tile(randn(CONTEXT, self.rotated // 2), 2)
        self.tables = np.stack([np.cos(angles), np.sin(angles)], axis=1)
        self.loaded = Loaded(ir.trace(self.build), device)

    def build(self, trace):
        count = expr.symbol("tokens", 1, 256)
        x = trace.input((1, count, self.heads + 2 * self.key_heads, self.channels), DType.F32)
        tables = trace.input((count, 2, self.rotated), DType.F32)
        places = trace.input((count, len(Place._fields)), DType.I32)
        segments = trace.input((expr.symbol("segments", 1, LANES), len(Segment._fields)), DType.I32)
        longest = expr.minimum(trace.element(trace.input((1,), DType.I32), 0), CONTEXT)
        sizes = (0, self.heads), (self.heads, self.key_heads), (self.heads + self.key_heads, self.key_heads)
        shape = (1, LANES * CONTEXT, self.key_heads, self.channels)
        caches = [ir.State(name, shape, self.dtype, lambda: np.full(shape, np.nan))() for name in "kv"]
        positions, lanes, slots = (ir.select(places, 1, column) for column in range(3))
        operands = [
            *(ir.narrow(x, 2, *size) for size in sizes),
            *caches,
            *(ir.select(tables, 1, i) for i in (0, 1)),
        ]
        operands += [] if self.gains is None else [ir.constant(self.gains)]
        q, *written = Node(
            AppendHeads(None, False, None if self.gains is None else 1e-6), [*operands, slots]
        ).outputs
        attend = PagedAttention(self.channels**-0.5, longest, **self.options)
        mixed = attend(
            q, *written, positions, lanes, ir.constant(self.pages), segments, ir.constant(self.sinks)
        )
        return trace.finish([mixed], dict(zip(caches, written, strict=True)))

    def expected(self, lane, start, stop):
        import torch

        x = torch.tensor(self.projections[lane][:stop]).double()
        q, k, v = x.split([self.heads, self.key_heads, self.key_heads], 1)
        if self.gains is not None:
            q, k = (
                torch.rms_norm(y, [self.channels], torch.tensor(g).double(), 1e-6)
                for y, g in zip((q, k), self.gains, strict=True)
            )
        cos, sin = torch.tensor(self.tables[:stop, :, None]).unbind(1)
        for y in (q, k) if self.rotated else ():
            first, second = y[..., : self.rotated].chunk(2, -1)
            y[..., : self.rotated] = y[..., : self.rotated] * cos + torch.cat([-second, first], -1) * sin
        k, v = (y.half().double() if self.dtype is DType.F16 else y for y in (k, v))
        k, v = (y.repeat_interleave(self.heads // self.key_heads, 1) for y in (k, v))
        scores = torch.einsum("qhd,khd->hqk", q, k) * self.channels**-0.5
        if cap := self.options.get("softcap"):
            scores = cap * torch.tanh(scores / cap)
        age = torch.arange(stop)[:, None] - torch.arange(stop)
        scores = scores.masked_fill((age < 0) | (age >= self.options.get("window", stop)), -torch.inf)
        if self.sinks.size:
            scores = torch.cat([scores, torch.tensor(self.sinks).view(-1, 1, 1).expand(-1, stop, 1)], -1)
        return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :stop], v)[start:].numpy()

    def run(self, *runs):
        """Each run is a lane, and the positions from and to which it goes."""
        firsts = np.cumsum([0, *(stop - start for _, start, stop in runs)])
        tokens = [(lane, at, n) for n, (lane, start, stop) in enumerate(runs) for at in range(start, stop)]
        inputs = [
            np.array([[self.projections[lane][at] for lane, at, _ in tokens]]),
            self.tables[[at for _, at, _ in tokens]],
            np.array([Place(at, lane, self.pages[lane, at], n) for lane, at, n in tokens]),
            np.array(
                [
                    Segment(first, b - a, lane, a, 0, 0)
                    for first, (lane, a, b) in zip(firsts, runs, strict=False)
                ]
            ),
            np.array([max(stop for *_, stop in runs)]),
        ]
        self.loaded.executable.poison_scratch()
        call = self.loaded.executable.submit("forward", inputs)
        return call.result()[0][0], [dispatch.kernel for dispatch in call.run.dispatches]

    def check(self, *runs, tolerance):
        got, kernels = self.run(*runs)
        expected = np.concatenate([self.expected(*run) for run in runs])
        np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * abs(expected).max())
        return kernels


def check_steps(layer, tolerance):
    """Prompts, a chunk between others' tokens, decoding, and a few tokens of a prompt."""
    steps = [
        [(1, 0, 1)],
        [(2, 0, 131), (1, 1, 4), (0, 0, 17)],
        [(0, 17, 18), (2, 131, 330), (1, 4, 5)],
        [(2, 330, 331), (0, 18, 19), (1, 5, 6)],
        [(1, 6, 7), (0, 19, 20)],
        [(2, 331, 336), (1, 7, 8)],
    ]
    return [layer.check(*step, tolerance=tolerance) for step in steps]


def tuned(kernels, profile="native"):
    """Heads count as long from 100 keys of 64 channels."""
    return open_device(kernels, profile, (("whole_head_elements", 6400),))


# A key that lies at a tie between two halves may round either way.
F16_CACHE, F32_CACHE = 5e-4, 2e-5
EXTRAS = {"window": 37, "softcap": 3.0, "sinks": True, "normed": True}


def test_decoding_appends_as_it_attends():
    append, whole, split, merge = "append_heads", "attention_whole", "attention_split", "attention_merge"
    assert check_steps(Layer(tuned("gpu"), (4, 2, 64)), F16_CACHE) == [
        [whole],
        [append, "attention_tiled"],
        [append, "attention_tiled"],
        [split, merge],
        [whole],
        [append, split, merge],
    ]


@pytest.mark.parametrize(
    ("kernels", "profile", "geometry", "options"),
    [
        ("cpu", "native", (4, 2, 16), EXTRAS | {"rotated": 8}),
        ("cpu", "native", (3, 1, 12), {"dtype": DType.F32}),
        ("gpu", "native", (2, 1, 32), EXTRAS | {"rotated": 16, "window": 300}),
        pytest.param("gpu", "baseline", (6, 2, 24), EXTRAS | {"dtype": DType.F32}, marks=slow),
        pytest.param("gpu", "baseline", (8, 1, 128), {"rotated": 0}, marks=slow),
        pytest.param("gpu", "baseline", (3, 1, 136), EXTRAS, marks=slow),
        pytest.param("gpu", "baseline", (2, 1, 512), {"normed": True}, marks=pytest.mark.heavy),
        pytest.param("gpu", "native", (4, 1, 256), {"window": 100}, marks=pytest.mark.heavy),
        pytest.param("gpu", "native", (8, 2, 512), EXTRAS, marks=pytest.mark.heavy),
        pytest.param("gpu", "native", (14, 2, 128), {"normed": True}, marks=pytest.mark.heavy),
    ],
)
def test_each_token_attends_as_it_would_alone(kernels, profile, geometry, options):
    layer = Layer(tuned(kernels, profile), geometry, **options)
    check_steps(layer, F16_CACHE if layer.dtype is DType.F16 else F32_CACHE)


@needs_tensor_cores
@pytest.mark.parametrize(
    ("geometry", "options"),
    [((3, 1, 16), EXTRAS), ((8, 2, 64), {}), ((4, 1, 128), EXTRAS), ((4, 2, 256), {})],
)
def test_prompts_run_on_tensor_cores(geometry, options):
    assert check_steps(Layer(tuned("tensor"), geometry, **options), 5e-3)[2][-1] == "attention_tensor"


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_a_key_beyond_f16s_range_spoils_only_its_own_sequence(kernels):
    layer = Layer(tuned(kernels), (4, 2, 64))
    layer.projections[1][[0, 20], 4, 3] = 1e6
    layer.projections[2][9, 4, 3] = -1e6
    got, _ = layer.run((0, 0, 9), (1, 0, 9), (2, 0, 9))
    assert [np.isnan(part).any(axis=(1, 2)).tolist() for part in np.split(got, 3)] == [
        [x] * 9 for x in (False, True, False)
    ]
    got, _ = layer.run((0, 9, 10), (2, 9, 10))
    assert np.isnan(got).any(axis=(1, 2)).tolist() == [False, True]
