"""Tiny models from Transformers, as they are written, against eager PyTorch."""

import pytest
import torch
from torch.export import Dim

import rushlight
from rushlight.api.verify import relative_error
from rushlight.testing.golden import Function

DECODER = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "num_experts_per_tok": 2,
    "initializer_range": 0.3,
    "use_cache": False,
}


def built(name, **settings):
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, name)
    return model(model.config_class(**settings)).eval()


@pytest.mark.parametrize(
    ("name", "settings", "via"),
    [
        pytest.param("MixtralForCausalLM", {"num_local_experts": 4}, "compile", marks=pytest.mark.slow),
        pytest.param("MixtralForCausalLM", {"num_local_experts": 4}, "pte", marks=pytest.mark.heavy),
        pytest.param(
            "Qwen3MoeForCausalLM",
            {"num_experts": 6, "moe_intermediate_size": 8},
            "compile",
            marks=pytest.mark.heavy,
        ),
    ],
)
@torch.no_grad()
def test_experts(name, settings, via, device):
    model, ids = built(name, **DECODER, **settings), torch.randint(50, (1, 40))
    shapes = ({1: Dim("length", max=40)},)
    if via == "compile":
        program = rushlight.compile(model, (ids,), dynamic_shapes=shapes, device=device)
    else:
        program = rushlight.load(rushlight.export_pte(model, (ids,), dynamic_shapes=shapes), device=device)
    for given in (ids, ids[:, :3], ids[:, :1]):
        assert relative_error(program.load_method("forward").execute([given])[0], model(given).logits) < 1e-4


@pytest.mark.heavy
@torch.no_grad()
def test_efficientnet(device):
    sizes = {"width_coefficient": 0.1, "depth_coefficient": 0.1, "hidden_dim": 128, "image_size": 64}
    model = built("EfficientNetForImageClassification", **sizes, initializer_range=0.3)
    for norm in (x for x in model.modules() if isinstance(x, torch.nn.BatchNorm2d)):
        norm.weight.fill_(1)
    x = torch.randn(2, 3, 64, 64)
    assert relative_error(rushlight.compile(model, (x,), device=device)(x).logits, model(x).logits) < 1e-4


@pytest.mark.heavy
@pytest.mark.parametrize("noise", [0.0, 0.6])
@torch.no_grad()
def test_vits(noise, device):
    """At this rate of speech, the length of the audio is beyond the room that is planned at first."""
    model = built(
        "VitsModel",
        **dict.fromkeys(
            ["hidden_size", "ffn_dim", "flow_size", "upsample_initial_channel", "spectrogram_bins"], 16
        ),
        **dict.fromkeys(
            ["num_hidden_layers", "prior_encoder_num_flows", "prior_encoder_num_wavenet_layers"], 1
        ),
        depth_separable_num_layers=1,
        duration_predictor_num_flows=2,
        upsample_rates=[2, 2],
        upsample_kernel_sizes=[4, 4],
        resblock_kernel_sizes=[3],
        resblock_dilation_sizes=[[1]],
        noise_scale=noise,
        noise_scale_duration=0.0,
        speaking_rate=0.8 if noise else 0.015,
    )
    ids = torch.randint(38, (1, 7))
    program = rushlight.compile(model, (ids,), device=device)
    found, expected = program(ids), model(ids)
    assert found.sequence_lengths == expected.sequence_lengths == found.waveform.shape[1]
    if noise:
        assert found.waveform.isfinite().all() and not torch.equal(found.waveform, program(ids).waveform)
    else:
        assert found.spectrogram.shape[2] > 256 and relative_error(found.waveform, expected.waveform) < 1e-4


def test_a_size_with_no_bound_grows_and_a_bundle_keeps_its_room(device, tmp_path):
    module = Function(lambda lengths: torch.arange(lengths.max()) * 2)
    program = rushlight.compile(module, (torch.tensor([1, 2]),), device=device)
    for length in (3, 300, 0):
        assert torch.equal(program(torch.tensor([0, length])), torch.arange(length) * 2)
    program.bundle(tmp_path / "site")
    loaded = rushlight.load(tmp_path / "site", device=device)
    assert len(loaded([0, 512])) == 512
    with pytest.raises(rushlight.Error, match="is 513, and the program has room for 512"):
        loaded([0, 513])
