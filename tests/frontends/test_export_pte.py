"""`rushlight.export_pte`, and what `load` makes of the stock exporter's files."""

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import rushlight
from rushlight.frontends.pte.names import outer_name
from rushlight.ops import LOWERINGS
from rushlight.testing.golden import Function
from tests.ops.programs import Accumulator


def round_trip(module, inputs, device, **options):
    return rushlight.load(rushlight.export_pte(module, inputs, **options), device=device)


def test_a_bare_sequential_with_batch_norm(device):
    module = torch.nn.Sequential(torch.nn.Conv2d(2, 2, 1), torch.nn.BatchNorm2d(2)).eval()
    x = torch.randn(1, 2, 3, 3)
    assert_close(round_trip(module, (x,), device)(x), module(x))


def test_attention_with_its_infinite_mask(device):
    module = Function(lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, is_causal=True))
    x = torch.randn(1, 2, 3, 4)
    assert_close(round_trip(module, (x,), device)(x), module(x), atol=1e-5, rtol=1e-4)


def test_scalar_inputs_are_dynamic_or_checked(device):
    module, x = Function(lambda x, n, k, flag: x * n + k if flag else x), torch.ones(2)
    program = round_trip(module, (x, 3, 2, True), device, dynamic_shapes=((None, Dim.DYNAMIC, None, None),))
    assert program(x, 5, 2, True).tolist() == [7, 7]
    with pytest.raises(rushlight.Error, match="input 2 was 2"):
        program(x, 5, 3, True)
    with pytest.raises(rushlight.Error, match="input 3 was True"):
        program(x, 5, 2, False)


@pytest.mark.parametrize("function", [torch.linalg.cross, lambda a, b: a.roll(1, 0) * 2])
def test_ops_that_start_from_no_tensor(function, device):
    inputs = torch.randn(2, 3), torch.randn(2, 3)
    assert_close(round_trip(Function(function), inputs, device)(*inputs), function(*inputs))


def test_an_input_changed_in_place_is_an_extra_first_result(device):
    x = torch.tensor([-1.0, 2.0])
    changed, result = round_trip(Function(lambda x: x.relu_() * 3), (x,), device)(x)
    assert (x.tolist(), changed.tolist(), result.tolist()) == ([-1, 2], [0, 2], [0, 6])


def test_results_in_a_structure_that_the_exporter_cannot_write(device):
    x = torch.randn(2, 3)
    assert_close(round_trip(Function(lambda x: x.max(1)), (x,), device)(x), tuple(x.max(1)))


def test_a_size_needs_a_bound():
    with pytest.raises(rushlight.Error, match="max="):
        rushlight.export_pte(torch.nn.ReLU(), (torch.ones(4),), dynamic_shapes=({0: Dim("n")},))


def test_methods_metadata_and_external_weights(device, tmp_path):
    from rushlight.frontends.export.exporter import exir, mended_exporter

    layer, x = torch.nn.Linear(3, 2), torch.randn(4, 3)
    methods = {"plain": layer, "squashed": torch.nn.Sequential(layer, torch.nn.Tanh())}
    with mended_exporter():
        programs = {name: torch.export.export(module, (x,)) for name, module in methods.items()}
        edge = exir.to_edge(programs, constant_methods={"width": 2, "ids": [4, 5], "table": torch.ones(2)})
        written = edge.to_executorch(exir.ExecutorchBackendConfig(external_constants=True))
        written.write_tensor_data_to_file(tmp_path)
    with pytest.raises(rushlight.Error, match=r"\.ptd"):
        rushlight.load(written.buffer, device=device)
    program = rushlight.load(written.buffer, data=list(tmp_path.glob("*.ptd")), device=device)
    for name, module in methods.items():
        assert_close(program.load_method(name).execute([x])[0], module(x))
    assert program.load_method("width").execute([]) == [2]
    assert program.load_method("ids").execute([]) == [4, 5]
    assert program.load_method("table").execute([])[0].tolist() == [1, 1]


def test_a_buffer_mutated_inside_a_delegate_is_refused(device, monkeypatch):
    from rushlight.frontends.export import exporter

    monkeypatch.setattr(exporter, "Partitioner", exporter.VulkanPartitioner)
    with pytest.raises(rushlight.Error, match="mutated buffer"):
        round_trip(Accumulator(), (torch.ones(2),), device)


def test_every_out_variant_finds_its_lowering():
    def operands(schema):
        placement = ("dtype", "layout", "device", "pin_memory")
        return [(a.name, str(a.type)) for a in schema.arguments if not a.is_out and a.name not in placement]

    wrong, count = [], 0
    for name in LOWERINGS:
        namespace, _, rest = name.partition(".")
        base, _, overload = rest.partition(".")
        schemas = torch._C._jit_get_schemas_for_operator(f"aten::{base}") if namespace == "aten" else []
        functional = [operands(schema) for schema in schemas if schema.overload_name == overload]
        for schema in schemas:
            if any(a.is_out for a in schema.arguments) and operands(schema) in functional:
                found, has_outs = outer_name(f"{schema.name}.{schema.overload_name}")
                count += 1
                if (
                    not has_outs
                    or found not in LOWERINGS
                    or LOWERINGS[found].function is not LOWERINGS[name].function
                ):
                    wrong.append((schema.name, schema.overload_name, found))
    assert count > 100
    assert not wrong, str(wrong)
