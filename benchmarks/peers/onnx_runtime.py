"""Time ONNX Runtime's WebGPU provider on BERT-base and ResNet-50, printing a line of JSON for each case.

    python -m benchmarks.peers.onnx_runtime --models bert-base --batches 1 32 --dtypes f32 f16

Needs `onnxruntime-webgpu`, `onnx` and `onnxscript`.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import torch

from benchmarks.models import MODELS, TOLERANCES
from benchmarks.timing import warmed_samples

PROVIDER = "WebGpuExecutionProvider"
DTYPES = {"f32": torch.float32, "f16": torch.float16}

Arrays = Sequence[np.ndarray]


@dataclass(frozen=True)
class Exported:
    """An ONNX file with static shapes, its inputs, and eager PyTorch's float32 result."""

    path: Path
    dtype: str
    inputs: Arrays
    expected: np.ndarray


@dataclass(frozen=True)
class Timing:
    median_ms: float
    runs: int
    error: float


def export(model: str, batch: int, dtype: str, folder: Path, *, tiny: bool = False) -> Exported:
    """Export one of `MODELS`. Static shapes let ONNX Runtime fold away all its CPU shape arithmetic."""
    workload = MODELS[model](batch, tiny=tiny)
    expected = workload.module(*workload.inputs).numpy()
    inputs = tuple(x.to(DTYPES[dtype]) if x.is_floating_point() else x for x in workload.inputs)
    path = folder / f"{model}-{batch}-{dtype}.onnx"
    torch.onnx.export(workload.module.to(DTYPES[dtype]), inputs, path, dynamo=True, verbose=False)
    return Exported(path, dtype, [x.numpy() for x in inputs], expected)


def measure(exported: Exported, *, graph_capture: bool, seconds: float = 1.0) -> Timing:
    """Wall-clock time from host inputs to host output: `seconds` of warming, then `seconds` of timing."""
    session = _session(exported.path, graph_capture=graph_capture)
    run = _captured_runner(session, exported.inputs) if graph_capture else _plain_runner(session)

    # Other inputs first, so that a replay which ignored its upload would fail the check.
    zeros = [np.zeros_like(x) for x in exported.inputs]
    for _ in range(3):
        run(zeros)
    samples = warmed_samples(lambda: run(exported.inputs), seconds)

    difference = np.abs(run(exported.inputs) - exported.expected).max()
    error = float(difference / np.abs(exported.expected).max())
    if not error <= TOLERANCES[exported.dtype]:  # Written so that NaN fails.
        raise RuntimeError(f"the result differs from eager PyTorch's by {error:.2g} of its largest value")
    return Timing(statistics.median(samples) * 1e3, len(samples), error)


def sweep(
    models: Sequence[str] = tuple(MODELS),
    batches: Sequence[int] = (1, 32),
    dtypes: Sequence[str] = tuple(DTYPES),
    *,
    seconds: float = 1.0,
    tiny: bool = False,
) -> Iterator[dict[str, object]]:
    """Time each combination with and without graph capture. A row holds a timing, or why it `failed`."""
    if PROVIDER not in ort.get_available_providers():
        raise RuntimeError("this ONNX Runtime has no WebGPU provider: install onnxruntime-webgpu instead")
    cases = list(itertools.product(models, batches, dtypes))
    workers = min(len(cases), max(1, (os.cpu_count() or 1) // 2))
    with tempfile.TemporaryDirectory() as scratch:
        # Exporting takes longer than timing, so it runs in parallel, and ends before any timing starts.
        spawn = multiprocessing.get_context("spawn")
        with ProcessPoolExecutor(workers, spawn, torch.set_num_threads, (2,)) as pool:
            exports = {case: pool.submit(export, *case, Path(scratch), tiny=tiny) for case in cases}
        for (model, batch, dtype), capture in itertools.product(cases, (False, True)):
            row: dict[str, object] = {"runtime": f"onnxruntime {ort.__version__}", "model": model}
            row |= {"batch": batch, "dtype": dtype, "graph_capture": capture}
            try:
                exported = exports[model, batch, dtype].result()
                row |= asdict(measure(exported, graph_capture=capture, seconds=seconds))
            except Exception as error:  # ONNX Runtime's errors share no narrower base class.
                row["failed"] = str(error)[:500]
            yield row


def _session(model: Path | bytes, *, graph_capture: bool = False) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.add_session_config_entry("ep.webgpuexecutionprovider.enableGraphCapture", str(int(graph_capture)))
    # Without enable_fallback=0, a failing provider is swapped for the CPU and timed in its place.
    session = ort.InferenceSession(model, options, providers=[PROVIDER], enable_fallback=0)
    if PROVIDER not in session.get_providers():
        raise RuntimeError("ONNX Runtime did not use its WebGPU provider")
    return session


def _plain_runner(session: ort.InferenceSession) -> Callable[[Arrays], np.ndarray]:
    names = [value.name for value in session.get_inputs()]
    return lambda inputs: session.run(None, dict(zip(names, inputs, strict=True)))[0]


def _captured_runner(session: ort.InferenceSession, examples: Arrays) -> Callable[[Arrays], np.ndarray]:
    """A captured graph replays on fixed device buffers, so the copies in and out are ours to make."""
    buffers = [_DeviceBuffer(example) for example in examples]
    binding = session.io_binding()
    for value, buffer in zip(session.get_inputs(), buffers, strict=True):
        binding.bind_ortvalue_input(value.name, buffer.value)
    binding.bind_output(session.get_outputs()[0].name, "webgpu")

    def run(inputs: Arrays) -> np.ndarray:
        for buffer, array in zip(buffers, inputs, strict=True):
            buffer.upload(array)
        session.run_with_iobinding(binding)
        return binding.copy_outputs_to_cpu()[0]

    return run


class _DeviceBuffer:
    """A WebGPU tensor. Python cannot allocate one directly, so it is an identity model's output."""

    def __init__(self, like: np.ndarray) -> None:
        element = onnx.helper.np_dtype_to_tensor_dtype(like.dtype)
        x, y = (onnx.helper.make_tensor_value_info(name, element, like.shape) for name in "xy")
        graph = onnx.helper.make_graph([onnx.helper.make_node("Identity", ["x"], ["y"])], "copy", [x], [y])
        model = onnx.helper.make_model(graph, ir_version=9, opset_imports=[onnx.helper.make_opsetid("", 18)])
        self._owner = _session(model.SerializeToString())  # Its allocator must outlive the tensor.
        binding = self._owner.io_binding()
        binding.bind_cpu_input("x", like)
        binding.bind_output("y", "webgpu")
        self._owner.run_with_iobinding(binding)
        self.value = binding.get_outputs()[0]

    def upload(self, array: np.ndarray) -> None:
        ort.copy_tensors([ort.OrtValue.ortvalue_from_numpy(array)], [self.value])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--dtypes", nargs="+", choices=DTYPES, default=list(DTYPES))
    parser.add_argument("--seconds", type=float, default=1.0, help="of warming, then of timing, per case")
    parser.add_argument("--tiny", action="store_true", help="shrink the models for a software adapter")
    args = parser.parse_args()
    failures = 0
    for row in sweep(args.models, args.batches, args.dtypes, seconds=args.seconds, tiny=args.tiny):
        print(json.dumps(row), flush=True)
        failures += "failed" in row
    if failures:
        raise SystemExit(f"{failures} cases failed")


if __name__ == "__main__":
    main()
