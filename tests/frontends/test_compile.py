"""`rushlight.compile`: a program is called as its module was."""

import numpy as np
import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

import rushlight
from rushlight.frontends import export
from rushlight.testing.golden import Function
from tests.ops.llama import Cached


@torch.library.custom_op("rushlight_test::first", mutates_args=())
def first(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


@torch.library.custom_op("rushlight_test::second", mutates_args=())
def second(x: torch.Tensor) -> torch.Tensor:
    return x.clone()


first.register_fake(torch.empty_like)
second.register_fake(torch.empty_like)


class Nested(torch.nn.Module):
    def forward(self, pair, *, shift, double):
        total = pair["a"] + pair["b"][0] + shift
        return {"total": total * 2 if double else total, "rest": (None, pair["a"], 7)}


class Counter(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.tensor([1.0, 2.0, 3.0]))

    def forward(self, x):
        self.seen[1:] += x
        return self.seen * 1


def test_arguments_and_results_keep_their_structure(device):
    a, b, shift = torch.randn(3, 4).unbind()
    args, kwargs = ({"a": a, "b": [b]},), {"shift": shift, "double": True}
    program = rushlight.compile(Nested(), args, kwargs, device=device)
    result = program({"b": [b], "a": a}, double=True, shift=shift)
    assert_close(result, Nested()(*args, **kwargs))
    as_numpy = program({"a": a.numpy(), "b": [b.numpy()]}, shift=shift.numpy(), double=True)
    assert isinstance(as_numpy["total"], np.ndarray)
    with pytest.raises(rushlight.Error, match="double was True"):
        program(*args, shift=shift, double=False)
    with pytest.raises(rushlight.Error, match=r"laid out as the examples.*shift="):
        program(*args)


class Masked(torch.nn.Module):
    def forward(self, input_ids, Mask, extras=None):
        return input_ids * 10 + Mask.sum() + extras["bias"]


def test_a_bundle_follows_the_signature_and_takes_keywords(device, tmp_path):
    ids, mask, extras = torch.tensor([1, 2]), torch.tensor([3, 4]), {"bias": torch.tensor(100)}
    examples = {"extras": extras, "Mask": mask, "input_ids": ids}
    shapes = {"extras": {"bias": None}, "Mask": {0: Dim("keys", max=4)}, "input_ids": None}
    program = rushlight.compile(Masked(), kwargs=examples, dynamic_shapes=shapes, device=device)
    program.bundle(tmp_path)
    loaded, bias = rushlight.load(tmp_path, device=device), extras["bias"]
    results = [
        program(ids, mask, extras),
        program.load_method("forward").execute([bias, mask, ids])[0],
        loaded(ids, mask, bias),
        loaded(ids, extras_bias=bias, Mask=torch.tensor([3, 3, 1])),
    ]
    assert [result.tolist() for result in results] == [[117, 127]] * 4
    with pytest.raises(rushlight.Error, match=r"by name are \['Mask', 'extras_bias'\]"):
        loaded(ids, input_ids=ids, Mask=mask)


def test_a_positional_example_may_be_passed_by_keyword(device):
    program = rushlight.compile(torch.nn.ReLU(), (torch.ones(2),), device=device)
    assert program(input=torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


def test_what_a_float64_input_loses_is_said(device, caplog):
    times = torch.arange(3, dtype=torch.float64)
    program = rushlight.compile(Function(lambda x, t: t - t[0] + x), (times, times), device=device)
    caplog.clear()
    assert_close(program(times / 3, times / 7), times * 10 / 21, atol=1e-6, rtol=0)
    assert not caplog.messages
    for lost in (times + 1.7e9, times * 1e300):
        with pytest.raises(rushlight.Error, match=r"input 1 is float64.* becomes (1700000000.0|inf)"):
            program(times, lost)
    for _ in range(2):
        program(times * 1e-9 + 1, times * 1e6 + 1.7e9 + 1)
    assert [message.split(" is ")[0] for message in caplog.messages] == [
        "rushlight: input 0",
        "rushlight: input 1",
    ]


def test_bytes_that_pytorch_rounds_otherwise_differ_by_one_at_most(device):
    def function(x):
        resized = [
            torch.nn.functional.interpolate(x, size, mode=mode, antialias=antialias)
            for mode in ("bilinear", "bicubic")
            for size, antialias in (((11, 13), False), ((11, 7), True))
        ]
        return *resized, torch.linspace(4.3, 50, 50, dtype=torch.uint8)

    x = torch.randint(256, (1, 3, 8, 9), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    assert_close(rushlight.compile(Function(function), (x,), device=device)(x), function(x), atol=1, rtol=0)


def test_keyword_examples_must_be_a_dict(device):
    with pytest.raises(rushlight.Error, match="kwargs must be a dict"):
        rushlight.compile(Function(torch.neg), (torch.ones(2),), "model.pte", device=device)


def test_one_example_passed_twice_is_two_inputs(device):
    x = torch.ones(2)
    assert rushlight.compile(Function(torch.sub), (x, x), device=device)(x * 3, x).tolist() == [2, 2]


def test_state_lasts_until_reset_and_leaves_the_module_alone(device):
    module, x = Counter(), torch.ones(2)
    program = rushlight.compile(torch.export.export(module, (x,)), device=device)
    assert [program(x).tolist() for _ in range(2)] == [[1, 3, 4], [1, 4, 5]]
    assert module.seen.tolist() == [1, 2, 3]
    module.seen.zero_()
    program.reset()
    assert program(x).tolist() == [1, 3, 4]


def test_custom_ops_write_their_caches(device):
    import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401

    steps = [(torch.tensor([at]), *(torch.randn(1, 2, heads, 8) for heads in (4, 2, 2))) for at in (0, 2)]
    for module in (Cached(), Cached(one_op=True)):
        program = rushlight.compile(module, steps[0], device=device, kv_cache="f32")
        for inputs in steps:
            assert_close(program(*inputs), module(*inputs), atol=1e-4, rtol=1e-4)


def test_an_input_changed_in_place_is_written_back(device):
    x = torch.tensor([-1.0, 2.0])
    program = rushlight.compile(Function(lambda x: x.relu_() + 1), (x,), device=device)
    assert x.tolist() == [-1, 2]
    assert (program(x).tolist(), x.tolist()) == ([1, 3], [0, 2])


def test_an_input_changed_in_place_must_be_writable_and_apart(device):
    x = torch.ones(4)
    program = rushlight.compile(Function(lambda x, y: x.add_(1) + y), (x[:2], x[2:]), device=device)
    for inputs in ((x[:2], x[1:3]), (np.broadcast_to(np.float32(1), 2), x[2:])):
        with pytest.raises(rushlight.Error, match="changes input 0 in place"):
            program(*inputs)
    assert (program(x[::2], x[1::2]).tolist(), x.tolist()) == ([3, 3], [2, 1, 2, 1])


def test_tied_weights_are_uploaded_once():
    embedding, head = torch.nn.Embedding(8, 4), torch.nn.Linear(4, 8, bias=False)
    head.weight = embedding.weight
    program = export.capture(torch.nn.Sequential(embedding, head), (torch.tensor([1, 2]),), None, None)
    graph = export.trace_program(export.decompose(program), None)
    assert len({node.op.key for node in graph.nodes() if hasattr(node.op, "key")}) == 1


def test_derived_sizes_and_arithmetic_on_sizes(device):
    def halves(x, y):
        return x.view(-1, 2).sum(1) / x.shape[0] ** 0.5 + y[1:], x.shape[0] // 2

    half = Dim("half", min=1, max=8)
    shapes = (({0: 2 * half}, {0: half + 1}),)
    program = rushlight.compile(
        Function(halves), (torch.ones(8), torch.ones(5)), dynamic_shapes=shapes, device=device
    )
    x, y = torch.randn(6), torch.randn(4)
    result, count = program(x, y)
    assert_close(result, halves(x, y)[0])
    assert count == 3
    for lengths in ((7, 4), (6, 5)):
        with pytest.raises(rushlight.Error):
            program(*map(torch.ones, lengths))


def test_a_branch_on_a_size_guards_the_call(device):
    module = Function(lambda x: x * 2 if x.shape[0] % 2 == 0 else x * 3)
    program = rushlight.compile(
        module, (torch.ones(4),), dynamic_shapes=(({0: Dim.DYNAMIC(max=9)},),), device=device
    )
    assert program(torch.ones(6)).tolist() == [2] * 6
    with pytest.raises(rushlight.Error, match="what the export assumed"):
        program(torch.ones(5))


def test_an_integer_may_be_dynamic(device):
    module, x = Function(lambda x, n: x * n), torch.ones(2)
    program = rushlight.compile(module, (x, 3), dynamic_shapes=((None, Dim.DYNAMIC),), device=device)
    assert program(x, 5).tolist() == [5, 5]


def test_ops_with_a_lowering_stay_whole_and_the_rest_decompose():
    layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    program = export.decompose(export.capture(layer, (torch.ones(1, 3, 8),), None, None))
    names = {str(node.target).removesuffix(".default") for node in program.graph.nodes}
    assert {"aten.linear", "aten.scaled_dot_product_attention"} <= names
    assert "aten.dropout" not in names


def test_decompositions_reach_beyond_core_aten(device):
    def exotic(x, y):
        functional = torch.nn.functional
        return (
            torch.logaddexp(x, y),
            torch.addcmul(x, x, y, value=2),
            torch.einsum("ij,kj->ik", x, y),
            functional.cosine_similarity(x, y),
            functional.smooth_l1_loss(x, y),
            torch.linalg.vector_norm(x, 3, dim=1),
            torch.linalg.cross(x, y),
            torch.logsumexp(x, 0),
            torch.kron(x, y),
            torch.renorm(x, 2, 0, 1),
            torch.special.entr(x.abs()),
        )

    inputs = torch.randn(2, 3), torch.randn(2, 3)
    assert_close(
        rushlight.compile(Function(exotic), inputs, device=device)(*inputs),
        exotic(*inputs),
        atol=1e-4,
        rtol=1e-4,
    )


@pytest.mark.parametrize(
    ("function", "shapes", "message"),
    [
        (lambda x: second(first(x)), None, r"rushlight_test\.first, rushlight_test\.second"),
        (
            lambda x: torch.special.airy_ai(x) + torch.renorm(x[None], 2, 0, 1),
            None,
            r"d: aten\.special_airy_ai;",
        ),
        (lambda x: torch.complex(x, x).sin(), None, "aten.sin: .* complex"),
        (lambda x: torch.linalg.svdvals(x.view(2, 2)), None, "linalg_svd"),
        (lambda x: torch.linalg.det(x[0].expand(65, 65)), None, "the limit is 64"),
        (lambda x: x[1:].as_strided((2,), (1,)), None, "applied to a view"),
        (lambda x: x if x.sum() > 0 else -x, None, "torch.export cannot trace"),
    ],
)
def test_what_cannot_run_is_refused_by_name(function, shapes, message, device):
    with pytest.raises(rushlight.Error, match=message):
        rushlight.compile(Function(function), (torch.ones(4),), dynamic_shapes=shapes, device=device)


def test_bad_arguments_are_explained(device):
    with pytest.raises(rushlight.Error, match=r"nn\.Module"):
        rushlight.compile("model.pte", (), device=device)
    with pytest.raises(rushlight.Error, match=r"tuple, as in \(x,\)"):
        rushlight.compile(torch.nn.ReLU(), torch.ones(2), device=device)
    with pytest.raises(rushlight.Error, match="load the model's weights"):
        rushlight.compile(
            torch.nn.Linear(2, 2, device="meta"), (torch.ones(2, device="meta"),), device=device
        )
