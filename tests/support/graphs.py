"""Small IR graphs for kernel and pass tests, run on a device and compared with the NumPy interpreter."""

from dataclasses import replace
from functools import cache

import numpy as np

import rushlight
from rushlight import ir
from rushlight.api.model import Model
from rushlight.core import expr
from rushlight.core.dtypes import DType, pack_int4
from rushlight.ir.reference import interpret
from rushlight.quant import GGUF_FORMATS
from tests.support.ggml_blocks import random_blocks


@cache
def open_device(kernels, profile="native", tuning=()):
    """With the kernels for a "cpu", a "gpu", a GPU with "integer" dots, or "tensor" cores if it can."""
    device = rushlight.Device(profile=profile, library="dawn" if kernels == "tensor" else None)
    gpu = device._gpu
    size = gpu.profile.matrix_size if kernels == "tensor" else 0
    gpu.profile = replace(
        gpu.profile,
        software=kernels == "cpu",
        matrix_size=size,
        integer_dots=kernels == "integer",
        tuning=tuning,
    )
    return device


@cache
def has_tensor_cores():
    """Lavapipe's emulation does not count: it takes minutes to compile each of these kernels."""
    try:
        gpu = open_device("tensor")._gpu
        return gpu.profile.matrix_size > 0 and not gpu.adapter.is_software
    except rushlight.Error:
        return False


def dim(name, most):
    return expr.symbol(name, 0, most)


def randn(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def weight(kind, rows, columns, *, group=32, seed=0):
    """A random matrix as "f32", "f16", "int8", "int4" or a GGUF type, with products of about 1."""
    if kind in GGUF_FORMATS:
        return repacked(kind, random_blocks(kind, rows, columns, seed), columns)
    rng = np.random.default_rng([seed, rows, columns])
    if kind in ("f32", "f16"):
        values = rng.standard_normal((rows, columns)) / np.sqrt(columns)
        return ir.constant(values.astype(np.float32 if kind == "f32" else np.float16))
    most = 8 if kind == "int4" else 128
    codes = rng.integers(-most, most, (rows, columns)).astype(np.int8)
    scales = rng.uniform(1, 2, (rows, -(-columns // group))) / most / np.sqrt(columns)
    stored = ir.constant(codes)
    if kind == "int4":
        stored = ir.Constant(stored.op.key, codes.shape, DType.I4, lambda: pack_int4(codes))()
    return ir.dequantize(stored, ir.constant(scales.astype(np.float16)), group)


def repacked(kind, data, columns):
    """A matrix from the bytes that a GGUF file would hold."""
    weight_format = GGUF_FORMATS[kind]
    records = data.reshape(-1).view(weight_format.record)
    planes = [p.repack(records).reshape(p.shape(len(data), columns)) for p in weight_format.planes]
    return ir.dequantize_planes(weight_format, [ir.constant(plane) for plane in planes])


def graph_of(function, *shapes):
    """Trace a function of f32 inputs with these shapes. It returns a value or a list of them."""

    def build(trace):
        results = function(*(trace.input(shape, DType.F32) for shape in shapes))
        return trace.finish(results if isinstance(results, list) else [results])

    return ir.trace(build)


class Loaded:
    """A graph on a device, with the interpreter's state kept beside it."""

    def __init__(self, graph, device, **options):
        self.graph = graph
        self.executable = Model({"forward": graph}, **options).load(device._gpu)
        self.state = {}

    @property
    def steps(self):
        return self.executable.plan.methods["forward"].steps

    def interpret(self, *inputs):
        return interpret(self.graph, inputs, self.state)

    def check(self, *inputs, tolerance=2e-5):
        """Run one call with poisoned scratch. Returns the dispatches that ran."""
        self.executable.poison_scratch()
        pending = self.executable.submit("forward", inputs)
        for got, expected in zip(pending.result(), self.interpret(*inputs), strict=True):
            assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * largest)
        return pending.run.dispatches

    def routes(self, *inputs, **options):
        """The distinct routes of a checked call, in order."""
        return list(dict.fromkeys(dispatch.route for dispatch in self.check(*inputs, **options)))
