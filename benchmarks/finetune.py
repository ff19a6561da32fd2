"""LoRA's tokens a second and GPU memory, against PEFT on CUDA in bf16, on random weights of known shapes.

python -m benchmarks.finetune --model llama-3.2-1b --tokens 2048
"""

import argparse
import json
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import numpy as np

import rushlight
from rushlight.api.device import gpu_of
from rushlight.checkpoints.random_tensors import SHAPES
from rushlight.core.dtypes import Array
from rushlight.llm.source import read_source
from rushlight.tasks.finetune.records import IGNORED, Example
from rushlight.tasks.finetune.settings import Settings
from rushlight.tasks.finetune.tuner import Tuner

WARM_UP = 2


def timed(step: Callable[[], float], args: argparse.Namespace) -> dict[str, float]:
    """Each step waits for its loss, and so for the update before it. The loss on the one batch must fall."""
    losses, seconds = [], []
    for _ in range(WARM_UP + args.steps):
        start = time.perf_counter()
        losses.append(step())
        seconds.append(time.perf_counter() - start)
    if not losses[-1] < losses[0]:
        raise RuntimeError(f"nothing was learned: the losses are {losses}")
    return {"tokens_per_second": args.tokens / median(seconds[WARM_UP:])}


def ours(batch: Array, settings: Settings, args: argparse.Namespace) -> dict[str, Any]:
    checkpoint = read_source(args.model, weights=args.weights, random_shapes=True).checkpoint
    examples = [Example(tokens, np.append(tokens[1:], IGNORED)) for tokens in batch]
    with rushlight.Device(library=args.library) as device:
        tuner = Tuner(gpu_of(device), checkpoint, settings, args.tokens)
        rate = timed(lambda: tuner.step(examples, settings.lr), args)
        return {
            "runtime": f"rushlight ({args.weights})",
            **rate,
            "bytes": device.stats.live_bytes,
            "device": device.name,
        }


def theirs(batch: Array, settings: Settings, args: argparse.Namespace) -> dict[str, Any]:
    import peft
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    with torch.device(args.peer):
        model = AutoModelForCausalLM.from_config(
            AutoConfig.for_model(**SHAPES[args.model]), dtype=torch.bfloat16
        )
    if settings.gradient_checkpointing:
        model.gradient_checkpointing_enable()
    lora = peft.LoraConfig(r=settings.rank, lora_alpha=settings.lora_alpha, target_modules="all-linear")
    model = peft.get_peft_model(model, lora).train()
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, settings.lr, weight_decay=0.0, fused=True)
    tokens = torch.tensor(batch, device=args.peer)

    def step() -> float:
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    rate = timed(step, args)
    peak = torch.cuda.max_memory_allocated(args.peer) if tokens.is_cuda else None
    return {"runtime": "PEFT (bf16)", **rate, "bytes": peak, "device": args.peer}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--weights", default="int4")
    parser.add_argument("--tokens", type=int, default=2048, help="in a step")
    parser.add_argument("--records", type=int, default=1, help="among which those are divided")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--gradient-checkpointing", action="store_true")
    parser.add_argument("--library", choices=["wgpu", "dawn"])
    parser.add_argument("--peer", default="cuda", help='torch\'s device for PEFT, or "" to leave it out')
    args = parser.parse_args()
    if args.tokens % args.records:
        parser.error("--records must divide --tokens")

    settings = Settings(
        rank=args.rank, batch_size=args.records, gradient_checkpointing=args.gradient_checkpointing
    )
    shape = args.records, args.tokens // args.records
    batch = np.random.default_rng(0).integers(SHAPES[args.model]["vocab_size"], size=shape)
    for measure in (ours, theirs) if args.peer else (ours,):
        print(json.dumps({"model": args.model, **measure(batch, settings, args)}), flush=True)


if __name__ == "__main__":
    main()
