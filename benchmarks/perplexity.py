"""What each weight format costs in perplexity, beside llama.cpp's Q4_0 on the same tensors.

    python -m benchmarks.perplexity

The weights are those that `rushlight.LLM` uploads, dequantised. Transformers runs them on the CPU in f32, so
the figures show the quantiser alone. The text is the start of Python's own help topics.
"""

import argparse
import math
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import as_loaded


def q4_0(original: Callable[[str], np.ndarray], name: str) -> np.ndarray:
    kind = GGMLQuantizationType.Q4_0
    return quants.dequantize(quants.quantize(original(name), kind), kind)


def perplexity(model: torch.nn.Module, windows: list[torch.Tensor]) -> float:
    losses = [model(ids[None], labels=ids[None]).loss.item() for ids in windows]
    return math.exp(np.average(losses, weights=[len(ids) - 1 for ids in windows]))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name or a folder")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument(
        "--window", type=int, default=512, help="tokens scored together, from an empty context"
    )
    args = parser.parse_args()

    text = "\n".join(topics[name] for name in sorted(topics))
    ids = AutoTokenizer.from_pretrained(args.model).encode(text, truncation=True, max_length=args.tokens)
    windows = [window for window in torch.tensor(ids).split(args.window) if len(window) > 1]
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    folder = args.model if Path(args.model).is_dir() else snapshot_download(args.model, local_files_only=True)
    formats = {weights: as_loaded(folder, weights).get for weights in ("f32", "int8", "int4")}
    formats["Q4_0"] = partial(q4_0, formats["f32"])

    print(f"{args.model}, {len(ids)} tokens of Python {platform.python_version()}'s pydoc_data")
    for label, read in formats.items():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:
                parameter.copy_(torch.tensor(read(name)))
        print(f"{label:5}{perplexity(model, windows):8.3f}", flush=True)


if __name__ == "__main__":
    main()
