"""BERT-base, ResNet-50 and a stack of convolutions with random weights, each from one tensor to one."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import nn
from transformers import BertConfig, BertModel, ResNetConfig, ResNetForImageClassification

BERT_TOKENS = 128
# The error allowed against float32 eager PyTorch, as a share of the largest expected value.
TOLERANCES = {"f32": 1e-3, "f16": 5e-2}


@dataclass(frozen=True)
class Workload:
    """A float32 module in eval mode, and inputs for it. Every batch size gets the same weights."""

    module: nn.Module
    inputs: tuple[torch.Tensor, ...]

    def exported(self) -> torch.export.ExportedProgram:
        return torch.export.export(self.module, self.inputs)


class _FirstOutput(nn.Module):
    """Unwraps Transformers' output record, which exporters cannot serialise."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def bert_base(batch: int = 1, *, tiny: bool = False) -> Workload:
    """Token ids [batch, 128] to hidden states [batch, 128, 768]. `tiny` suits a software adapter."""
    config = BertConfig()
    if tiny:
        config = BertConfig(
            vocab_size=256, hidden_size=32, num_hidden_layers=1, num_attention_heads=2, intermediate_size=64
        )
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = BertModel(config, add_pooling_layer=False)
        # Exporting BertModel whole would add an all-true attention mask, which eager PyTorch skips.
        unmasked = nn.Sequential(model.embeddings, model.encoder)
        return _workload(unmasked, torch.randint(config.vocab_size, (batch, BERT_TOKENS)))


def resnet_50(batch: int = 1, *, tiny: bool = False) -> Workload:
    """Images [batch, 3, 224, 224] to logits [batch, 1000]. `tiny` suits a software adapter."""
    config, side = ResNetConfig(num_labels=1000), 224
    if tiny:
        config, side = ResNetConfig(num_labels=10, embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]), 32
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model = ResNetForImageClassification(config)
        # Untrained batch norms do not normalise, so undamped residual branches grow towards f16's limit.
        for stage in model.resnet.encoder.stages:
            for block in stage.layers:
                nn.init.constant_(block.layer[-1].normalization.weight, 0.25)
        return _workload(model, torch.randn(batch, 3, side, side))


def conv_stack(batch: int = 1, *, tiny: bool = False) -> Workload:
    """3 x 3 convolutions of 256 channels on images that double from 32 x 32 to 512 x 512, then a mean."""
    channels, side = (8, 2) if tiny else (256, 32)
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        layers: list[nn.Module] = []
        for number in range(5):
            layers += [nn.Upsample(scale_factor=2)] if number else []
            layers += [nn.Conv2d(channels, channels, 3, padding=1), nn.ReLU()]
        model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(8))
        return Workload(model.eval().requires_grad_(False), (torch.randn(batch, channels, side, side),))


def _workload(model: nn.Module, example: torch.Tensor) -> Workload:
    return Workload(_FirstOutput(model).eval().requires_grad_(False), (example,))


MODELS: dict[str, Callable[..., Workload]] = {
    "bert-base": bert_base,
    "resnet-50": resnet_50,
    "conv-stack": conv_stack,
}
