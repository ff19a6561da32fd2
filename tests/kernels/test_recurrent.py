"""Recurrent layers over ragged batches, on each route, against PyTorch in float64 on each sequence alone."""

from itertools import pairwise

import numpy as np
import pytest

from rushlight import ir
from rushlight.core import expr
from rushlight.core.batch import Segment
from rushlight.core.dtypes import DType
from rushlight.ir.graph import Node
from rushlight.ir.recurrent import GatedDeltaRule, ShortConvolution
from tests.support.graphs import Loaded, open_device, randn

LANES, LENGTH, EPS = 3, 120, 1e-5
# Each is a lane, and the positions from and to which it goes. The last step starts a lane afresh.
STEPS = [
    [(1, 0, 1)],
    [(2, 0, 49), (1, 1, 3), (0, 0, 16)],
    [(0, 16, 17), (2, 49, 115), (1, 3, 4)],
    [(2, 115, 116), (0, 17, 18), (1, 4, 5)],
    [(2, 116, 120), (1, 5, 7)],
    [(1, 7, 40), (0, 0, 2)],
]


class Layer:
    """`operands` holds, for each of the op's operands that has a row for each token, all of each lane's."""

    def __init__(self, device, operands, state_shape):
        self.operands, self.turns = operands, [0] * LANES

        def build(trace):
            count = expr.symbol("tokens", 1, 128)
            ends = np.cumsum([0, *(x[0, 0].size for x in operands)]).tolist()
            projected = trace.input((count, ends[-1]), DType.F32)
            rows = [
                ir.reshape(ir.narrow(projected, 1, start, stop - start), (count, *x.shape[2:]))
                for x, (start, stop) in zip(operands, pairwise(ends), strict=True)
            ]
            numbers = trace.input((count,), DType.I32)
            segments = trace.input((expr.symbol("segments", 1, LANES), len(Segment._fields)), DType.I32)
            shape = (2 * LANES, *state_shape)
            state = ir.State("state", shape, DType.F32, lambda: np.full(shape, np.nan))()
            op, inputs = self.op(rows, numbers)
            result, written = Node(op, [*inputs, state, segments]).outputs
            return trace.finish([result], {state: written})

        self.loaded = Loaded(ir.trace(build), device)

    def inputs(self, runs):
        segments, first = [], 0
        for lane, start, stop in runs:
            self.turns[lane] ^= 1
            out = 2 * lane + self.turns[lane]
            segments.append(Segment(first, stop - start, lane, start, out ^ 1 if start else -1, out))
            first += stop - start
        projected = np.concatenate([x.reshape(LANES, LENGTH, -1) for x in self.operands], axis=2)
        rows = np.concatenate([projected[lane, start:stop] for lane, start, stop in runs])
        return [rows, np.repeat(range(len(runs)), [s.length for s in segments]), np.array(segments)]

    def run(self, inputs):
        self.loaded.executable.poison_scratch()
        call = self.loaded.executable.submit("forward", inputs)
        return call.result()[0], call.run.dispatches[-1].route

    def check_steps(self):
        """Gives each step's route."""
        import torch

        whole = [self.expected(*(torch.tensor(x[n]).double() for x in self.operands)) for n in range(LANES)]
        routes = []
        for runs in STEPS:
            inputs = self.inputs(runs)
            got, route = self.run(inputs)
            expected = np.concatenate([whole[lane][start:stop] for lane, start, stop in runs])
            for result in (got, *self.loaded.interpret(*inputs)):
                np.testing.assert_allclose(result, expected, rtol=0, atol=1e-5 * abs(expected).max())
            routes.append(route)
        return routes


class Convolution(Layer):
    def __init__(self, device, channels, width, silu):
        self.taps, self.bias, self.silu = randn(channels, width), randn(channels), silu
        operands = [randn(LANES, LENGTH, channels, seed=seed) for seed in range(2)]
        super().__init__(device, operands, (width - 1, channels))

    def op(self, rows, numbers):
        x, gate = rows
        return ShortConvolution(self.silu), [x, ir.constant(self.taps), ir.constant(self.bias), gate, numbers]

    def expected(self, x, gate):
        from torch.nn import functional

        taps, bias = x.new_tensor(self.taps[:, None]), x.new_tensor(self.bias)
        y = functional.conv1d(functional.pad(x.T, (taps.shape[2] - 1, 0)), taps, bias, groups=len(bias)).T
        return (functional.silu(y) if self.silu else y) * gate


