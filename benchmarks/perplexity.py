"""What each weight format costs in perplexity, beside llama.cpp's Q4_0 on the same tensors.

    python -m benchmarks.perplexity

The weights are those that `rushlight.LLM` uploads, dequantised. Transformers runs them on the CPU in f32, so
the figures show the quantiser alone. The last row also rounds activations, as the integer route does. The
text is the start of Python's own help topics.
"""

import argparse
import platform
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import torch
from gguf import GGMLQuantizationType, quants
from huggingface_hub import snapshot_download
from torch.nn.functional import kl_div, nll_loss
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.checkpoints import as_loaded

ROUNDED = "int4, 8-bit activations"


def q4_0(original: Callable[[str], np.ndarray], name: str) -> np.ndarray:
    kind = GGMLQuantizationType.Q4_0
    return quants.dequantize(quants.quantize(original(name), kind), kind)


def round_activations(_: torch.nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    blocks = inputs[0].unflatten(-1, (-1, 32))
    scales = blocks.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return ((blocks / scales).round() * scales).flatten(-2)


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
    folder = (
        args.model
        if Path(args.model).is_dir()
        else snapshot_download(args.model, allow_patterns=["*.json", "model*.safetensors"])
    )
    formats = {weights: as_loaded(folder, weights).get for weights in ("f32", "int8", "int4")}
    formats["Q4_0"] = partial(q4_0, formats["f32"])
    formats[ROUNDED] = formats["int4"]

    print(f"{args.model}, {len(ids)} tokens of Python {platform.python_version()}'s pydoc_data")
    targets, exact = torch.cat([window[1:] for window in windows]), None
    for label, read in formats.items():
        for name, parameter in model.named_parameters():
            if parameter.ndim == 2:
                parameter.copy_(torch.tensor(read(name)))
        for module in model.modules() if label == ROUNDED else ():
            if isinstance(module, torch.nn.Linear):
                module.register_forward_pre_hook(round_activations)
        logprobs = torch.cat([model(window[None]).logits[0, :-1].log_softmax(-1) for window in windows])
        exact = logprobs if exact is None else exact
        divergence = kl_div(logprobs, exact, reduction="batchmean", log_target=True)
        print(
            f"{label:24} perplexity {nll_loss(logprobs, targets).exp():.3f}, KL {divergence:.4f}", flush=True
        )


if __name__ == "__main__":
    main()
