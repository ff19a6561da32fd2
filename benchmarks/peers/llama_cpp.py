"""Time llama.cpp's Vulkan back end on random Q4_0 weights, and print the result as JSON.

python -m benchmarks.peers.llama_cpp --model llama-3.2-1b --prefill 512 2048 --depths 128 2048
"""

import argparse
import json
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from rushlight.frontends.hf.random_weights import SHAPES

from benchmarks.vocabulary import Vocabulary

Config = dict[str, Any]

PREFILL_LENGTHS = (512, 2048)
DECODE_DEPTHS = (128, 512, 2048, 8192)

# The fastest found on an H100 with build 9222: all layers on the GPU, flash attention, whole-prompt batches.
_SETTINGS = ("-ngl", "99", "-fa", "1", "-b", "2048", "-ub", "2048")
# A card's clocks take a few runs to rise after the pause in which the model loads.
_WARM_SAMPLES = 3
_BLOCK_WEIGHTS = 32
_BLOCK = np.dtype([("scale", "<f2"), ("nibbles", "u1", _BLOCK_WEIGHTS // 2)])


class LlamaCppError(RuntimeError):
    """llama-bench is missing, failed, or did not run on a Vulkan device."""


@dataclass(frozen=True)
class Speeds:
    """Median tokens per second: `prefill` by prompt length, `decode` by tokens already in the cache."""

    device: str
    commit: str
    prefill: dict[int, float]
    decode: dict[int, float]


def write_gguf(config: Config, path: Path, *, seed: int = 0, vocabulary: Vocabulary | None = None) -> Path:
    """Write a model of this shape with random Q4_0 weights and a tied embedding."""
    if config["model_type"] not in ("llama", "qwen3"):
        raise ValueError(f"model_type must be 'llama' or 'qwen3', not {config['model_type']!r}")
    writer = gguf.GGUFWriter(path, config["model_type"])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_0)
    writer.add_tokenizer_model("no_vocab" if vocabulary is None else "gpt2")
    if vocabulary is not None:
        writer.add_tokenizer_pre("llama-bpe")
        writer.add_token_list(vocabulary.tokens)
        writer.add_token_merges([" ".join(pair) for pair in vocabulary.merges])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])

    random = np.random.default_rng(seed)
    for name, shape in _tensor_shapes(config):
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            blocks = _random_q4_0(random, *shape)
            writer.add_tensor(f"{name}.weight", blocks, raw_dtype=gguf.GGMLQuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def measure(
    model: Path,
    *,
    prefill: Sequence[int] = PREFILL_LENGTHS,
    depths: Sequence[int] = DECODE_DEPTHS,
    decode_tokens: int = 128,
    repeats: int = 7,
    llama_bench: str = "llama-bench",
) -> Speeds:
    """Time prefill from an empty cache at each length, and decode from each depth."""
    # Apart, because llama-bench would otherwise repeat every prefill at every depth.
    workloads = []
    if prefill:
        workloads.append(["-p", ",".join(map(str, prefill)), "-n", "0"])
    if depths:
        workloads.append(["-p", "0", "-n", str(decode_tokens), "-d", ",".join(map(str, depths))])
    if not workloads or repeats < 1:
        raise ValueError("give at least one prefill length or decode depth, and at least one repeat")

    rows = []
    for workload in workloads:
        _run(llama_bench, model, [*workload, "-r", "1"])  # Cold: fills the driver's shader cache.
        rows += _run(llama_bench, model, [*workload, "-r", str(_WARM_SAMPLES + repeats)])

    def median(row: dict[str, Any]) -> float:
        return float(statistics.median(row["samples_ts"][_WARM_SAMPLES:]))

    return Speeds(
        device=rows[0]["gpu_info"],
        commit=rows[0]["build_commit"],
        prefill={row["n_prompt"]: median(row) for row in rows if row["n_prompt"]},
        decode={row["n_depth"]: median(row) for row in rows if row["n_gen"]},
    )


def time_to_first_token(model: Path, prompt_tokens: int, llama_bench: str) -> float:
    """Seconds from starting the process to a prompt's logits."""
    workload = ["-p", str(prompt_tokens), "-n", "0", "-r", "1", "--no-warmup"]
    return float(_run(llama_bench, model, workload)[0]["seconds_since_start"])


def _tensor_shapes(config: Config) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, hidden, head = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer: dict[str, tuple[int, ...]] = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
        "ffn_norm": (width,),
        "ffn_gate": (hidden, width),
        "ffn_up": (hidden, width),
        "ffn_down": (width, hidden),
    }
    if config["model_type"] == "qwen3":
        layer |= {"attn_q_norm": (head,), "attn_k_norm": (head,)}
    yield "token_embd", (config["vocab_size"], width)  # With no "output" tensor, this is the head too.
    yield "output_norm", (width,)
    for i in range(config["num_hidden_layers"]):
        for name, shape in layer.items():
            yield f"blk.{i}.{name}", shape


