"""Language models from ExecuTorch's LLM exporter, delegated to XNNPACK, against ExecuTorch's runtime."""

import numpy as np
import pytest

import rushlight
from tests.support.llama_export import XNNPACK_8DA4W, export_llama

pytestmark = pytest.mark.heavy
RING = {"backend": "xnnpack", "layers": 1, "window": 8, "max_tokens": 7, "calls": (7, 1, 6, 1, 5, 1)}


def routes_of_last_call(export, device):
    """An activation near the middle of two codes may round the other way, which later layers magnify."""
    with rushlight.load(export.path, kv_cache="f32", device=device) as program:
        for call in export.calls:
            np.testing.assert_allclose(
                program(*call.inputs), call.expected, atol=3e-2 * abs(call.expected).max()
            )
        return [dispatch.route for dispatch in program.load_method("forward").last_run.dispatches]


def test_8da4w_takes_the_dispatches_of_a_vulkan_export(gpu_kernels):
    vulkan = routes_of_last_call(export_llama(quantize="4w"), gpu_kernels)
    assert routes_of_last_call(export_llama(**XNNPACK_8DA4W), gpu_kernels) == vulkan


def test_8da4w_generates(device):
    export = export_llama(**XNNPACK_8DA4W)
    with rushlight.LLM(export.path, kv_cache="f32", device=device) as llm:
        reply = llm.generate(export.calls[0].tokens[0].tolist(), max_tokens=3, temperature=0)
    assert (reply.tokens[0], llm.context) == (export.calls[0].expected.argmax(), 32)


def test_a_quantised_ring_of_positions_wraps_around(device):
    assert routes_of_last_call(export_llama(**RING, quantize_cache=True), device)
