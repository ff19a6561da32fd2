"""From process start to first token beside llama.cpp, and the host memory of a first load. Linux only.

    python -m benchmarks.startup --llama-bench llama-bench

It writes a bf16 checkpoint of random weights. Each process is given 32 tokens: first as ids, with no
vocabulary on either side, and then as text, with a vocabulary of the real one's size on both.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import Any

from rushlight.frontends.hf.config import read_config
from rushlight.frontends.hf.random_weights import SHAPES, RandomWeights
from rushlight.frontends.hf.weights import Part
from safetensors.numpy import save_file

from benchmarks.peers import llama_cpp
from benchmarks.vocabulary import make_vocabulary
from rushlight.core.dtypes import DType
from rushlight.runtime.native.libraries import has_dawn

PROMPT_TOKENS = 32

FIRST_TOKEN = f"""
import sys

_, folder, library, kind = sys.argv
if library == "wgpu":
    sys.modules["wgpudawn"] = None  # As in the default install.

import rushlight

prompt = range({PROMPT_TOKENS}) if kind == "ids" else "ba." * {PROMPT_TOKENS // 2}
print(rushlight.LLM(folder, weights="int4").generate(prompt, max_tokens=1).tokens, flush=True)
"""


def write_checkpoint(config: dict[str, Any], folder: Path) -> Path:
    weights = RandomWeights(DType.BF16)
    tensors = {
        name: weights.read(Part(name, "values", shape, DType.BF16)).reshape(shape)
        for name, shape in read_config(config).tensors().items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def start(folder: Path, library: str, prompt: str, watch: Callable[[int], object] | None = None) -> float:
    """Seconds to the first token. `watch` is given the process's id."""
    command = [sys.executable, "-c", FIRST_TOKEN, str(folder), library, prompt]
    environment = os.environ | {"RUSHLIGHT_CACHE": str(folder / "cache")}
    started = perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as process:
        if watch is not None:
            watch(process.pid)
        answered, seconds = process.stdout.readline(), perf_counter() - started
        if process.wait() or not answered:
            raise SystemExit("Rushlight gave no token.")
    return seconds


def first_load(folder: Path, library: str) -> tuple[float, float]:
    """Its seconds, and its peak in megabytes."""
    peaks = []
    with ThreadPoolExecutor(1) as pool:
        seconds = start(folder, library, "ids", lambda pid: peaks.append(pool.submit(peak_megabytes, pid)))
    return seconds, peaks[0].result()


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


def compare(starts: dict[str, Callable[[], float]], repeats: int) -> dict[str, list[float]]:
    """The runtimes take turns, so that they share any drift. The first round only warms their caches."""
    rounds = [{name: run() for name, run in starts.items()} for _ in range(1 + repeats)]
    return {name: [seconds[name] for seconds in rounds[1:]] for name in starts}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=SHAPES, default="llama-3.2-1b")
    installed = ["wgpu", "dawn"] if has_dawn() else ["wgpu"]
    parser.add_argument("--libraries", nargs="+", choices=installed, default=installed)
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--llama-bench", help="llama.cpp's program, to time it too")
    args = parser.parse_args()

    config = SHAPES[args.model]
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_checkpoint(config, Path(scratch))
        seconds, megabytes = first_load(folder, args.libraries[0])
        print(f"The first load took {seconds:.1f} s, and peaked at {megabytes:.0f} MB.")
        for prompt, vocabulary in (("ids", None), ("text", make_vocabulary(config["vocab_size"]))):
            if vocabulary is not None:
                vocabulary.write_tokenizer(folder)
            starts = {library: partial(start, folder, library, prompt) for library in args.libraries}
            if args.llama_bench:
                gguf = llama_cpp.write_gguf(config, folder / "model.gguf", vocabulary=vocabulary)
                starts["llama.cpp"] = partial(
                    llama_cpp.time_to_first_token, gguf, PROMPT_TOKENS, args.llama_bench
                )
            for name, times in compare(starts, args.repeats).items():
                print(
                    f"{prompt:5} {name:10} {median(times):.3f} s, from {min(times):.3f} to {max(times):.3f}"
                )


if __name__ == "__main__":
    main()
