"""Several methods in one program, sizes that grow, and `weights=`."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import rushlight
from rushlight.plan.schema import Role
from rushlight.testing.golden import Function
from tests.support import programs


def held_bytes(program, role=Role.CONSTANT):
    return sum(buffer.size for buffer in program._executable.plan.buffers if buffer.role is role)


class Memory(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.total = nn.Linear(4, 4, bias=False), torch.zeros(4)
        self.register_buffer("count", torch.ones(()))

    def forward(self, x):
        self.total.to("cpu").add_(self.layer(x).sum(0))
        self.count.add_(1)
        return x.shape[0]


class Recall(nn.Module):
    def __init__(self, memory):
        super().__init__()
        self.inner, self.layer = memory, nn.Linear(4, 4, bias=False)  # Its name is taken in the other method.

    def forward(self, *, query):
        return self.layer(self.inner.layer(query)) + self.inner.total / self.inner.count


@torch.no_grad()
def test_methods_share_weights_and_state_in_one_bundle(device, tmp_path):
    recall, x = Recall(memory := Memory()), torch.randn(3, 4)
    modules = {"store": memory, "recall": recall}
    program = rushlight.compile(modules, {"store": (x,)}, {"recall": {"query": x}}, device=device)
    program.bundle(tmp_path)
    assert held_bytes(program) == 2 * 64
    bundled = rushlight.load(tmp_path, device=device)
    for _ in range(2):
        memory(x)
        for each in (program, bundled):
            assert each.load_method("store")(x) == 3
            assert_close(each.load_method("recall")(query=x), recall(query=x))


def test_programs_that_were_saved_apart_share_equal_weights(device):
    def reloaded(module, x):
        torch.export.save(torch.export.export(module, (x,)), file := io.BytesIO())
        return torch.export.load(io.BytesIO(file.getvalue()))

    layer, x = nn.Linear(4, 4, bias=False), torch.randn(2, 4)
    program = rushlight.compile({"one": reloaded(layer, x[0]), "two": reloaded(layer, x)}, device=device)
    assert held_bytes(program) == 64
    assert_close(program.load_method("two")(x), layer(x))


def test_state_that_cannot_be_shared_is_named(device, caplog):
    x, first, second = torch.ones(1, 4), Memory(), Memory()
    rushlight.compile({"a": first, "b": second}, {"a": (x,), "b": (x,)}, device=device)
    assert "separate tensors named count" in caplog.text
    first.total, second.total = (whole := torch.zeros(6))[:4], whole[2:]
    with pytest.raises(rushlight.Error, match="a and b change or read views"):
        rushlight.compile({"a": first, "b": second}, {"a": (x,), "b": (x,)}, device=device)


@pytest.mark.parametrize(
    ("modules", "args", "message"),
    [
        ({}, None, "need names"),
        ({"a": nn.ReLU()}, (1,), "args must be a dict"),
        ({"a": 3}, None, "method a: expected"),
    ],
)
def test_bad_methods_are_explained(modules, args, message, device):
    with pytest.raises(rushlight.Error, match=message):
        rushlight.compile(modules, args, device=device)


def test_a_module_changes_a_tensor_on_the_device_in_place(device):
    x, y = device.tensor(np.ones(2, np.float32)), torch.ones(2)
    program = rushlight.compile(Function(lambda x, y: x.add_(1) * y.mul_(3)), (x, y), device=device)
    assert (program(x, y).numpy().tolist(), x.numpy().tolist(), y.tolist()) == ([6, 6], [2, 2], [3, 3])
    with pytest.raises(rushlight.Error, match="only once"):
        program(x, x)


@torch.no_grad()
def test_a_size_with_no_bound_grows_and_keeps_weights_and_state(device, tmp_path):
    recall, x = Recall(memory := Memory()), torch.randn(3, 4)
    program = rushlight.compile(
        {"store": memory, "recall": recall},
        {"store": (x,)},
        {"recall": {"query": x}},
        dynamic_shapes={"store": [{0: Dim("rows")}], "recall": [{0: Dim.DYNAMIC}]},
        device=device,
    )
    eager, plans = copy.deepcopy(recall), []
    memory.layer.weight.zero_()  # The device has its copy already.
    for rows in (2, 4, 5, 8, 1, 300):
        x = torch.randn(rows, 4)
        assert program.load_method("store")(x) == eager.inner(x)
        assert_close(program.load_method("recall")(query=x), eager(query=x), atol=1e-4, rtol=1e-4)
        plans.append(program._executable.plan)
    assert len(set(map(id, plans))) == 3
    with pytest.raises(rushlight.Error, match=r"dimension 0 of the input x .* max="):
        program.bundle(tmp_path)
    program.close()
    with pytest.raises(rushlight.Error, match="closed"):
        program.load_method("store")(torch.ones(600, 4))


def test_random_numbers_go_on_through_growth_and_follow_a_seed(device):
    x, shapes = torch.ones(2), [({0: Dim("n")},)]
    program = rushlight.compile(Function(torch.rand_like), (x,), dynamic_shapes=shapes, device=device)
    draws = []
    for _ in range(2):
        program.manual_seed(7)
        draws.append(torch.cat([program(x), program(torch.ones(9))]))
    assert draws[0].equal(draws[1])
    assert len(draws[0].unique()) == 11


def test_growth_goes_as_far_as_the_device_allows():
    with rushlight.Device(limits={"max-storage-buffer-binding-size": 3 << 12}) as device:
        program = rushlight.compile(
            nn.ReLU(), (torch.ones(2),), dynamic_shapes=[{0: Dim("n")}], device=device
        )
        assert program(torch.ones(3000)).sum() == 3000
        with pytest.raises(rushlight.Error, match="binding limit"):
            program(torch.ones(4000))
        assert program(torch.ones(5)).sum() == 5


@pytest.mark.parametrize(
    ("weights", "bits", "error"), [("f16", 16, 1e-3), ("int8", 8.5, 0.02), ("int4", 4.5, 0.2)]
)
@torch.no_grad()
def test_weights_are_stored_in_fewer_bits(weights, bits, error, gpu_kernels, tmp_path):
    torch.manual_seed(0)
    table, head, ids = nn.Embedding(96, 64), nn.Linear(64, 96, bias=False), torch.tensor([[3, 90, 7]])
    head.weight = table.weight
    model = nn.Sequential(table, nn.Conv1d(3, 8, 1, bias=False), head)
    program = rushlight.compile(model, (ids,), weights=weights, device=gpu_kernels)
    assert held_bytes(program) == 96 * 64 * bits / 8 + 24 * 2
    result, expected = program(ids), model(ids)
    assert error / 20 < (result - expected).norm() / expected.norm() < error
    program.bundle(tmp_path)
    assert_close(rushlight.load(tmp_path, device=gpu_kernels)(ids), result, atol=1e-3, rtol=1e-3)


def test_a_ptes_rows_that_fill_no_block_are_stored_as_f16(device):
    x, halves = programs.rows(), programs.WEIGHT.astype(np.float16).astype(np.float32)
    result = rushlight.load(programs.layer(), weights="int4", device=device)(x)
    np.testing.assert_allclose(result, np.maximum(x @ halves.T + programs.BIAS, 0) * 2, atol=1e-5)
    with pytest.raises(rushlight.Error, match="weights must be"):
        rushlight.load(programs.layer(), weights="int3", device=device)


@pytest.mark.parametrize("weights", ["f16", "int8"])
def test_a_weight_that_does_not_fit_is_refused(weights, device):
    layer = nn.Linear(32, 2)
    layer.weight.data[1, 5] = 1e9
    with pytest.raises(rushlight.Error, match="too large"):
        rushlight.compile(layer, (torch.ones(32),), weights=weights, device=device)


@pytest.mark.slow
@torch.no_grad()
def test_a_torchao_int4_module_stays_4_bit(gpu_kernels):
    from torchao.quantization import IntxWeightOnlyConfig, PerGroup, quantize_

    model, x = nn.Sequential(nn.Linear(128, 16, bias=False)), torch.randn(1, 128)
    quantize_(model, IntxWeightOnlyConfig(torch.int4, PerGroup(32)))
    program = rushlight.compile(model, (x,), device=gpu_kernels)
    assert_close(program(x), model(x), atol=1e-4, rtol=1e-4)
    assert held_bytes(program) <= 128 * 16 * 5 / 8
