"""FP8 checkpoints, against Transformers on the floats that PyTorch decodes from them."""

import json

import numpy as np
import pytest

import rushlight
from rushlight.llm.source import read_source
from tests.support.checkpoints import write_json
from tests.support.families import PROMPT, TinyModel

# The last block of most matrices is not whole.
BLOCK = [48, 40]
MOE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 96}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized", "transform_config": {}}


def as_fp8(model, quantization, block, suffix="_scale_inv", activations=None):
    """Rewrites the checkpoint, and gives the oracle the rounded weights. A size of None is the whole axis."""
    import torch
    from safetensors.torch import load_file, save_file

    file = model.folder / "model.safetensors"
    floats, saved = load_file(file), {}
    for name, x in floats.items():
        saved[name] = x
        if name.endswith("_proj.weight"):
            rows, columns = (step or size for step, size in zip(block, x.shape, strict=True))
            scales = (1 + torch.rand(-(-x.shape[0] // rows), -(-x.shape[1] // columns))).bfloat16() / 400
            spread = scales.float().repeat_interleave(rows, 0).repeat_interleave(columns, 1)
            spread = spread[: x.shape[0], : x.shape[1]]
            saved[name] = (x / spread).to(torch.float8_e4m3fn)
            saved[name + suffix] = scales.squeeze() if scales.numel() == 1 else scales
            floats[name] = saved[name].float() * spread
            if activations:
                saved[name.removesuffix("weight") + activations] = torch.tensor(0.1)
    save_file(floats, file)
    model.model = type(model.model).from_pretrained(model.folder).requires_grad_(False)
    model.folder = model.folder.rename(model.folder.with_name("fp8"))
    save_file(saved, model.folder / "rounded.tmp")
    (model.folder / "rounded.tmp").replace(model.folder / "model.safetensors")
    set_quantization(model, quantization)


def set_quantization(model, quantization):
    config = json.loads((model.folder / "config.json").read_bytes())
    write_json(model.folder / "config.json", config | {"quantization_config": quantization})


@pytest.mark.parametrize(
    ("config", "layout"),
    [
        ({}, ({"quant_method": "fp8", "weight_block_size": BLOCK}, BLOCK)),
        (
            {},
            (
                {"quant_method": "fp8", "weight_block_size": None},
                [None, None],
                "_scale_inv",
                "activation_scale",
            ),
        ),
        ({}, (COMPRESSED, [1, None], "_scale", "input_scale")),
        (
            {},
            (COMPRESSED | {"config_groups": {"a": {"weights": {"block_structure": BLOCK}}}}, BLOCK, "_scale"),
        ),
        pytest.param(
            MOE, ({"quant_method": "fp8", "weight_block_size": BLOCK}, BLOCK), marks=pytest.mark.slow
        ),
    ],
)
def test_each_layout_of_scales_gives_the_logits_of_its_floats(config, layout, tmp_path, device):
    model = TinyModel(tmp_path, config)
    as_fp8(model, *layout)
    with model.load(device) as llm:
        np.testing.assert_allclose(llm.logits(PROMPT[:20]), model.logits(PROMPT[:20])[-1], atol=2e-4)


def test_it_is_quantised_like_any_other_and_refused_by_name_when_it_is_more_than_fp8(tmp_path):
    model = TinyModel(tmp_path, {})
    as_fp8(model, {"quant_method": "fp8", "weight_block_size": BLOCK}, BLOCK)
    assert read_source(model.folder, weights="int8").context == 256
    for quantization, named in [
        (None, "is F8_E4M3"),
        ({"quant_method": "fp8", "weight_block_size": [16, 16]}, r"its scales of \[2, \d\] do not fit"),
        ({"quant_method": "fp8", "weight_block_size": 128}, "must be two sizes"),
        (COMPRESSED | {"format": "pack-quantized"}, "compressed-tensors"),
        (COMPRESSED | {"transform_config": {"config_groups": {"r1": {}}}}, "compressed-tensors"),
    ]:
        set_quantization(model, quantization)
        with pytest.raises(rushlight.Error, match=named):
            read_source(model.folder, weights="int4")
