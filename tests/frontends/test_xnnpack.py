"""XNNPACK delegates, against eager PyTorch, or against ExecuTorch's runtime if they are quantised."""

import copy
import functools
import re
from importlib.resources import files

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils import _pytree as pytree

import rushlight
from rushlight.formats.pte import DelegateCall, read_pte
from rushlight.formats.xn01 import NODE_FIELDS
from rushlight.ops.xnnpack import NODE_TYPES
from rushlight.testing.conformance.xnnpack import write_xnnpack_pte
from rushlight.testing.golden import Function
from tests.support.fuzzing import plan
from tests.support.quantization import near_codes
from tests.support.xnnpack_writer import ABSENT, XnnGraph, per_channel

ROWS = torch.export.Dim("rows", min=1, max=9)
SLOW, HEAVY = pytest.mark.slow, pytest.mark.heavy


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def exported(module, inputs, dynamic_axes=None):
    shapes = dynamic_axes and (tuple(dynamic_axes),)
    return write_xnnpack_pte(torch.export.export(Function(module).eval(), inputs, dynamic_shapes=shapes))


def kinds_in(pte):
    [method] = read_pte(memoryview(pte), {})
    return {
        node.kind for call in method.calls if isinstance(call, DelegateCall) for node in call.delegate.calls
    }


def run(pte, calls, device):
    """Each call's results, and the routes of the last one."""
    with rushlight.load(pte, device=device) as program:
        method = program.load_method("forward")
        results = [method.execute(list(inputs)) for inputs in calls]
        return results, [dispatch.route for dispatch in method.last_run.dispatches]


def elementwise(x, y):
    positive = x.abs()
    return [
        *(x + y, x - y, x * y, x / y, x.minimum(y), x.maximum(y), (x + y).relu(), x.clamp(-0.5, 0.25)),
        *(x.floor(), x.ceil(), -x, x**2, x.exp(), x.sin(), x.cos(), x.tanh(), x.sigmoid(), x.softmax(-1)),
        *(
            positive.sqrt(),
            positive.rsqrt(),
            positive.log(),
            x.clone(),
            x.unsqueeze(-1),
            x.t(),
            x.view(-1, 3),
        ),
        *(functional.gelu(x), functional.hardswish(x), functional.leaky_relu(x, 0.3)),
        *(torch.cat([x, -x, positive, x, x][:count], 1) for count in range(2, 6)),
    ]


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(4, 6, (3, 2), (2, 1), (2, 1), (1, 2), groups=2), nn.ReLU6())
        self.depthwise = nn.Conv2d(6, 12, 3, padding=1, groups=6, bias=False)
        self.transposed = nn.ConvTranspose2d(6, 4, (3, 2), 2, (1, 0), (1, 0), groups=2)
        self.prelu = nn.PReLU(6)
        self.offsets = nn.Parameter(torch.randn(6, 1, 1))
        nn.init.normal_(self.prelu.weight)

    def forward(self, x):
        y = self.stem(x)
        return [
            *(self.depthwise(y), self.transposed(y), self.prelu(y), y + self.offsets, y.mean((2, 3), True)),
            functional.max_pool2d(y - 9, (3, 2), (2, 1), (1, 0), (1, 2)),
            functional.avg_pool2d(y, (2, 3), (1, 2), (0, 1), count_include_pad=False),
            functional.pad(y, (1, 2, 0, 3), value=1.5),
            *(torch.cat([y, -y], axis) for axis in (1, 3)),
            y.permute(0, 3, 1, 2),
        ]


class StaticImages(nn.Module):
    """What the partitioner delegates only if its shapes are static."""

    def __init__(self):
        super().__init__()
        self.stem, self.line = nn.Conv2d(4, 6, 1), nn.Conv1d(4, 3, 2, 2)

    def forward(self, x):
        y = self.stem(x)
        return [
            *(y[:, 1:4], y[..., -3:], y.flatten(1), self.line(x.flatten(2))),
            *(functional.interpolate(y, (9, 4), mode="bilinear", align_corners=on) for on in (False, True)),
            functional.max_pool2d(y, (2, 2), (2, 2), (0, 0), (1, 1), ceil_mode=True),
        ]


