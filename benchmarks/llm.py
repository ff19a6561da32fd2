"""Rushlight against llama.cpp's Vulkan back end, on random 4-bit weights of a well-known model's shapes.

python -m benchmarks.llm --model llama-3.2-1b -o results.json
"""

import argparse
import json
import tempfile
from dataclasses import asdict
from pathlib import Path
from typing import Any

from rushlight.frontends.hf.random_weights import SHAPES

import rushlight
from benchmarks.peers import llama_cpp
from benchmarks.peers.transformers_llm import Reference
from rushlight.llm.bench import decode_rate, prefill_rate, random_engine, random_prompt
from rushlight.llm.engine import Engine
from rushlight.llm.sampling import Sampling

DECODED = 128
# As a share of the largest logit.
TOLERANCE = 1e-2


def check(engine: Engine, reference: Reference, length: int) -> dict[str, float]:
    """Compare a prefill's logits with Transformers', and see that decoding then picks its best tokens."""
    prompt = random_prompt(engine, length)
    logits = engine.logits(prompt)
    tokens = list(engine.generate(prompt, 16, Sampling()))
    expected = reference.last_logits(prompt + tokens[:-1], len(tokens))
    largest = abs(expected).max()
    errors = {
        "prefill": float(abs(logits - expected[0]).max() / largest),
        "decode": float(
            max(row.max() - row[token] for row, token in zip(expected, tokens, strict=True)) / largest
        ),
    }
    if not all(error <= TOLERANCE for error in errors.values()):  # Written so that NaN fails.
        raise RuntimeError(f"the results differ from Transformers' by {errors} of the largest logit")
    return errors


def measure(arguments: argparse.Namespace, setup: str, reference: Reference) -> dict[str, Any]:
    library, _, profile = setup.partition(":")
    context = max(*arguments.prefill, *arguments.depths) + DECODED + 1
    with rushlight.Device(library=library, profile=profile or "native") as device:
        engine = random_engine(SHAPES[arguments.model], context=context, device=device)
        sampling = Sampling(temperature=0.8, top_p=0.9)
        return {
            "runtime": f"rushlight ({setup})",
            "device": device.name,
            "prefill": {length: prefill_rate(engine, length) for length in arguments.prefill},
            "decode": {depth: decode_rate(engine, depth, tokens=DECODED) for depth in arguments.depths},
            "decode_top_p": {
                depth: decode_rate(engine, depth, tokens=DECODED, sampling=sampling)
                for depth in arguments.depths[:1]
            },
            "errors": check(engine, reference, max(*arguments.prefill, *arguments.depths) - 16),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--prefill", type=int, nargs="+", default=[500, 512, 1999, 2048])
    parser.add_argument("--depths", type=int, nargs="+", default=[128, 512, 2048, 8192])
    parser.add_argument("--setups", nargs="*", default=["wgpu", "dawn"], metavar="LIBRARY[:PROFILE]")
    parser.add_argument("--llama-bench", default="llama-bench", help='its path, or "" to leave it out')
    parser.add_argument("-o", "--output", type=Path)
    arguments = parser.parse_args()

    rows = []

    def report(row: dict[str, Any]) -> None:
        rows.append({"model": arguments.model, **row})
        print(json.dumps(rows[-1]), flush=True)
        if arguments.output:
            arguments.output.write_text(json.dumps(rows, indent=1) + "\n")

    reference = Reference(SHAPES[arguments.model])
    for setup in arguments.setups:
        report(measure(arguments, setup, reference))
    if arguments.llama_bench:
        with tempfile.TemporaryDirectory() as folder:
            model = llama_cpp.write_gguf(SHAPES[arguments.model], Path(folder) / "model.gguf")
            speeds = llama_cpp.measure(
                model, prefill=arguments.prefill, depths=arguments.depths, llama_bench=arguments.llama_bench
            )
        report({"runtime": "llama.cpp (Vulkan)", **asdict(speeds)})


if __name__ == "__main__":
    main()
