"""What an export assumes of sizes, state and memory holds or is refused, by `compile` and by a `.pte`."""

import json
from types import SimpleNamespace

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import rushlight
from rushlight import ir
from rushlight.frontends.recorded_guards import METHOD, with_recorded_guards
from rushlight.testing.golden import Function
from tests.support.graphs import dim, graph_of


@pytest.fixture(params=["compile", "pte"])
def build(request, device):
    def built(module, *examples, shapes=None):
        if not isinstance(module, torch.nn.Module):
            module, shapes = Function(module), shapes and (shapes,)
        if request.param == "compile":
            return rushlight.compile(module, examples, dynamic_shapes=shapes, device=device)
        program = rushlight.load(rushlight.export_pte(module, examples, dynamic_shapes=shapes), device=device)
        assert program.method_names == {"forward"}
        return program

    return built


@pytest.mark.parametrize("hint", [Dim.DYNAMIC, Dim.AUTO])
@torch.no_grad()
def test_a_size_with_no_minimum_may_be_one(build, hint):
    layer, x = torch.nn.Linear(3, 2), torch.randn(1, 3)
    assert_close(build(layer, torch.ones(4, 3), shapes=({0: hint(max=16)},))(x), layer(x))


@pytest.mark.parametrize(
    ("function", "size"),
    [
        (lambda x: x * 2 if x.shape[0] == 1 else x * 3, Dim.AUTO(max=9)),
        (lambda x: x[:2].sum(0) / x[:2].shape[0], Dim("n", min=1, max=9)),
    ],
)
def test_a_size_of_one_is_refused_if_the_trace_does_not_hold_there(build, function, size):
    program, x = build(function, torch.zeros(4), shapes=({0: size},)), torch.randn(3)
    assert_close(program(x), function(x))
    with pytest.raises(rushlight.Error, match=r"another path when a dynamic size .* is 1"):
        program(x[:1])


def test_so_is_a_derived_size_whose_base_is_one(build):
    shapes = ({0: 2 * Dim("half", min=1, max=4)},)
    program = build(lambda x: x * 2 if x.shape[0] == 2 else x * 3, torch.ones(6), shapes=shapes)
    assert program(torch.ones(4)).tolist() == [3] * 4
    with pytest.raises(rushlight.Error, match="another path"):
        program(torch.ones(2))


def test_a_shortcut_for_a_size_of_one_is_no_reason_to_refuse_it(build):
    program = build(
        lambda x: x * 1 if x.shape[0] == 1 else x.cumsum(0), torch.ones(4), shapes=({0: Dim.AUTO(max=9)},)
    )
    assert program(torch.tensor([5.0])).tolist() == [5]


def test_each_size_is_checked_as_it_was_declared(build):
    def function(x, flag, y, z):
        return x.sum() / x.shape[1] + y.sum() / y.shape[0] + z.sum() * (2 if z.shape[0] % 2 == 0 else 3)

    rows = Dim("rows", min=2, max=5)
    shapes = ({0: rows}, None, {0: 2 * rows}, {0: Dim.DYNAMIC(max=8)})

    def inputs(x=(2, 3), y=4, z=2):
        return torch.ones(x), True, torch.ones(y), torch.ones(z)

    program = build(function, *inputs((4, 3), 8, 4), shapes=shapes)
    assert program(*inputs()) == 7
    for sizes in ({"x": (1, 3), "y": 2}, {"x": (2, 2)}, {"y": 6}, {"z": 3}):
        with pytest.raises(rushlight.Error, match=r"must be|what the export assumed"):
            program(*inputs(**sizes))


def test_a_check_of_a_position_lasts(build):
    def window(x, position):
        start = position.item()
        torch._check(start >= 0)
        torch._check(start + 2 <= 5)
        return x.narrow(0, start, 2) * 2

    x = torch.arange(5.0)
    program = build(window, x, torch.tensor([1]))
    assert program(x, torch.tensor([3])).tolist() == [6, 8]
    with pytest.raises(rushlight.Error, match=r"assertions|at most"):
        program(x, torch.tensor([4]))


def test_an_assertion_about_a_tensor_lasts(build):
    def function(classes, x):
        torch._assert_async(x.sum() > 0, "the weights must be positive")
        return torch.nn.functional.one_hot(classes, 3) * x

    classes, x = torch.tensor([2, 0]), torch.ones(3)
    program = build(function, classes, x)
    for inputs in ((classes + 1, x), (classes - 1, x), (classes, -x)):
        with pytest.raises(rushlight.Error, match=r"assertions|out of range"):
            program(*inputs)
    assert program(classes, x).tolist() == [[0, 0, 1], [1, 0, 0]]


def test_strides_through_a_view_are_refused(build):
    with pytest.raises(rushlight.Error, match="applied to a view"):
        build(lambda x: x.t().as_strided((2, 3), (1, 2)), torch.arange(12.0).view(3, 4))