class Products(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.plain = nn.Linear(6, 5), nn.Linear(6, 4, bias=False)
        self.weight, self.bias = nn.Parameter(torch.randn(6, 3)), nn.Parameter(torch.randn(3))

    def forward(self, x, y):
        products = [x @ self.weight, torch.addmm(self.bias, x, self.weight), y @ y.transpose(1, 2)]
        return [self.linear(y).relu(), self.plain(x), *products]


def channels_last(*shape):
    return randn(*shape).to(memory_format=torch.channels_last)


# Each has a module's maker, the calls, of which the first is the example, and the dynamic axes.
CASES = {
    "elementwise": (
        lambda: elementwise,
        [(randn(n, 6), randn(6, seed=1)) for n in (9, 1, 4)],
        [{0: ROWS}, {}],
    ),
    "images": (
        Images,
        [(randn(n, 4, 7, width),) for n, width in ((3, 9), (1, 6), (9, 12))],
        [{0: ROWS, 3: torch.export.Dim.AUTO(min=6, max=12)}],
    ),
    "static_images": (StaticImages, [(randn(2, 4, 7, 5),)], None),
    "products": (Products, [(randn(n, 6), randn(2, n, 6)) for n in (9, 1)], [{0: ROWS}, {1: ROWS}]),
    "scalars": (lambda: lambda x, y: [x * x + 2, x - y], [(randn(), randn(3))], None),
    "channels_last": (lambda: nn.Conv2d(3, 5, 2), [(channels_last(2, 3, 4, 6),)], None),
}
QUICK = ("scalars", "channels_last")


@functools.cache
def case(name, dtype=torch.float32):
    make, calls, dynamic_axes = CASES[name]
    torch.manual_seed(0)
    module = Function(make()).to(dtype)
    calls = [tuple(x.to(dtype) for x in inputs) for inputs in calls]
    return module, calls, exported(module, calls[0], dynamic_axes)


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *(pytest.param(name, torch.float32, marks=() if name in QUICK else SLOW) for name in CASES),
        pytest.param("products", torch.float16, marks=SLOW),
        *(pytest.param(name, torch.float16, marks=HEAVY) for name in ("elementwise", "images")),
    ],
)
def test_floats_match_eager(name, dtype, device):
    module, calls, pte = case(name, dtype)
    assert kinds_in(pte)
    precise, tolerance = copy.deepcopy(module).double(), 1e-4 if dtype is torch.float32 else 4e-3
    for inputs, results in zip(calls, run(pte, calls, device)[0], strict=True):
        expected = [x.detach().to(dtype) for x in pytree.tree_leaves(precise(*(x.double() for x in inputs)))]
        torch.testing.assert_close(results, expected, atol=tolerance, rtol=tolerance)


def unary(kind, *options):
    graph = XnnGraph()
    x, y = graph.input((3, 6)), graph.tensor((3, 6))
    graph.node(kind, *options, x, y, 0)
    return graph.returns(y), [randn(3, 6) * 2]


def attention(key_shape):
    graph, shapes = XnnGraph(), [(2, 3, 5, 4), key_shape, key_shape, (4,), (5, 6)]
    operands, y = list(map(graph.input, shapes)), graph.tensor(shapes[0])
    graph.node("ScaledDotProductAttention", *operands, y, 0)
    return graph.returns(y), [randn(*shape, seed=seed) for seed, shape in enumerate(shapes)]


def eager_attention(q, k, v, scale, mask):
    k, v = (x.view(2, -1, 6, 4) for x in (k, v))
    return [((q * scale) @ k.mT + mask).softmax(-1) @ v]


def argmax():
    graph = XnnGraph()
    x, largest, place = (
        graph.input((2, 5, 3, 4)),
        graph.tensor((2, 1, 3, 4)),
        graph.tensor((2, 1, 3, 4), "int32"),
    )
    graph.node("ArgMaxPooling2d", 0, 0, 0, 0, 5, 1, x, largest, place, 0)
    return graph.returns(largest, place), [randn(2, 5, 3, 4)]


def unevenly_padded():
    graph = XnnGraph()
    x, weight, y = graph.input((1, 4, 5, 2)), graph.input((3, 2, 2, 2)), graph.tensor((1, 4, 9, 3))
    graph.node("Conv2d", 0, 2, 1, 3, 2, 2, 1, 1, 1, 1, 2, 3, 1, 0, 0, x, weight, ABSENT, y, 0)
    return graph.returns(y), [randn(1, 4, 5, 2), randn(3, 2, 2, 2, seed=1)]


