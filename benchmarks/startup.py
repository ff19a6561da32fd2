"""From process start to first token beside llama.cpp, and the host memory of a first load. Linux only.

    python -m benchmarks.startup --llama-bench llama-bench

It writes a bf16 checkpoint of random weights with no tokenizer, and gives each process 32 token ids.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from time import perf_counter, sleep
from typing import Any, NamedTuple

from safetensors.numpy import save_file

from benchmarks.peers import llama_cpp
from rushlight.core.dtypes import DType
from rushlight.frontends.hf.config import read_config
from rushlight.frontends.hf.random_weights import SHAPES, RandomWeights
from rushlight.frontends.hf.weights import Part

PROMPT_TOKENS = 32

FIRST_TOKEN = f"""
import sys
import rushlight

device = rushlight.Device(library=sys.argv[2]) if sys.argv[2] else None
llm = rushlight.LLM(sys.argv[1], weights="int4", device=device)
print(llm.generate(range({PROMPT_TOKENS}), max_tokens=1).tokens, flush=True)
"""


class Start(NamedTuple):
    seconds: float
    peak_megabytes: float


def write_checkpoint(config: dict[str, Any], folder: Path) -> Path:
    weights = RandomWeights(DType.BF16)
    tensors = {
        name: weights.read(Part(name, "values", shape, DType.BF16)).reshape(shape)
        for name, shape in read_config(config).tensors().items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def start(folder: Path, library: str) -> Start:
    command = [sys.executable, "-c", FIRST_TOKEN, str(folder), library]
    environment = os.environ | {"RUSHLIGHT_CACHE": str(folder / "cache")}
    started = perf_counter()
    with (
        subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process,
        ThreadPoolExecutor(1) as pool,
    ):
        peak = pool.submit(peak_megabytes, process.pid)
        answered, seconds = process.stdout.readline(), perf_counter() - started
        if process.wait() or not answered:
            raise SystemExit("Rushlight gave no token.")
    return Start(seconds, peak.result())


def peak_megabytes(pid: int) -> float:
    """Sampled until the process ends. Mapped files are left out, where the kernel tells them apart."""
    peak = 0
    while True:
        try:
            status = dict(line.split(":", 1) for line in Path(f"/proc/{pid}/status").read_text().splitlines())
            peak = max(peak, int(status.get("RssAnon", status["VmRSS"]).split()[0]))
        except (OSError, KeyError):
            return peak * 1024 / 1e6
        sleep(0.02)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument(
        "--library", choices=("wgpu", "dawn"), default="", help="by default, Rushlight's choice"
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--llama-bench", help="llama.cpp's program, to time it too")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        folder = write_checkpoint(SHAPES[args.model], Path(scratch))
        first, *cached = (start(folder, args.library) for _ in range(1 + args.repeats))
        report = {
            "model": args.model,
            "first_load_seconds": first.seconds,
            "first_load_peak_megabytes": first.peak_megabytes,
            "first_token_seconds": statistics.median(run.seconds for run in cached),
        }
        if args.llama_bench:
            report["llama_cpp_first_token_seconds"] = llama_cpp.time_to_first_token(
                llama_cpp.write_gguf(SHAPES[args.model], folder / "model.gguf"),
                prompt_tokens=PROMPT_TOKENS,
                repeats=args.repeats,
                llama_bench=args.llama_bench,
            )
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
