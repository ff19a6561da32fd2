"""Decoding under a JSON Schema against decoding freely, on random weights with a real tokenizer.

python -m benchmarks.grammar --model llama-3.1-8b --sequences 1 8
"""

import argparse
import time
from statistics import median

from rushlight.checkpoints.repository import open_repository
from rushlight.checkpoints.tokenizer import read_tokenizer
from rushlight.llm.bench import open_engine, random_prompt
from rushlight.llm.engine import Engine
from rushlight.llm.formats import FORMATS, read_format
from rushlight.llm.grammar import Vocabulary
from rushlight.llm.sampling import Sampling
from rushlight.llm.scheduler import Sequence

# Random weights would never end a string or a number of their own accord.
PERSON = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer", "minimum": 0, "maximum": 120},
    "role": {"enum": ["author", "editor", "reader"]},
}
SCHEMA = {
    "type": "array",
    "minItems": 1000,
    "items": {"type": "object", "properties": PERSON, "required": [*PERSON], "additionalProperties": False},
}


def rate(engine: Engine, vocabulary: Vocabulary | None, count: int, tokens: int) -> float:
    """Tokens a second in all. With a vocabulary, every sequence follows the schema."""
    answer = read_format(dict.fromkeys(FORMATS) | {"json_schema": SCHEMA})
    sequences = [
        Sequence(
            random_prompt(engine, 8, seed),
            8 + tokens,
            Sampling(temperature=1, seed=seed),
            matcher=vocabulary and vocabulary.matcher(answer.option, [answer.definition]),
        )
        for seed in range(count)
    ]
    started = time.perf_counter()
    for sequence in sequences:
        engine.add(sequence)
    while unfinished := [s for s in sequences if s.next_token() is not None or not s.has_ended]:
        engine.wait(unfinished)
    return count * tokens / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="llama-3.1-8b")
    parser.add_argument(
        "--tokenizer", default="HuggingFaceTB/SmolLM3-3B", help="Its vocabulary is Llama 3's."
    )
    parser.add_argument("--sequences", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--tokens", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    engine, tokenizer = open_engine(args.model), read_tokenizer(open_repository(args.tokenizer))
    vocabulary = Vocabulary(tokenizer.backend, engine.runner.vocabulary, [tokenizer.end_id])
    for count in args.sequences:
        rounds = [
            [rate(engine, v, count, args.tokens) for v in (None, vocabulary)] for _ in range(args.repeats + 1)
        ]
        free, bound = map(median, zip(*rounds[1:], strict=True))  # The first round warms up.
        print(
            f"{count} at once: {free:,.0f} tokens/s free, {bound:,.0f} under the schema ({bound / free:.0%})"
        )


if __name__ == "__main__":
    main()