def eager_unevenly_padded(x, weight):
    padded = functional.pad(x.permute(0, 3, 1, 2), (3, 2, 0, 1))
    return [functional.conv2d(padded, weight.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)]


def odd_rows_of_int4():
    """Each row starts at a whole byte: the codes are [[-7, -6, -5], [7, 0, -8]]."""
    graph, packed = XnnGraph(), np.array([[0x21, 0x83], [0x8F, 0x80]], np.uint8)
    x, y = graph.input((4, 3)), graph.tensor((4, 2))
    weight = graph.constant(packed, per_channel([0.5, 2.0]), int4_shape=(2, 3))
    graph.node("FullyConnected", x, weight, ABSENT, y, 0)
    return graph.returns(y), [randn(4, 3)]


# What the partitioner of ExecuTorch 1.4 does not delegate, or its runtime gets wrong.
WRITTEN = {
    "elu": (*unary("ELU", 0.5), lambda x: [functional.elu(x, 0.5)]),
    "approximate_gelu": (*unary("ApproxGelu"), lambda x: [functional.gelu(x, approximate="tanh")]),
    "attention": (*attention((2, 3, 6, 4)), eager_attention),
    "attention_with_one_key_head": (*attention((2, 6, 4)), eager_attention),
    "argmax": (*argmax(), lambda x: [x.amax(1, True), x.argmax(1, True).int()]),
    "odd_rows_of_int4": (
        *odd_rows_of_int4(),
        lambda x: [x @ torch.tensor([[-3.5, -3, -2.5], [14, 0, -16]]).T],
    ),
    "uneven_padding": (*unevenly_padded(), eager_unevenly_padded),
}


@pytest.mark.parametrize("name", WRITTEN)
def test_nodes_written_by_hand_match_eager(name, device):
    graph, inputs, eager = WRITTEN[name]
    torch.testing.assert_close(
        run(graph.program(), [inputs], device)[0], [eager(*inputs)], atol=1e-5, rtol=1e-5
    )


def test_the_node_types_are_those_of_executorchs_schema():
    schema = files("executorch.backends.xnnpack.serialization").joinpath("schema.fbs").read_text()
    kinds = re.findall(
        r"^  XNN(\w+)", re.search(r"union XNodeUnion \{.*?\}", schema, re.DOTALL)[0], re.MULTILINE
    )
    assert len(kinds) >= 47
    assert kinds == list(NODE_FIELDS)[: len(kinds)]
    assert NODE_TYPES.keys() == NODE_FIELDS.keys()


@SLOW
def test_every_node_type_has_a_case():
    programs = [case(name)[2] for name in CASES] + [graph.program() for graph, *_ in WRITTEN.values()]
    programs.append(quantized("static_per_channel")[0])
    assert sorted(NODE_TYPES.keys() - set().union(*map(kinds_in, programs))) == []


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1), nn.ReLU())
        self.branch = nn.Sequential(
            nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.Hardtanh(), nn.Conv2d(8, 8, 1)
        )
        self.tail = nn.Sequential(nn.MaxPool2d(2), nn.ConvTranspose2d(8, 4, 2, 2), nn.AdaptiveAvgPool2d(2))
        self.head = nn.Linear(16, 40)

    def forward(self, x):
        x = self.stem(x)
        return self.head(self.tail((x + self.branch(x)).relu()).flatten(1))


class Block(nn.Module):
    """The partitioner cuts both its norm and its attention."""

    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(32)
        self.projections = nn.ModuleList(nn.Linear(32, 32, bias=False) for _ in range(3))

    def forward(self, x):
        normed = self.norm(x)
        q, k, v = (layer(normed).view(1, 5, 2, 16).transpose(1, 2) for layer in self.projections)
        return x + functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


@HEAVY
@pytest.mark.parametrize(("make", "shape"), [(Residual, (2, 3, 8, 8)), (Block, (1, 5, 32))])
def test_layout_changes_and_delegates_cost_no_dispatch(make, shape, gpu_kernels):
    torch.manual_seed(0)
    module, x = make().eval(), randn(*shape)
    [[result]], routes = run(exported(module, (x,)), [(x,)], gpu_kernels)
    torch.testing.assert_close(result, module(x), atol=1e-4, rtol=1e-4)
    with rushlight.compile(module, (x,), device=gpu_kernels) as program:
        program(x)
        assert routes == [dispatch.route for dispatch in program.load_method("forward").last_run.dispatches]


