"""Whether a GGUF file means the same to Rushlight as to llama.cpp: its token ids, and its perplexity.

    python -m benchmarks.gguf_agreement model.gguf [--peer none]

The text is the start of Python's own help topics. As in `llama-perplexity`, each window starts from an empty
cache, and its second half is scored.
"""

import argparse
import math
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np

from benchmarks.peers.llama_cpp import LlamaCpp
from rushlight import ir, models, nn
from rushlight.api.device import gpu_of
from rushlight.api.model import Model
from rushlight.checkpoints.gguf_files import Gguf, open_gguf
from rushlight.checkpoints.gguf_tensors import GgufTensors
from rushlight.checkpoints.gguf_tokenizer import gguf_tokenizer
from rushlight.core.batch import BATCH_INPUTS, CacheLayout, Place, Segment
from rushlight.core.dtypes import DType

CHARACTERS = 100_000


def perplexity(file: Gguf, windows: np.ndarray) -> float:
    """One step for each window. A step gives logits for as many rows as it has lanes."""
    family, size = models.from_gguf(file), windows.shape[1]
    scored = np.arange(size // 2, size - 1)

    def build(trace: ir.Trace) -> ir.Graph:
        batch = nn.Batch(trace, CacheLayout(size, len(scored), size), DType.F16)
        logits = family.logits(
            nn.Weights(GgufTensors(file, family.gguf_names(), family.ignored_tensors)), batch
        )
        return trace.finish([logits], batch.updates)

    executable, losses = Model({"step": ir.trace(build)}).load(gpu_of(None)), []
    for tokens in windows:
        inputs = {
            "tokens": tokens,
            "places": [Place(position, 0, position, 0) for position in range(size)],
            "segments": [Segment(0, size, lane=0, position=0, state_in=-1, state_out=0)],
            "rows": scored,
            "pages": np.tile(np.arange(size), (len(scored), 1)),
            "longest": [size],
        }
        [logits] = executable.submit(
            "step", [np.array(inputs[name], np.int32) for name in BATCH_INPUTS]
        ).result()
        losses += [
            np.logaddexp.reduce(np.float64(row)) - row[token]
            for row, token in zip(logits, tokens[scored + 1], strict=True)
        ]
    return math.exp(np.mean(losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", type=Path)
    parser.add_argument("--window", type=int, default=512)
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--peer", type=LlamaCpp.parse, default=LlamaCpp(), metavar="DEVICE[=FOLDER]")
    args = parser.parse_args()

    text, file = (
        "\n".join(topics[name] for name in sorted(topics))[:CHARACTERS].strip(),
        open_gguf(args.model, None),
    )
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "text.txt")).write_bytes(text.encode())
        expected_ids = args.peer.tokens(args.model, path)
        expected = args.peer.perplexity(args.model, path, args.window, args.windows)
    tokenizer = gguf_tokenizer(file.metadata)
    if (ids := tokenizer.encode(text)) != expected_ids:
        raise SystemExit("The token ids differ from llama.cpp's.")
    windows = np.array(ids[: args.window * args.windows]).reshape(args.windows, args.window)
    if added := tokenizer.encode(""):
        windows[:, 0] = added[0]
    found = perplexity(file, windows)
    print(f"{args.model.name}: {len(ids)} token ids agree.")
    print(f"Perplexity {found:.3f}, against llama.cpp's {expected:.3f}: {found / expected - 1:+.2%}")


if __name__ == "__main__":
    main()
