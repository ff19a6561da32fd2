"""`Trainer` on modules, against eager PyTorch and its optimisers."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional

import rushlight
from rushlight.frontends.export import losses


class Classifier(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.net = nn.Sequential(*layers)

    def forward(self, x, labels):
        logits = self.net(x)
        return functional.cross_entropy(logits, labels), logits


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(24, 16, padding_idx=0)
        self.layer = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True, norm_first=True)
        self.head = nn.Linear(16, 24, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, tokens, labels):
        causal = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        logits = self.head(self.layer(self.embed(tokens), causal, is_causal=True))
        return functional.cross_entropy(logits.view(-1, 24), labels.view(-1), ignore_index=3)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def labelled(*shape, sizes=(8,) * 20):
    return [(torch.randn(size, *shape), torch.randint(3, (size,))) for size in sizes]


def follow(module, batches, device, optimizer, *, clip=None, every=1, shapes=None, **options):
    """Trains both ways at a falling rate, and compares each loss and the final state. Gives the trainer."""
    before, eager = copy.deepcopy(module.state_dict()), copy.deepcopy(module)
    trainer = rushlight.Trainer(
        module,
        batches[0],
        dynamic_shapes=shapes,
        optimizer=optimizer,
        max_grad_norm=clip,
        gradient_accumulation_steps=every,
        device=device,
        **options,
    )
    reference = {"adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}[optimizer](eager.parameters(), **options)
    pipelines = device.stats.pipelines_created
    for number, batch in enumerate(batches, 1):
        loss = eager(*batch)
        loss = loss[0] if isinstance(loss, tuple) else loss
        assert trainer.step(*batch) == pytest.approx(loss.item(), rel=1e-4, abs=1e-4)
        (loss / every).backward()
        if number % every == 0:
            norm = nn.utils.clip_grad_norm_(eager.parameters(), clip or torch.inf)
            assert trainer.grad_norm == pytest.approx(norm.item(), rel=1e-3)
            reference.step()
            reference.zero_grad()
            trainer.lr = reference.param_groups[0]["lr"] = trainer.lr * 0.9
    assert (trainer.steps, device.stats.pipelines_created) == (len(batches) // every, pipelines)
    torch.testing.assert_close(trainer.state_dict(), dict(eager.state_dict()), rtol=0, atol=1e-4)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    return trainer


@pytest.mark.slow
def test_an_mlp_with_clipping_accumulation_and_a_frozen_bias(device):
    module = Classifier(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 3))
    module.net[0].bias.requires_grad = False
    module.unused = nn.Parameter(torch.ones(2))
    options = {"lr": 0.05, "betas": (0.8, 0.9), "weight_decay": 0.1, "amsgrad": True}
    follow(module, labelled(4, sizes=[8] * 40), device, "adamw", clip=0.4, every=2, **options)


@pytest.mark.slow
def test_a_convolutional_net_with_batch_norm_and_batches_of_any_size(device):
    module = Classifier(
        *(nn.Conv2d(2, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(4, 4, 2), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(4, 3)),
    )
    batches, size = labelled(2, 6, 6, sizes=[5, 8, 1, 3] * 5), Dim("batch", min=1, max=8)
    options = {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.01}
    trainer = follow(module, batches, device, "sgd", shapes=({0: size}, {0: size}), **options)

    before, (x, labels) = trainer.state_dict(), batches[0]
    with pytest.raises(rushlight.Error, match="the loss is nan in step 21"):
        trainer.step(x * torch.nan, labels)
    torch.testing.assert_close(trainer.state_dict(), before, rtol=0, atol=0)


@pytest.mark.slow
def test_a_transformer_whose_loss_is_taken_in_pieces(device, monkeypatch):
    monkeypatch.setattr(losses, "MOST_LOGITS", 24 * 8)
    batches = [tuple(torch.randint(24, (2, 2, 12))) for _ in range(20)]
    # A key's bias has no gradient but rounding errors, which a smaller epsilon would turn into whole steps.
    trainer = follow(Language(), batches, device, "adamw", lr=0.01, eps=1e-4)
    steps = [step.op for step in trainer._training.executable.plan.methods["backward"].steps]
    assert (steps.count("After"), steps.count("AttentionGradient")) == (3, 3)


@pytest.mark.heavy
def test_a_transformers_model_by_keywords(device):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = AutoConfig.for_model("llama", vocab_size=24, num_hidden_layers=1, use_cache=False, **sizes)
    model, tokens = AutoModelForCausalLM.from_config(config).train(), torch.randint(24, (2, 8))
    batch = {"input_ids": tokens, "labels": tokens}
    trainer = rushlight.Trainer(model, kwargs=batch, optimizer="sgd", lr=0.5, device=device)
    reference = torch.optim.SGD(model.parameters(), 0.5)
    for _ in range(3):
        (loss := model(**batch).loss).backward()
        assert trainer.step(**batch) == pytest.approx(loss.item(), rel=1e-4)
        reference.step()
        reference.zero_grad()
    torch.testing.assert_close(trainer.state_dict(), dict(model.state_dict()), rtol=0, atol=1e-4)


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, dy):
        return -0.5 * dy


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.scale = nn.Parameter(torch.randn(4)), nn.Parameter(torch.tensor(2.0))
        self.register_buffer("average", torch.zeros(4))

    def forward(self, x):
        with torch.no_grad():
            target = self.weight.flip(0) + self.average
            self.average = 0.5 * self.average + x.mean(0)
        return ((Reversed.apply(self.weight) * x - target) * self.scale).square().mean()


@pytest.mark.slow
def test_custom_gradients_no_grad_blocks_and_assigned_buffers_are_followed(device):
    batches = [(torch.randn(3, 4),) for _ in range(4)]
    follow(Odd(), batches, device, "sgd", lr=0.01, momentum=0.5, dampening=0.3)


class Dropping(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(4000))

    def forward(self, x):
        return functional.dropout(self.weight + x, 0.25).sum()


@pytest.mark.slow
def test_dropout_masks_the_gradient_as_it_did_the_loss_and_resumes_its_draws(device, tmp_path):
    x = torch.ones(4000)
    trainer = rushlight.Trainer(Dropping(), (x,), optimizer="sgd", lr=0.75, device=device)
    loss = trainer.step(x)
    first = trainer.state_dict()["weight"]
    assert first.unique().tolist() == pytest.approx([-1, 0])
    assert loss == pytest.approx(-first.sum().item() / 0.75, rel=1e-4) == pytest.approx(4000, rel=0.05)
    trainer.save(tmp_path / "run")
    trainer.step(x)
    second = trainer.state_dict()["weight"]
    assert second.unique().tolist() == pytest.approx([-2, -1, 0])
    trainer.resume(tmp_path / "run")
    trainer.step(x)
    assert torch.equal(trainer.state_dict()["weight"], second)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2))

    def forward(self, x):
        factor = 7 if x.shape[0] == 1 else 1 if x.shape[0] < 5 else 3
        return (x * self.weight.sqrt() + factor).sum()


@pytest.mark.slow
def test_a_path_that_was_not_traced_and_an_infinite_gradient_are_refused(device):
    shapes = ({0: Dim.AUTO(max=8)},)
    trainer = rushlight.Trainer(Branching(), (torch.ones(3, 2),), dynamic_shapes=shapes, device=device)
    for size, message in ((1, "another path"), (6, "dimension 0|assumed"), (2, "gradients are not finite")):
        with pytest.raises(rushlight.Error, match=message):
            trainer.step(np.ones((size, 2), np.float32))


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Linear(2, 2), r"loss first.*shape \[2\]"),
        (nn.Linear(2, 1).requires_grad_(False), "nothing to train"),
        (len, "expected a torch.nn.Module"),
    ],
)
def test_a_module_that_cannot_be_trained_is_refused(module, message, device):
    with pytest.raises(rushlight.Error, match=message):
        rushlight.Trainer(module, (torch.ones(2),), device=device)
