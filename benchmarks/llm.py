"""Rushlight against llama.cpp, both reading one GGUF file: your own, or random weights of known shapes.

python -m benchmarks.llm --model llama-3.1-8b --quantization Q4_K_M --peers Vulkan0 CUDA0=FOLDER
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import rushlight
from benchmarks.peers.llama_cpp import LlamaCpp
from benchmarks.random_gguf import QUANTIZATIONS, write_gguf
from rushlight.checkpoints.random_tensors import SHAPES
from rushlight.llm.bench import decode_rate, open_engine, prefill_rate

Rates = dict[str, dict[int, float]]
"""Tokens a second: by phase, and then by prompt length, tokens in the cache, or count of sequences."""

BATCH_DEPTH = 256
# As a share of the largest logit. Most of it is llama.cpp's, which rounds activations to 8 or 16 bits.
TOLERANCE = 5e-2
CHECKED_TEXT = " ".join(f"Line {number} follows." for number in range(12))


def open_device(setup: str) -> rushlight.Device:
    library, _, profile = setup.partition(":")
    return rushlight.Device(library=None if library == "default" else library, profile=profile or "native")


def ours(setup: str, model: Path, args: argparse.Namespace) -> Rates:
    """A lone sequence has the default settings, and batches an engine of their own."""
    with open_device(setup) as device:
        context = max(0, *args.prefill, *args.depths) + args.tokens + 1
        engine = open_engine(str(model), device=device, context=context)
        decode = partial(decode_rate, tokens=args.tokens, repeats=args.repeats)
        rates = {
            "prefill": {
                length: prefill_rate(engine, length, repeats=args.repeats) for length in args.prefill
            },
            "decode": {depth: decode(engine, depth) for depth in args.depths},
        }
        if most := max(args.sequences, default=0):
            context = most * (BATCH_DEPTH + args.tokens + 1)
            engine = open_engine(str(model), device=device, parallel=most, context=context)
        return rates | {"batched": {n: decode(engine, BATCH_DEPTH, sequences=n) for n in args.sequences}}


def theirs(peer: LlamaCpp, model: Path, args: argparse.Namespace) -> Rates:
    return {
        "prefill": peer.prefill(model, args.prefill, args.repeats),
        "decode": peer.decode(model, args.depths, args.tokens, args.repeats),
        "batched": peer.batched(model, args.sequences, BATCH_DEPTH, args.tokens),
    }


def check(setup: str, model: Path, tokens: list[int], expected: np.ndarray) -> dict[str, Any]:
    """Compare a prefill's logits with the peer's, and see that decoding picks what prefill would."""
    with open_device(setup) as device, rushlight.LLM(model, device=device) as llm:
        largest, errors = abs(expected).max(), {}
        errors["prefill"] = float(abs(llm.logits(tokens) - expected).max() / largest)
        *earlier, last = llm.generate(tokens, max_tokens=8, temperature=0).tokens
        logits = llm.logits(tokens + earlier)
        errors["decode"] = float((logits.max() - logits[last]) / largest)
        if not all(error <= TOLERANCE for error in errors.values()):  # Written so that NaN fails.
            raise SystemExit(f"The results are off by {errors} of the largest logit.")
        return {"device": device.name, "errors": errors}


def in_new_process(work: Callable[[], Any]) -> Any:
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(work).result()


def compare(model: Path, args: argparse.Namespace) -> list[dict[str, Any]]:
    """The runtimes take turns, so that they share any drift."""
    reference = args.peers[0].last_logits(model, CHECKED_TEXT)
    runs = {f"llama.cpp ({peer.device})": partial(theirs, peer, model, args) for peer in args.peers}
    checks = {}
    for setup in args.setups:
        runs[f"Rushlight ({setup})"] = partial(in_new_process, partial(ours, setup, model, args))
        checks[f"Rushlight ({setup})"] = in_new_process(partial(check, setup, model, *reference))
    rounds = [{name: run() for name, run in runs.items()} for _ in range(args.processes)]
    return [
        {"model": args.model, "runtime": name, **checks.get(name, {})}
        | {
            phase: {size: median(each[name][phase][size] for each in rounds) for size in sorted(rates)}
            for phase, rates in rounds[0][name].items()
        }
        for name in runs
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="llama-3.2-1b", help=f"a GGUF file, or one of {', '.join(SHAPES)}")
    parser.add_argument("--quantization", choices=QUANTIZATIONS, default="Q4_0", help="of random weights")
    parser.add_argument("--prefill", type=int, nargs="*", default=[8, 32, 128, 512, 2048])
    parser.add_argument("--depths", type=int, nargs="*", default=[512, 8192])
    parser.add_argument("--sequences", type=int, nargs="*", default=[4, 16, 32])
    parser.add_argument("--tokens", type=int, default=128, help="decoded in each sample")
    parser.add_argument("--repeats", type=int, default=5, help="samples in each process")
    parser.add_argument("--processes", type=int, default=3)
    parser.add_argument("--setups", nargs="*", default=["default"], metavar="LIBRARY[:PROFILE]")
    parser.add_argument(
        "--peers", type=LlamaCpp.parse, nargs="+", default=[LlamaCpp()], metavar="DEVICE[=FOLDER]"
    )
    parser.add_argument("-o", "--output", type=Path)
    args = parser.parse_args()
    # Short prompts alone are too light to raise an idle GPU's clocks, so the longest goes first.
    args.prefill.sort(reverse=True)

    with tempfile.TemporaryDirectory() as folder:
        model = Path(args.model)
        if args.model in SHAPES:
            model = write_gguf(SHAPES[args.model], Path(folder, "model.gguf"), args.quantization)
        rows = compare(model, args)
    print(*map(json.dumps, rows), sep="\n")
    if args.output:
        args.output.write_text(json.dumps(rows, indent=1) + "\n")


if __name__ == "__main__":
    main()
