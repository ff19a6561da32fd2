"""Rushlight against ONNX Runtime's WebGPU provider, on BERT-base and ResNet-50.

python -m benchmarks.encoders
python -m benchmarks.encoders --models conv-stack --batches 1
"""

import argparse
import itertools
import json
import statistics
from collections.abc import Iterator
from functools import partial

import numpy as np

import rushlight
from benchmarks.models import MODELS, TOLERANCES
from benchmarks.timing import warmed_samples


def sweep(arguments: argparse.Namespace) -> Iterator[dict[str, object]]:
    """Wall-clock medians from host inputs to host output, after as long again of warming."""
    devices = {library: rushlight.Device(library=library) for library in arguments.libraries}
    for model, batch in itertools.product(arguments.models, arguments.batches):
        workload = MODELS[model](batch, tiny=arguments.tiny)
        exported, expected = workload.exported(), workload.module(*workload.inputs).numpy()
        inputs = [x.numpy() for x in workload.inputs]
        for library, dtype in itertools.product(devices, arguments.dtypes):
            with rushlight.compile(exported, device=devices[library], precision=dtype) as program:
                samples = warmed_samples(partial(program, *inputs), arguments.seconds)
                error = float(np.abs(program(*inputs) - expected).max() / np.abs(expected).max())
            if not error <= TOLERANCES[dtype]:  # Written so that NaN fails.
                raise RuntimeError(f"{model} in {dtype} differs from eager PyTorch by {error:.2g}")
            case = {"runtime": f"rushlight ({library})", "model": model, "batch": batch, "dtype": dtype}
            yield case | {"median_ms": statistics.median(samples) * 1e3, "runs": len(samples), "error": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["bert-base", "resnet-50"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--dtypes", nargs="+", choices=TOLERANCES, default=list(TOLERANCES))
    parser.add_argument("--libraries", nargs="*", default=["wgpu", "dawn"])
    parser.add_argument("--seconds", type=float, default=0.5)
    parser.add_argument("--tiny", action="store_true", help="small models, for a software adapter")
    parser.add_argument("--no-peer", action="store_true", help="leave ONNX Runtime out")
    arguments = parser.parse_args()
    for row in sweep(arguments):
        print(json.dumps(row), flush=True)
    if not arguments.no_peer:
        from benchmarks.peers import onnx_runtime

        cases = arguments.models, arguments.batches, arguments.dtypes
        for row in onnx_runtime.sweep(*cases, seconds=arguments.seconds, tiny=arguments.tiny):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
