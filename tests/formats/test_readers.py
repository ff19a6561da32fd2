"""Files that are valid FlatBuffers, but ask for too much or carry what must not get through."""

import numpy as np
import pytest

import rushlight
from rushlight.formats import files, pte
from rushlight.formats.records import MOST_AXES
from tests.support import programs, pte_writer
from tests.support.fuzzing import around, plan
from tests.support.pte_writer import Delegate, Method
from tests.support.xnnpack_writer import ABSENT, XnnGraph, per_channel, per_group, per_tensor, per_token


def refused(method, match):
    data = pte_writer.pte(forward=method)
    assert len(data) < 1 << 20
    with pytest.raises(rushlight.Error, match=match):
        plan(data)


@pytest.mark.parametrize(
    ("shape", "match"),
    [
        ((1,) * (MOST_AXES + 1), f"the limit is {MOST_AXES}"),
        ((-1, 4), "damaged"),
        ((2**30, 2**30), "damaged"),
        ((2**20, 2**19), "lower the inputs' bounds|binding"),
    ],
)
def test_absurd_shapes(shape, match):
    method = Method()
    refused(method.returns(method.call("aten::relu.out", method.input(shape), shape=(1,))), match)


def chain(length):
    graph = Delegate()
    x = graph.input((2,))
    for _ in range(length):
        x = graph.call("aten.relu.default", x, shape=(2,))
    return graph.returns(x).blob()


def test_a_delegate_counts_each_time_that_it_is_called():
    method = Method()
    method.returns(method.delegate(chain(200), method.input((2,)), shape=(2,)))
    method.calls *= pte.MOST_OPS // 100
    refused(method, r"more than 200\d\d ops")


def test_an_xnnpack_delegate_counts_each_time_that_it_is_called():
    graph, method = XnnGraph(), Method()
    x = graph.input((2,))
    for _ in range(200):
        graph.node("Abs", x, x := graph.tensor((2,)), 0)
    blob = graph.returns(x).blob()
    method.returns(method.delegate(blob, method.input((2,)), shape=(2,), backend="XnnpackBackend"))
    method.calls *= pte.MOST_OPS // 100
    refused(method, r"more than 200\d\d ops")


def test_an_xnnpack_delegate_must_write_every_result_of_its_call():
    graph, method = XnnGraph(), Method()
    graph.input((2,))
    method.returns(method.delegate(graph.blob(), method.input((2,)), shape=(2,), backend="XnnpackBackend"))
    refused(method, "do not match its call")


CODES = np.ones((3, 4), np.int8)


@pytest.mark.parametrize(
    ("weight", "flags", "match"),
    [
        (lambda graph: graph.constant(CODES, per_channel([1, 1])), 0, "too short"),
        (lambda graph: graph.constant(CODES, per_channel([1, 1, 1], axis=2)), 0, "axis 2 of 2"),
        (lambda graph: graph.constant(CODES, per_group([1] * 12, 3)), 0, "scales .* do not fit"),
        (lambda graph: graph.constant(CODES, per_group([1] * 12, 0)), 0, "scales .* do not fit"),
        (lambda graph: graph.constant(CODES, per_tensor(0)), 0, "scales .* do not fit"),
        (lambda graph: graph.constant(CODES, per_token()), 0, "scales .* do not fit"),
        (lambda graph: graph.constant(CODES[0], per_channel([1] * 3), int4_shape=(3, 3)), 0, "too short"),
        (lambda graph: graph.tensor((1,) * (MOST_AXES + 1)), 0, f"the limit is {MOST_AXES}"),
        (lambda graph: graph.tensor((2**30, 2**30)), 0, "damaged"),
        (lambda graph: graph.tensor((3, 4)), 0, "read before it is computed"),
        (lambda graph: 99, 0, "value 99"),
        (lambda graph: graph.constant(CODES.T, per_tensor(1)), 0, "FullyConnected: .* inner sizes"),
        (lambda graph: graph.constant(CODES, per_tensor(1)), 4, "FullyConnected has the flags 0x4"),
    ],
)
def test_damaged_xnnpack_graphs(weight, flags, match):
    graph = XnnGraph()
    x, y = graph.input((2, 4)), graph.tensor((2, 3))
    graph.node("FullyConnected", x, weight(graph), ABSENT, y, flags)
    with pytest.raises(rushlight.Error, match=match):
        plan(graph.returns(y).program())


def test_a_list_counts_each_time_that_it_is_passed():
    method = Method()
    method.returns(method.call("aten::cat.out", [method.input((2,))] * 5000, 0, shape=(10_000,)))
    method.calls *= 100
    refused(method, "operands, which is the limit")


def test_outputs_are_counted():
    method = Method()
    refused(method.returns(*[method.input((2,))] * (pte.MOST_OUTPUTS + 1)), "outputs, and the limit is 16384")


def test_steps_share_the_list_of_the_outputs_that_they_serve():
    method = Method()
    x = method.input((2, 2))
    for axis in (0, 1, 0):
        x = method.call("aten::_softmax.out", x, axis, False, shape=(2, 2))
    first, *others = plan(pte_writer.pte(forward=method.returns(*[x] * 100))).methods["forward"].steps
    assert first.serves == tuple(range(100))
    assert others
    assert all(step.serves is first.serves for step in others)


