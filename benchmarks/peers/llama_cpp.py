"""llama.cpp's own programs, run on a GGUF file: its speeds, and its results to check ours against."""

import json
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

# The fastest found on an H100 with build 9222: all layers on the GPU, flash attention, whole-prompt batches.
_SETTINGS = ("-ngl", "99", "-fa", "1", "-b", "2048", "-ub", "2048")
# A card's clocks take a few runs to rise after the pause in which the model loads.
_WARM_SAMPLES = 3


@dataclass(frozen=True)
class LlamaCpp:
    device: str = "Vulkan0"
    """Naming it makes llama.cpp fail where it would fall back to the CPU. "none" asks for the CPU."""
    folder: str | None = None
    """Of its programs, unless they are on PATH."""

    @staticmethod
    def parse(text: str) -> "LlamaCpp":
        """`DEVICE` or `DEVICE=FOLDER`."""
        return LlamaCpp(*text.split("=", 1))

    def prefill(self, model: Path, lengths: Sequence[int], repeats: int) -> dict[int, float]:
        rows = self._bench(model, ["-p", _listed(lengths), "-n", 0], repeats) if lengths else []
        return {row["n_prompt"]: row["median"] for row in rows}

    def decode(self, model: Path, depths: Sequence[int], tokens: int, repeats: int) -> dict[int, float]:
        rows = self._bench(model, ["-p", 0, "-n", tokens, "-d", _listed(depths)], repeats) if depths else []
        return {row["n_depth"]: row["median"] for row in rows}

    def batched(self, model: Path, counts: Sequence[int], depth: int, tokens: int) -> dict[int, float]:
        """Tokens a second in all. Each count runs twice, and the second counts."""
        if not counts:
            return {}
        sizes = ["-c", max(counts) * (depth + tokens), "-npp", depth, "-ntg", tokens]
        options = [*sizes, "-npl", _listed([*counts, *counts]), "--output-format", "jsonl"]
        return {row["pl"]: row["speed_tg"] for row in _rows(self._run("llama-batched-bench", model, options))}

    def time_to_first_token(self, model: Path, prompt_tokens: int) -> float:
        """Seconds from starting the process to a prompt's logits."""
        workload = ["-p", prompt_tokens, "-n", 0, "-r", 1, "--no-warmup", "-o", "jsonl"]
        return next(
            seconds for seconds, line in self._run("llama-bench", model, workload) if line.startswith("{")
        )

    def last_logits(self, model: Path, text: str) -> tuple[list[int], np.ndarray]:
        """The text's tokens, and the logits after them."""
        with tempfile.TemporaryDirectory() as folder:
            self._run(
                "llama-debug", model, ["-p", text, "-c", 2048, "--save-logits", "--logits-output-dir", folder]
            )
            logits, tokens = sorted(Path(folder).glob("*.bin"), key=lambda path: "-tokens" in path.name)
            return np.fromfile(tokens, np.int32).tolist(), np.fromfile(logits, np.float32)

    def tokens(self, model: Path, text: Path) -> list[int]:
        command = [
            self._program("llama-tokenize"),
            "-m",
            model,
            "-f",
            text,
            "--ids",
            "--no-escape",
            "--log-disable",
        ]
        return json.loads(subprocess.run(command, capture_output=True, check=True).stdout)

    def perplexity(self, model: Path, text: Path, window: int, windows: int) -> float:
        """Over the second half of each window."""
        options = ["-f", text, "--no-escape", "-c", window, "-b", window, "--chunks", windows]
        output = "".join(line for _, line in self._run("llama-perplexity", model, options))
        return float(re.findall(r"\[\d+\]([^,]+),", output)[-1])

    def _bench(self, model: Path, workload: list[Any], repeats: int) -> list[dict[str, Any]]:
        rows = _rows(
            self._run("llama-bench", model, [*workload, "-r", _WARM_SAMPLES + repeats, "-o", "jsonl"])
        )
        return [row | {"median": statistics.median(row["samples_ts"][_WARM_SAMPLES:])} for row in rows]

    def _program(self, name: str) -> str:
        if (program := shutil.which(name, path=self.folder)) is None:
            raise SystemExit(f"{name} was not found; put llama.cpp's programs on PATH, or name their folder")
        return program

    def _run(self, name: str, model: Path, options: Sequence[Any]) -> list[tuple[float, str]]:
        """Each line of its output, after the seconds at which it arrived."""
        command = [*map(str, [self._program(name), "-m", model, "-dev", self.device, *_SETTINGS, *options])]
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            start = time.perf_counter()
            with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, errors="replace") as process:
                lines = [(time.perf_counter() - start, line) for line in process.stdout or ()]
            if process.returncode:
                log.seek(0)
                raise SystemExit(f"{name} failed with status {process.returncode}:\n{log.read()[-2000:]}")
        return lines


def _listed(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))


def _rows(lines: Sequence[tuple[float, str]]) -> list[dict[str, Any]]:
    return [json.loads(line) for _, line in lines if line.startswith("{")]
