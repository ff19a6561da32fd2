"""A bundle in headless Chromium against wllama, both made from one GGUF file of random weights.

    npm install --prefix peers @wllama/wllama
    python -m benchmarks.browser --wllama peers/node_modules/@wllama/wllama/esm

The page posts its results to this script's server on loopback, so the browser needs no driver.
"""

import argparse
import http.server
import json
import queue
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import rushlight
from benchmarks.llm import TOLERANCE
from benchmarks.random_gguf import write_gguf
from rushlight.checkpoints.random_tensors import SHAPES

CONTEXT = 4096
# Chromium on Linux needs these to offer WebGPU on a real GPU at all.
FLAGS = [
    "--headless",
    "--no-sandbox",
    "--enable-unsafe-webgpu",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-dev-shm-usage",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
GPU_FLAGS = [
    "--use-angle=vulkan",
    "--enable-features=Vulkan",
    "--disable-vulkan-surface",
    "--ignore-gpu-blocklist",
]
# wllama needs f16, which Chromium withholds on NVIDIA's GPUs. A bundle runs without.
WLLAMA_FLAGS = ["--enable-dawn-features=vulkan_enable_f16_on_nvidia"]

_results: queue.Queue[dict[str, Any]] = queue.Queue()


class _Handler(http.server.SimpleHTTPRequestHandler):
    def do_POST(self) -> None:
        _results.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(204)
        self.end_headers()

    def end_headers(self) -> None:
        """These give wllama its threads."""
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        super().end_headers()

    def log_message(self, *_: object) -> None:
        pass


@contextmanager
def serving(root: Path) -> Iterator[str]:
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(_Handler, directory=root)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def measure(url: str, runtime: str, args: argparse.Namespace) -> dict[str, Any]:
    """In a browser of its own."""
    workload = {name: getattr(args, name) for name in ("prefill", "depth", "tokens", "repeats")}
    page = f"{url}/browser.html?{urlencode({'runtime': runtime, 'workload': json.dumps(workload)})}"
    flags = FLAGS + GPU_FLAGS * (not args.software) + WLLAMA_FLAGS * (runtime == "wllama")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile:
        command = [args.chromium, *flags, f"--user-data-dir={profile}", "--remote-debugging-port=0", page]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as browser:
            try:
                result = _results.get(timeout=args.timeout)
            finally:
                browser.terminate()
    if "error" in result:
        raise SystemExit(f"{runtime} failed: {result['error']}")
    return result


def shortfall(llm: rushlight.LLM, prompt: list[int], tokens: list[int]) -> float:
    """How far below the native choice the page's tokens score, at worst, as a share of the largest logit."""
    each = (llm.logits(prompt + tokens[:count]) for count in range(len(tokens)))
    return max(float((x.max() - x[token]) / abs(x).max()) for x, token in zip(each, tokens, strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", choices=SHAPES, default="llama-3.2-1b")
    parser.add_argument("--chromium", default="chromium")
    parser.add_argument(
        "--wllama", type=Path, help="its package's esm folder; without it, the peer is left out"
    )
    parser.add_argument("--plans", nargs="+", default=["best"], help="best, or the names of a bundle's plans")
    parser.add_argument("--prefill", type=int, nargs="+", default=[32, 512, 2048])
    parser.add_argument("--depth", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--timeout", type=float, default=300, help="seconds for each page")
    parser.add_argument("--software", action="store_true", help="use Chromium's own software adapter")
    args = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder, serving(root := Path(folder)) as url:
        shutil.copy(Path(__file__).with_suffix(".html"), root)
        with rushlight.LLM(write_gguf(SHAPES[args.model], root / "model.gguf"), context=CONTEXT) as llm:
            llm.bundle(root / "site")
            for plan in args.plans:
                result = measure(url, plan, args)
                if not (error := shortfall(llm, result.pop("prompt"), result.pop("tokens"))) <= TOLERANCE:
                    raise SystemExit(f"The page's tokens score {error} of the largest logit below the best.")
                print(json.dumps(result | {"error": error}), flush=True)
        if args.wllama:
            shutil.copytree(args.wllama, root / "wllama")
            print(json.dumps(measure(url, "wllama", args)))


if __name__ == "__main__":
    main()