@pytest.mark.parametrize("view", [lambda x: x.expand(3, 4), lambda x: x.unfold(0, 3, 1)])
def test_so_is_a_write_to_elements_that_share_memory(build, view):
    with pytest.raises(rushlight.Error, match="its elements share memory"):
        build(lambda x, mask: view(x * 2).masked_fill_(mask, 7), torch.ones(4), torch.tensor(True))


class Holder(torch.nn.Module):
    """`step` takes the module and an input."""

    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        self.step = step
        for name, tensor in dict(buffers).items():
            self.register_buffer(name, tensor)
        vars(self).update(attributes)

    def forward(self, x):
        return self.step(self, x)


def adds(module, x):
    module.total = module.total + x
    return module.total


def counts(module, x):
    module.cache.calls += 1
    return x * module.cache.calls


def appends(module, x):
    module.seen.append(x)
    return sum(module.seen)


def remembers_the_first(module, x):
    module.first = x if module.first is None else module.first
    return x - module.first


@pytest.mark.parametrize(
    ("module", "name"),
    [
        (Holder(adds, total=torch.zeros(2)), "self.total"),
        (torch.nn.Sequential(Holder(counts, cache=SimpleNamespace(calls=0))), "self.0.cache.calls"),
        (Holder(appends, seen=[]), "self.seen"),
        (Holder(remembers_the_first, first=None), "self.first"),
    ],
)
@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_state_in_a_plain_attribute_is_refused_by_name(module, name):
    x = torch.zeros(2)
    for function in (rushlight.compile, rushlight.verify, rushlight.export_pte):
        with pytest.raises(rushlight.Error, match=f"carries {name} from one call"):
            function(module, (x,))
    assert module(x + 1).tolist() in ([1, 1], [0, 0])  # As on a first call.


@pytest.mark.filterwarnings("ignore:The tensor attribute")
def test_attributes_that_change_no_result_are_no_state(device):
    def step(module, x):
        module.table = torch.arange(2.0) if module.table is None else module.table.to(x.dtype)
        module.latest, module.calls = x, module.calls + 1
        module.total = module.total + x
        return module.total + module.table

    module, x = Holder(step, {"total": torch.zeros(2)}, table=None, calls=0), torch.ones(2)
    program = rushlight.compile(module, (x,), device=device)
    assert [program(x).tolist() for _ in range(2)] == [[1, 2], [2, 3]]
    assert (module.table, module.calls, module.total.tolist()) == (None, 0, [0, 0])


def sharing(kind):
    """A module that writes `a` and returns `b`."""
    memory = torch.arange(8.0)
    a, b = {"apart": memory.view(2, 4), "overlapping": (memory[1:5], memory[::2])}.get(kind, [memory[4:]] * 2)
    buffers = {"cache": {"k": a}, "attribute": {}}.get(kind, {"a": a, "b": b})

    def step(module, x):
        holder = module.cache if kind in ("cache", "attribute") else module
        holder.a.add_(x)
        return holder.b + holder.a * 100

    return Holder(step, buffers, cache=SimpleNamespace(a=a, b=b))


@pytest.mark.parametrize("kind", ["cache", "attribute", "same", "overlapping", "apart"])
def test_tensors_that_share_memory_see_each_others_changes(build, kind):
    module, x = sharing(kind), torch.ones(4)
    program = build(module, x)
    assert [program(x).tolist() for _ in range(3)] == [module(x).tolist() for _ in range(3)]


def test_assigning_to_one_of_two_buffers_on_one_tensor_is_refused():
    zeros = torch.zeros(2)
    module = Holder(lambda module, x: adds(module, x) + module.other, {"total": zeros, "other": zeros})
    with pytest.raises(rushlight.Error, match="share memory"):
        rushlight.compile(module, (zeros,))


@pytest.mark.slow
@torch.no_grad()
def test_transformers_static_cache(device):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=32, hidden_size=16, intermediate_size=16, num_hidden_layers=1, num_attention_heads=2
    )
    model = transformers.LlamaForCausalLM(config).eval()
    model.generation_config = transformers.GenerationConfig(
        use_cache=True, cache_implementation="static", cache_config={"batch_size": 1, "max_cache_len": 8}
    )
    module, tokens = transformers.TorchExportableModuleWithStaticCache(model), torch.tensor([[3, 9, 4]])
    steps = [{"input_ids": tokens[:, [i]], "cache_position": torch.tensor([i])} for i in range(3)]
    program = rushlight.compile(module, kwargs=steps[0], device=device)
    logits = torch.cat([program(**step) for step in steps], 1)
    assert_close(logits, model(tokens, use_cache=False).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    "guards",
    [
        None,
        [[1, 2]],
        [[["axis", 5, 0], 1, ""]],
        [[["element", 0, 0], 1, ""]],
        [[["pow", 2, 2], 1, ""]],
        [[0.5, 1, ""]],
    ],
)
def test_damaged_guards_are_refused(guards):
    holder = ir.Graph((), (), literals={0: json.dumps({"version": 1, "guards": guards})})
    with pytest.raises(rushlight.Error, match="damaged"):
        with_recorded_guards({"forward": graph_of(lambda x: -x, (dim("n", 4),)), METHOD: holder})