def with_pt2e(module, calls, **options):
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer
    from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

    config = xnnpack_quantizer.get_symmetric_quantization_config(**options)
    captured = torch.export.export(module, calls[0], dynamic_shapes=[{0: ROWS}]).module(check_guards=False)
    observed = prepare_pt2e(captured, xnnpack_quantizer.XNNPACKQuantizer().set_global(config))
    for inputs in calls:
        observed(*inputs)
    return convert_pt2e(observed)


def with_torchao(module, _calls):
    from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
    from torchao.utils import unwrap_tensor_subclass

    quantize_(module, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(32)))
    return unwrap_tensor_subclass(module)


def rows_near_codes(*shape):
    """Calls whose every row rounds alike in any implementation."""
    width = np.prod(shape)
    return [(torch.from_numpy(near_codes(count, width, count)).view(count, *shape),) for count in (9, 1)]


IMAGES = [(randn(count, 3, 8, 8, seed=count),) for count in (9, 1)]
DYNAMIC = {"is_dynamic": True, "is_per_channel": True}
# Each has a module's maker, its quantiser, and the calls.
QUANTIZED = {
    "static_per_channel": (Residual, functools.partial(with_pt2e, is_per_channel=True), IMAGES),
    "static_per_tensor": (Residual, with_pt2e, IMAGES),
    "dynamic_int8": (lambda: nn.Linear(64, 12), functools.partial(with_pt2e, **DYNAMIC), rows_near_codes(64)),
    "dynamic_convolution": (
        lambda: nn.Conv2d(3, 8, 3),
        functools.partial(with_pt2e, **DYNAMIC),
        rows_near_codes(3, 5, 6),
    ),
    "int4_per_channel": (
        lambda: nn.Linear(38, 12),
        functools.partial(with_pt2e, weight_qmin=-8, weight_qmax=7, **DYNAMIC),
        rows_near_codes(38),
    ),
    "int4_in_groups": (lambda: nn.Linear(128, 12), with_torchao, rows_near_codes(128)),
}


@functools.cache
def quantized(name):
    """The file, the calls, and what ExecuTorch's runtime returns for them."""
    from executorch.runtime import Runtime

    make, quantize, calls = QUANTIZED[name]
    torch.manual_seed(0)
    module = quantize(nn.Sequential(make()).eval(), calls)
    pte = write_xnnpack_pte(torch.export.export(module, calls[0], dynamic_shapes=[{0: ROWS}]))
    method = Runtime.get().load_program(pte).load_method("forward")
    return pte, calls, [method.execute(inputs)[0].clone() for inputs in calls]


def tiered(name, *others):
    """Quantising and exporting a case takes seconds, so CI does one of each kind."""
    in_ci = name in ("static_per_channel", "dynamic_int8", "int4_in_groups")
    return pytest.param(name, *others, marks=SLOW if in_ci else HEAVY)


@pytest.mark.parametrize("name", [tiered(name) for name in QUANTIZED if name.startswith("static")])
def test_static_int8_is_within_a_step_of_executorch(name, device):
    pte, calls, expected = quantized(name)
    got, wanted = torch.cat([result for [result] in run(pte, calls, device)[0]]), torch.cat(expected)
    step = wanted.unique().diff().min()
    assert wanted.unique().numel() > 20
    assert (got - wanted).abs().max() < 1.01 * step
    assert ((got - wanted).abs() > 0.01 * step).float().mean() < 0.02


@pytest.mark.parametrize("name", [tiered(name) for name in QUANTIZED if not name.startswith("static")])
def test_dynamic_int8_matches_executorch(name, gpu_kernels):
    """Without the rounding, results would be off by twenty times the tolerance."""
    pte, calls, expected = quantized(name)
    results = [result for [result] in run(pte, calls, gpu_kernels)[0]]
    torch.testing.assert_close(results, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "bits"),
    [
        tiered("static_per_channel", 8),
        tiered("dynamic_int8", 8),
        tiered("dynamic_convolution", 8),
        tiered("int4_in_groups", 4),
    ],
)
def test_quantised_weights_stay_packed(name, bits):
    """Scales and biases take less room than the codes do."""
    count = sum(weight.numel() for weight in QUANTIZED[name][0]().parameters())
    uploaded = sum(buffer.size for buffer in plan(quantized(name)[0]).buffers if buffer.key)
    assert uploaded < 2 * count * bits / 8
