"""The models that the benchmarks name, at their published widths."""

import subprocess
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.random_gguf import write_gguf
from rushlight.checkpoints.random_tensors import SHAPES
from rushlight.llm.source import read_source
from rushlight.plan.profile import BASELINE, INTEGER, Profile
from rushlight.runtime.native.libraries import MATRIX_FEATURE, WIDTH_FEATURE, has_dawn, library
from tests.support.families import TinyModel

H100 = Profile(
    "native",
    storage_buffers=16,
    binding_bytes=2**31 - 16,
    workgroup_bytes=48 << 10,
    invocations=1024,
    f16=True,
    subgroups=True,
    matrix_size=16,
    matrix_lanes=32,
    narrowest_subgroup=32,
    integer_dots=True,
)
APPLE = replace(
    H100, storage_buffers=10, workgroup_bytes=32 << 10, integer_dots=False, matrix_size=8, matrix_floats=True
)
INTEL = replace(H100, narrowest_subgroup=8, matrix_rows=8, matrix_columns=8, pins_matrix_lanes=True)
CUTS = {
    "qwen3.5-9b": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "gemma-4-e4b": {
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 1024,
    },
    "qwen3-30b-a3b": {"num_hidden_layers": 2, "num_experts": 16},
    "gpt-oss-20b": {"num_hidden_layers": 2, "num_local_experts": 4},
}


@pytest.mark.parametrize(
    ("name", "steps_a_layer"),
    [
        pytest.param("gemma-4-e4b", 11, marks=pytest.mark.slow),
        *(pytest.param(name, 12, marks=pytest.mark.heavy) for name in CUTS if name != "gemma-4-e4b"),
    ],
)
def test_its_plan_has_few_steps_and_its_layers_share_shaders(name, steps_a_layer):
    plan = read_source(name, random_shapes=True).compile(H100, None).plan
    layers = SHAPES[name]["num_hidden_layers"]
    assert len(plan.methods["forward"].steps) <= steps_a_layer * layers
    assert max(Counter(shader.kernel for shader in plan.shaders).values()) < layers


@pytest.mark.slow
@pytest.mark.skipif(not has_dawn(), reason="Dawn is not installed")
@pytest.mark.parametrize(
    "profile", [H100, APPLE, INTEL, INTEGER, BASELINE], ids=["h100", "apple", "intel", "integer", "baseline"]
)
@pytest.mark.parametrize("name", CUTS)
def test_dawn_accepts_its_shaders(name, profile, monkeypatch):
    """Dawn's null adapter runs nothing, but has every feature, and holds pipelines to a browser's limits."""
    cuts = {key: value for key, value in CUTS[name].items() if not key.startswith("vocab")}
    monkeypatch.setitem(SHAPES, name, SHAPES[name] | cuts)
    [adapter] = (found for found in library("dawn").adapters() if found.info["backend_type"] == "Null")
    features = ["shader-f16", "subgroups", MATRIX_FEATURE, WIDTH_FEATURE]
    device = adapter.request_device_sync(required_features=features)
    for shader in read_source(name, random_shapes=True).compile(profile, None).plan.shaders:
        module = device.create_shader_module(label=shader.kernel, code=shader.source)
        if profile is BASELINE:
            stage = {"module": module, "entry_point": "main"}
            device.create_compute_pipeline(label=shader.kernel, layout="auto", compute=stage)


@pytest.mark.heavy
@pytest.mark.parametrize("name", CUTS)
def test_both_runtimes_take_its_random_gguf_file(name, tmp_path):
    """It needs llama.cpp's programs on PATH."""
    file = write_gguf(SHAPES[name] | CUTS[name] | {"vocab_size": 1024}, tmp_path / "model.gguf", "Q4_K_M")
    assert read_source(file).compile(H100, None).plan.weight_bytes > 0.9 * file.stat().st_size
    options = ["--prompt", "Hi", "--ctx-size", "64", "--device", "none", "--threads", "1", "--save-logits"]
    subprocess.run(["llama-debug", "--model", file, *options, "--logits-output-dir", tmp_path], check=True)
    logits = np.fromfile(tmp_path / "llamacpp-model.bin", np.float32)
    assert logits.shape == (1024,) and 0.1 < logits.std() < 10


@pytest.mark.heavy
@pytest.mark.parametrize("name", CUTS)
def test_a_few_of_its_layers_match_transformers(name, tmp_path, device):
    """With all of their experts. It wants a GPU."""
    layers = {key: value for key, value in CUTS[name].items() if "experts" not in key}
    TinyModel(tmp_path, SHAPES[name] | layers | {"vocab_size": 1024}).check(device, atol=1e-3)