def test_tables_cannot_share_vectors_without_end():
    method = Method()
    method.returns([method.input((2,))] * 5000)
    method.values += method.values[-1:] * 5000
    refused(method, "far more data than it holds")


def test_delegates_cannot_overlap_without_end():
    method, blob = Method(), (np.frombuffer(chain(200), np.uint8),)
    method.delegates = [("VulkanBackend", None)] * 50
    data = pte_writer.flatbuffer((None, [method.table("forward", 0)], None, [blob] * 50), b"ET12")
    with pytest.raises(rushlight.Error, match="its delegates overlap"):
        plan(data)


def test_a_list_cannot_hold_itself():
    method = Method()
    refused(method.returns([pte_writer.Ref(0)]), "damaged")


def test_an_op_cannot_make_values_without_end():
    graph = Delegate()
    graph.returns(graph.call("aten.unbind_copy.int", graph.input((2**30,)), 0, shape=()))
    with pytest.raises(rushlight.Error, match="the limit is 16384"):
        plan(around(graph.blob()))


def test_a_long_chain_of_views_does_not_explode():
    graph = Delegate()
    x = graph.input((4, 6))
    for _ in range(40):
        x = graph.call("aten.permute_copy.default", x, [1, 0], shape=(6, 4))
        x = graph.call("aten.view_copy.default", x, [4, 6], shape=(4, 6))
    assert max(len(shader.source) for shader in plan(around(graph.returns(x).blob())).shaders) < 200_000


MOVE, JUMP = 3, 4


def jumping(*instructions):
    """Value 0 is a truth that is given, and value 1 is false."""
    method = Method()
    method.input((), "bool")
    method._literal(False)
    method.calls += [(np.uint8(kind), (np.int32(a), np.int32(b))) for kind, a, b in instructions]
    return method


@pytest.mark.parametrize(
    "instructions",
    [[(JUMP, 1, 0)], [(JUMP, 0, -1)], [(JUMP, 0, 9)], [(MOVE, 0, 1)], [(JUMP, 0, 2), (JUMP, 0, 2)]],
    ids=["for ever", "before the start", "past the end", "a stray move", "an else that may not be skipped"],
)
def test_jumps_that_no_exporter_writes_are_refused(instructions):
    refused(jumping(*instructions), "control flow")


def test_branches_nest_only_so_deep():
    opening = [(JUMP, 0, 40 - level) for level in range(20)]
    refused(jumping(*opening, *[(JUMP, 1, 21 + level) for level in range(20)]), "more than 16 deep")


def test_a_weight_that_is_too_short():
    with pytest.raises(rushlight.Error, match=r"float32\[5, 8\] tensor is too short"):
        plan(programs.layer(external=True), pte_writer.ptd(weight=programs.BIAS))


def test_names_reach_no_shader():
    name = "*/ fn injected() {} {{ 7 * 7 }}"
    method = Method()
    total, weight = method.tensor((5,), state=name), method.tensor((5,), external=name)
    updated = method.call("aten::add.out", total, weight, 1, shape=(5,))
    method.call_raw("aten::copy_", total, updated, False, total)
    planned = plan(
        pte_writer.pte(**{name: method.returns(updated, name)}), pte_writer.ptd(**{name: programs.BIAS})
    )
    assert planned.shaders
    assert not any("injected" in shader.source + shader.kernel for shader in planned.shaders)


def test_names_reach_no_terminal_as_control_codes():
    graph = Delegate()
    graph.returns(graph.call("\x1b[2J\nop", shape=()))
    with pytest.raises(rushlight.Error) as raised:
        plan(around(graph.blob()))
    assert "\\x1b[2J\\nop" in str(raised.value)


@pytest.mark.parametrize("mapped", [False, True])
def test_paths_with_spaces_and_accents(tmp_path, device, monkeypatch, mapped):
    monkeypatch.setattr(files, "_SMALLEST_MAPPED", 1 if mapped else 1 << 20)
    model, weights = tmp_path / "mon modèle.pte", tmp_path / "poids 重み.ptd"
    model.write_bytes(programs.layer(external=True))
    weights.write_bytes(programs.layer_weights())
    with rushlight.load(str(model), data=[weights], device=device) as program:
        np.testing.assert_allclose(
            program(programs.rows()), programs.layer_result(programs.rows()), atol=1e-5
        )


def test_data_files_must_agree_on_a_weight(device):
    model, weights = programs.layer(external=True), programs.layer_weights()
    rushlight.load(model, data=[weights, weights], device=device).close()
    with pytest.raises(rushlight.Error, match="other values for 'weight'"):
        rushlight.load(model, data=[weights, pte_writer.ptd(weight=-programs.WEIGHT)], device=device)


@pytest.mark.parametrize("source", [None, 3, "a\0b", "x" * 5000, b"", [b"x"]], ids=lambda x: repr(x)[:8])
def test_what_names_no_file(source):
    with pytest.raises(rushlight.Error):
        rushlight.load(source)
