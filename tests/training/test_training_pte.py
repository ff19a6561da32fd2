"""`Trainer` on training `.pte` files, and what every trainer does: saving, resuming and failing safely."""

import sys
from unittest import mock

import numpy as np
import pytest
import safetensors.numpy

import rushlight
from rushlight.tasks.train import checkpoint
from tests.support.interrupts import interrupt_submission
from tests.support.processes import output_of
from tests.support.pte_writer import Delegate, Method, pte

XOR = [(np.array([[a, b]], np.float32), np.array([a ^ b])) for a in (0, 1) for b in (0, 1)]

WITHOUT_TORCH = """
import sys
sys.modules["torch"] = sys.modules["executorch"] = None
import rushlight
trainer = rushlight.Trainer(sys.argv[1], data=sys.argv[2], lr=0.05, gradient_accumulation_steps=4)
for _ in range(150):
    losses = [trainer.step([[a, b]], [a ^ b]) for a in (0, 1) for b in (0, 1)]
print(max(losses))
"""


def export_xor(folder, *options):
    from executorch.extension.training.examples.XOR import export_model

    with mock.patch.object(sys, "argv", ["export_model", "--outdir", str(folder), *options]):
        export_model.main()
    return folder / "xor.pte"


@pytest.fixture(scope="module")
def xor(tmp_path_factory):
    return export_xor(tmp_path_factory.mktemp("xor"))


def run(trainer, start, stop):
    return [trainer.step(*XOR[number % 4]) for number in range(start, stop)]


def assert_same(a, b):
    assert list(a) == list(b)
    for name in a:
        np.testing.assert_array_equal(a[name], b[name], name)


@pytest.mark.slow
def test_xor_is_learned_without_torch(tmp_path):
    file = export_xor(tmp_path, "--external")
    assert float(output_of("-c", WITHOUT_TORCH, file, tmp_path / "xor.ptd")) < 0.05


def test_it_follows_eager_pytorch_and_leaves_frozen_parameters(xor, device):
    import torch
    from executorch.extension.training.examples.XOR.model import Net, TrainingNet

    trainer = rushlight.Trainer(xor, optimizer="sgd", lr=0.5, frozen=["net.linear2"], device=device)
    eager = TrainingNet(Net())
    eager.load_state_dict({name: torch.from_numpy(x) for name, x in trainer.state_dict().items()})
    reference = torch.optim.SGD(eager.net.linear.parameters(), 0.5)
    for batch in XOR * 5:
        (loss := eager(*map(torch.from_numpy, batch))[0]).backward()
        assert trainer.step(*batch) == pytest.approx(loss.item(), abs=1e-5)
        reference.step()
        reference.zero_grad()
    for name, x in trainer.state_dict().items():
        np.testing.assert_allclose(x, eager.state_dict()[name], atol=1e-5)


