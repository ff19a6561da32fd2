"""From process start to first token beside llama.cpp, and the host memory of a first load. Linux only.

    python -m benchmarks.startup

Both runtimes read one GGUF file of random weights, with a made-up vocabulary of the real one's size, and are
given 32 tokens. The first load is that of a bf16 checkpoint, which is quantised to int4.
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

from safetensors.numpy import save_file

from benchmarks.peers.llama_cpp import LlamaCpp
from benchmarks.random_gguf import write_gguf
from rushlight.checkpoints.random_tensors import SHAPES, RandomTensors
from rushlight.checkpoints.tensors import parts_of
from rushlight.core.dtypes import DType
from tests.support.checkpoints import shapes_of

PROMPT_TOKENS = 32

FIRST_TOKEN = f"""
import sys
import rushlight

_, model, library, *weights = sys.argv
device = rushlight.Device(library=library)
llm = rushlight.LLM(model, device=device, weights=weights[0] if weights else None)
prompt = range({PROMPT_TOKENS}) if weights else "ba." * {PROMPT_TOKENS // 2}
print(llm.generate(prompt, max_tokens=1).tokens, flush=True)
"""


def write_checkpoint(config: dict[str, Any], folder: Path) -> Path:
    random = RandomTensors("f16")
    tensors = {
        name: random.read(*parts_of(name, shape, DType.BF16)).astype(DType.BF16.numpy).reshape(shape)
        for name, shape in shapes_of(config).items()
    }
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def start(folder: Path, *arguments: str, watch: Callable[[int], object] | None = None) -> float:
    """Seconds to the first token. `watch` is given the process's id."""
    command = [sys.executable, "-c", FIRST_TOKEN, *arguments]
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
        seconds = start(
            folder,
            str(folder),
            library,
            "int4",
            watch=lambda pid: peaks.append(pool.submit(peak_megabytes, pid)),
        )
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
    parser.add_argument("--libraries", nargs="+", default=["dawn", "wgpu"])
    parser.add_argument("--peer", type=LlamaCpp.parse, default=LlamaCpp(), metavar="DEVICE[=FOLDER]")
    parser.add_argument("--repeats", type=int, default=9)
    args = parser.parse_args()

    config = SHAPES[args.model]
    with tempfile.TemporaryDirectory() as scratch:
        folder = write_checkpoint(config, Path(scratch))
        seconds, megabytes = first_load(folder, args.libraries[0])
        print(f"The first load took {seconds:.1f} s, and peaked at {megabytes:.0f} MB.")
        gguf = write_gguf(config, folder / "model.gguf")
        starts = {library: partial(start, folder, str(gguf), library) for library in args.libraries}
        starts["llama.cpp"] = partial(args.peer.time_to_first_token, gguf, PROMPT_TOKENS)
        for name, times in compare(starts, args.repeats).items():
            print(f"{name:10} {median(times):.3f} s, from {min(times):.3f} to {max(times):.3f}")


if __name__ == "__main__":
    main()
