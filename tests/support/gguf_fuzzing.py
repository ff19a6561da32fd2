"""The fuzz target for the GGUF reader and the tokenizer in its metadata, and the mutations that CI feeds it.

Coverage-guided, with `pip install atheris`:

    python -m tests.support.gguf_fuzzing CORPUS_FOLDER -max_total_time=600
"""

import contextlib
import random
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["rushlight"]):
        import rushlight.checkpoints.gguf_tokenizer
        import rushlight.formats.gguf

import numpy as np

import rushlight
from rushlight.checkpoints.gguf_tokenizer import gguf_stop_ids, gguf_tokenizer
from rushlight.formats.gguf import read_gguf
from tests.support.gguf_files import write_metadata

_EDGES = [0, 1, 2, 3, 4, 5, 8, 9, 31, 32, 255, 256, 2**16, 2**31, 2**32 - 1, 2**40, 2**63, 2**64 - 1]


def load(data: bytes) -> None:
    """All that is done with a file before its weights are looked at."""
    file = read_gguf(memoryview(data))
    assert sum(tensor.data.nbytes for tensor in file.tensors.values()) <= len(data)
    assert all(isinstance(value, int | float | str | list) for value in file.metadata.values())
    stops = gguf_stop_ids(file.metadata)
    if (tokenizer := gguf_tokenizer(file.metadata)) is not None:
        tokenizer.decode([*tokenizer.encode("<s>ab a<t>  b\N{LLAMA}</s>"), *stops, *range(16)])
        tokenizer.backend.to_str()
        tokenizer.encode_chat([{"role": "user", "content": "ab"}])


def seeds() -> list[bytes]:
    """A small file for each kind of tokenizer."""
    shared = {"tokens": ["<unk>", "<s>", "</s>", "<t>", "<0x61>", "a", "b", "ab", "▁", "▁a", "[PAD10]"]}
    shared |= {"token_type": [2, 3, 3, 4, 6, 1, 1, 1, 1, 1, 5], "bos_token_id": 1, "eos_token_id": 2}
    shared |= {"add_bos_token": True, "add_eos_token": False}
    kinds = [
        {"model": "gpt2", "pre": "llama-bpe", "merges": ["a b", "▁ a"]},
        {"model": "llama", "scores": [-float(i) for i in range(11)], "add_space_prefix": True},
        {"model": "gemma4", "merges": ["a b", "▁ a"], "unknown_token_id": 0},
    ]
    others = {
        "general.alignment": 32,
        "tokenizer.chat_template": "{% for m in messages %}{{ m.content }}{% endfor %}",
    }
    tensors = {"F32": np.ones((2, 8), np.uint8), "Q8_0": np.ones((2, 34), np.uint8)}
    with tempfile.TemporaryDirectory() as folder:
        files = []
        for kind in kinds:
            metadata = others | {f"tokenizer.ggml.{key}": value for key, value in (shared | kind).items()}
            files.append(write_metadata(Path(folder, "seed.gguf"), metadata, tensors).read_bytes())
        return files


def mutate(data: bytes, generator: random.Random) -> bytes:
    """Nothing in a header is aligned, so a change may start at any byte, but most start at a small number."""
    changed = bytearray(data)
    numbers = [i for i in range(len(data) - 4) if data[i] and not any(data[i + 1 : i + 4])] or [0]
    for _ in range(generator.randint(1, 3)):
        at = generator.choice(numbers) if generator.random() < 0.5 else generator.randrange(len(data))
        size, other = generator.choice([1, 1, 4, 8]), generator.randrange(len(data))
        value = generator.choice([generator.choice(_EDGES), data[at] + generator.randint(-2, 2), data[other]])
        changed[at : at + size] = (value % 256**size).to_bytes(size, "little")
    return bytes(changed[: generator.randrange(len(data))] if generator.random() < 0.03 else changed)


def _fuzz(corpus: str, *flags: str) -> None:
    def attempt(data: bytes) -> None:
        with contextlib.suppress(rushlight.Error):
            load(data)

    def mutator(data: bytes, most: int, seed: int) -> bytes:
        return mutate(data, random.Random(seed)) if data and seed % 2 else atheris.Mutate(data, most)

    Path(corpus).mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(seeds()):
        Path(corpus, f"seed{number}").write_bytes(seed)
    atheris.Setup(
        [sys.argv[0], corpus, "-timeout=10", "-rss_limit_mb=1024", *flags], attempt, custom_mutator=mutator
    )
    atheris.Fuzz()


if __name__ == "__main__":
    _fuzz(*sys.argv[1:])