class Delta(Layer):
    def __init__(self, device, key_heads, key_dim, heads, value_dim):
        # Keys have much in common, as a real model's do, so that the tokens of a chunk matter to one another.
        q, k = (randn(LANES, LENGTH, key_heads, key_dim, seed=s) + randn(key_heads, key_dim) for s in (1, 2))
        v, gate = (randn(LANES, LENGTH, heads, value_dim, seed=seed) for seed in (3, 4))
        log_decay = -np.exp(2 * randn(LANES, LENGTH, heads, seed=5) - 4)
        log_decay[2, 20], k[2, 30] = -3000, 0
        rate = 1 / (1 + np.exp(-2 * randn(LANES, LENGTH, heads, seed=6)))
        self.gain = 1 + randn(value_dim) / 4
        super().__init__(device, [q, k, v, log_decay, rate, gate], (heads, key_dim, value_dim))

    def op(self, rows, numbers):
        return GatedDeltaRule(EPS), [*rows[:-1], ir.constant(self.gain), rows[-1]]

    def expected(self, q, k, v, log_decay, rate, gate):
        """As the paper writes it: S = decay S (I - rate k k') + rate v k', and the answer is S q."""
        import torch

        heads, key_dim = v.shape[1], k.shape[2]
        q, k = (x / (x.square().sum(-1, True) + 1e-6).sqrt() for x in (q, k))
        q, k = (x.repeat_interleave(heads // x.shape[1], 1)[..., None] for x in (q, k))
        decay, rate = log_decay.exp()[..., None, None], rate[..., None, None]
        state, answers = v.new_zeros(heads, v.shape[2], key_dim), []
        for t in range(LENGTH):
            kept = torch.eye(key_dim) - rate[t] * k[t] @ k[t].mT
            state = decay[t] * state @ kept + rate[t] * v[t, ..., None] @ k[t].mT
            answers.append((state @ q[t])[..., 0] * key_dim**-0.5)
        return torch.rms_norm(torch.stack(answers), v.shape[2:], v.new_tensor(self.gain), EPS) * gate


@pytest.mark.parametrize(("channels", "width", "silu"), [(40, 4, True), (132, 3, False), (4, 2, False)])
def test_a_convolution_goes_on_from_its_snapshot(device, channels, width, silu):
    Convolution(device, channels, width, silu).check_steps()


def test_a_gpu_decodes_in_one_dispatch_and_prefills_in_chunks(gpu_kernels):
    step, chunked = "delta_step", "delta_chunked"
    assert Delta(gpu_kernels, 2, 24, 4, 40).check_steps() == [step, chunked, chunked, step, step, chunked]


@pytest.mark.parametrize(
    ("kernels", "profile", "geometry"),
    [
        ("cpu", "native", (2, 24, 4, 20)),
        pytest.param("gpu", "native", (1, 128, 2, 128), marks=pytest.mark.slow),
        pytest.param("gpu", "baseline", (1, 128, 1, 128), marks=pytest.mark.heavy),
        pytest.param("gpu", "baseline", (3, 4, 3, 4), marks=pytest.mark.slow),
        pytest.param("gpu", "baseline", (1, 256, 1, 256), marks=pytest.mark.heavy),
    ],
)
def test_the_delta_rule_gives_each_sequence_what_it_would_get_alone(kernels, profile, geometry):
    Delta(open_device(kernels, profile), *geometry).check_steps()


@pytest.mark.parametrize("kernels", ["cpu", "gpu"])
def test_a_nan_spoils_only_its_own_sequence(kernels):
    layer = Delta(open_device(kernels), 2, 24, 4, 40)
    for operand in layer.operands:
        operand[1, 0] = np.nan
    for runs in ([(0, 0, 9), (1, 0, 9), (2, 0, 9)], [(0, 9, 10), (1, 9, 10), (2, 9, 10)]):
        got, _ = layer.run(layer.inputs(runs))
        assert [np.isnan(part).mean() for part in np.split(got, 3)] == [0, 1, 0]