def _random_q4_0(random: np.random.Generator, rows: int, columns: int) -> np.ndarray:
    """Q4_0 blocks as bytes, drawn directly: quantising a billion floats would take minutes."""
    if columns % _BLOCK_WEIGHTS:
        raise ValueError(f"Q4_0 needs widths that are multiples of {_BLOCK_WEIGHTS}, not {columns}")
    count = rows * columns // _BLOCK_WEIGHTS
    size = count * _BLOCK.itemsize
    raw = random.bit_generator.random_raw(size // 8 + 1).view(np.uint8)[:size]
    # Nibbles deviate by 4.6, so this size keeps activations near unit variance. They also average
    # -0.5, which random signs stop from adding up along a row.
    scale = np.float16(1 / (4.6 * columns**0.5))
    raw.view(_BLOCK)["scale"] = np.where(raw[:: _BLOCK.itemsize] & 1, scale, -scale)
    return raw.reshape(rows, -1)


def _run(llama_bench: str, model: Path, workload: Sequence[str]) -> list[dict[str, Any]]:
    """One llama-bench process: its result rows, each stamped with when it arrived."""
    program = shutil.which(llama_bench)
    if program is None:
        raise LlamaCppError(f"{llama_bench} not found: put a Vulkan build on PATH or pass --llama-bench")
    # Naming the device makes llama-bench fail where it would fall back to the CPU or prefer CUDA.
    command = [program, "-m", str(model), "-dev", "Vulkan0", *_SETTINGS, *workload, "-o", "jsonl"]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.perf_counter()
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True) as process:
            assert process.stdout is not None
            rows = [
                {"seconds_since_start": time.perf_counter() - start, **json.loads(line)}
                for line in process.stdout
                if line.startswith("{")
            ]
        log.seek(0)
        messages = log.read()[-2000:]
    if "invalid device" in messages or any("Vulkan" not in row["backends"] for row in rows):
        raise LlamaCppError(
            "llama.cpp did not use a Vulkan device. It needs a Vulkan build and driver, and skips software "
            f"devices unless GGML_VK_VISIBLE_DEVICES names one.\n{messages}"
        )
    if process.returncode or not rows:
        raise LlamaCppError(f"{' '.join(command)} failed with status {process.returncode}:\n{messages}")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--prefill", type=int, nargs="*", default=PREFILL_LENGTHS, help="prompt lengths")
    parser.add_argument("--depths", type=int, nargs="*", default=DECODE_DEPTHS, help="decode start positions")
    parser.add_argument("--decode-tokens", type=int, default=128, help="tokens in each decode sample")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--llama-bench", default="llama-bench", help="the program's name or path")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as scratch:
        model = write_gguf(SHAPES[args.model], Path(scratch) / "model.gguf")
        try:
            speeds = measure(
                model,
                prefill=args.prefill,
                depths=args.depths,
                decode_tokens=args.decode_tokens,
                repeats=args.repeats,
                llama_bench=args.llama_bench,
            )
            report = {"runtime": "llama.cpp", "model": args.model, **asdict(speeds)}
        except LlamaCppError as error:
            raise SystemExit(str(error)) from None
    print(json.dumps(report, indent=2))


if __name__ == "__main__":
    main()
