"""A race shows only now and then, and only on a real GPU."""

import numpy as np
import pytest

from rushlight import ir
from rushlight.ops.int4 import linear_dq8ca_q4gsw
from rushlight.ops.quantization import choose_qparams_affine
from tests.support.graphs import Loaded, graph_of
from tests.support.quantization import near_codes


@pytest.mark.heavy
def test_a_long_8da4w_linear_gives_the_same_bits_every_time(device):
    rng = np.random.default_rng(0)
    packed = ir.constant(rng.integers(256, size=(384, 192), dtype=np.uint8))
    scales = ir.constant(rng.uniform(0.01, 0.02, (12, 384)).astype(np.float32))

    def function(x):
        scale, zero = choose_qparams_affine(x, "ASYMMETRIC", (1, 1, 384), None)
        return linear_dq8ca_q4gsw(x, scale, zero, packed, None, scales, 32)

    program, x = Loaded(graph_of(function, (1, 1500, 384)), device), near_codes(1500, 384)[None]
    program.check(x, tolerance=1e-3)  # Tensor cores take the operands as f16.
    results = {program.executable.submit("forward", [x]).result()[0].tobytes() for _ in range(100)}
    assert len(results) == 1
