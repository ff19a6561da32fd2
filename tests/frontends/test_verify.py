"""`rushlight.verify` names the first op that diverges from eager PyTorch."""

import math

import numpy as np
import pytest
import torch

import rushlight
from rushlight.api.verify import relative_error
from rushlight.ops import LOWERINGS
from tests.ops.programs import Accumulator


def network():
    torch.manual_seed(0)
    return torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2))


def test_a_sound_model_agrees(device):
    report = rushlight.verify(network(), (torch.randn(3, 4),), device=device)
    assert report.ok
    assert report.op is None
    assert report.error < 1e-5


def test_a_broken_lowering_is_named_with_its_module(device, monkeypatch):
    monkeypatch.setitem(LOWERINGS, "aten.tanh", LOWERINGS["aten.relu"])
    report = rushlight.verify(network(), (torch.randn(3, 4),), device=device)
    assert not report
    assert report.op == "aten.tanh"
    assert "module 1" in str(report)


def test_the_module_keeps_its_state(device):
    module = Accumulator()
    assert rushlight.verify(module, (torch.ones(2),), device=device).ok
    assert module.total.tolist() == [1, 2]


@pytest.mark.parametrize(
    ("actual", "expected", "error"),
    [
        ([1.0, 4.5], [1.0, 4.0], 0.125),
        ([math.nan, -math.inf], [math.nan, -math.inf], 0),
        ([math.nan], [1.0], math.inf),
        ([1.0], [math.inf], math.inf),
        ([1000001], [1000000], math.inf),
        ([1.0], [[1.0]], math.inf),
        ([], [], 0),
    ],
)
def test_relative_error(actual, expected, error):
    assert relative_error(np.array(actual), np.array(expected)) == error