@pytest.mark.heavy
def test_a_convolutional_file_follows_eager_pytorch(device):
    import torch
    from executorch.exir import to_edge
    from executorch.extension.training.examples.XOR.model import TrainingNet
    from torch import nn
    from torch.export.experimental import _export_forward_backward

    torch.manual_seed(0)
    layers = nn.Conv2d(2, 1, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(4, 3)
    eager, batch = TrainingNet(nn.Sequential(*layers)), (torch.randn(4, 2, 6, 6), torch.randint(3, (4,)))
    file = to_edge(_export_forward_backward(torch.export.export(eager, batch))).to_executorch().buffer
    trainer = rushlight.Trainer(file, optimizer="sgd", lr=0.3, device=device)
    reference = torch.optim.SGD(eager.parameters(), 0.3)
    for _ in range(5):
        (loss := eager(*batch)[0]).backward()
        assert trainer.step(*batch) == pytest.approx(loss.item(), abs=1e-5)
        reference.step()
        reference.zero_grad()
    for name, x in trainer.state_dict().items():
        np.testing.assert_allclose(x, eager.state_dict()[name], atol=1e-5)


@pytest.mark.parametrize("stop", [6, 7], ids=["after an update", "between updates"])
def test_a_resumed_run_equals_an_unbroken_one(xor, stop, device, tmp_path):
    first, second = (rushlight.Trainer(xor, gradient_accumulation_steps=2, device=device) for _ in range(2))
    first.lr = 0.03
    run(first, 0, stop)
    first.save(tmp_path / "run")
    second.resume(tmp_path / "run")
    assert (second.steps, second.lr) == (3, 0.03)
    assert run(second, stop, 14) == run(first, stop, 14)
    assert_same(first.state_dict(), second.state_dict())


def test_a_failed_or_interrupted_step_changes_nothing(xor, device, monkeypatch):
    troubled, calm = (rushlight.Trainer(xor, lr=0.1, device=device) for _ in range(2))
    assert run(troubled, 0, 2) == run(calm, 0, 2)
    for inputs, message in (
        (([[np.nan, 0]], [0]), "the loss is nan in step 3"),
        (([[0, 0]], [2]), "out of range"),
        (([[0, 0, 0]], [0]), "dimension 1"),
        (([[0, 0]],), "takes 2 inputs"),
    ):
        with pytest.raises(rushlight.Error, match=message):
            troubled.step(*inputs)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        interrupt_submission(patch, device._gpu, 1)
        troubled.step(*XOR[0])
    assert run(troubled, 2, 6) == run(calm, 2, 6)
    assert_same(troubled.state_dict(), calm.state_dict())


def test_a_checkpoint_that_does_not_fit_is_refused(xor, device, tmp_path, monkeypatch):
    trainer, path = rushlight.Trainer(xor, device=device), tmp_path / "run"
    run(trainer, 0, 1)
    before = trainer.state_dict()

    def refused(message):
        with pytest.raises(rushlight.Error, match=message):
            trainer.resume(path)

    refused("no such file")
    rushlight.Trainer(xor, optimizer="sgd", device=device).save(path)
    refused("differs from this run in 'net.linear.bias:exp_avg'")
    safetensors.numpy.save_file(before, path)
    refused("not a checkpoint")
    with monkeypatch.context() as patch:
        patch.setattr(checkpoint, "VERSION", "2")
        trainer.save(path)
    refused("version 2")
    trainer.save(path)
    whole = path.read_bytes()
    for damaged in (whole[:-9], whole[:-1] + bytes([whole[-1] ^ 1]), b""):
        path.write_bytes(damaged)
        refused("damaged")
    with pytest.raises(rushlight.Error, match="cannot write"):
        trainer.save(tmp_path / "missing" / "run")
    assert_same(trainer.state_dict(), before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizer": "adam"}, "'adamw' or 'sgd'"),
        ({"momentum": 0.9}, "those of adamw are betas"),
        ({"betas": (0.9, 1)}, "below 1"),
        ({"lr": float("nan")}, "lr must be"),
        ({"optimizer": "sgd", "nesterov": True}, "needs a momentum"),
        ({"max_grad_norm": 0}, "None"),
        ({"gradient_accumulation_steps": 0}, "from 1 up"),
        ({"frozen": ["net.line"]}, "names like net.linear.weight"),
        ({"frozen": ["net"]}, "nothing to train"),
    ],
)
def test_a_bad_option_is_named(xor, options, message, device):
    with pytest.raises(rushlight.Error, match=message):
        rushlight.Trainer(xor, device=device, **options)


def test_a_delegates_adamw_step_keeps_its_state_and_is_no_training_file(device):
    import torch

    delegate, method = Delegate(), Method()
    held = [delegate.constant(np.full(5, x, np.float32)) for x in (1, 0, 0)]
    results = [delegate.tensor([5]) for _ in held]
    arguments = [*held, delegate.input([5]), 0.1, 0.9, 0.99, 1e-8, 0.5, 0.1, 0.01, results]
    delegate.calls.append(
        (None, "et_vk.adamw_step.default", np.array(delegate._positions(arguments), np.int32))
    )
    result = method.delegate(delegate.returns(results[0]).blob(), method.input([5]), shape=[5])
    file = pte(forward=method.returns(result))

    expected = torch.ones(5, dtype=torch.float64, requires_grad=True)
    expected.grad = torch.arange(-2.0, 3, dtype=torch.float64)
    torch.optim.AdamW([expected], 0.1, (0.9, 0.99), weight_decay=0.5).step()
    program, gradient = rushlight.load(file, device=device), expected.grad.float().numpy()
    np.testing.assert_allclose(program(gradient), expected.detach(), atol=1e-6)
    assert program(gradient)[2] == pytest.approx(0.95**2)
    with pytest.raises(rushlight.Error, match="holds no gradients"):
        rushlight.Trainer(file, device=device)
