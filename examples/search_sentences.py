"""Rank sentences by their likeness to a query, with all-MiniLM-L6-v2 on the GPU.

python examples/search_sentences.py "something to eat"
"""

import sys

import torch
from transformers import AutoModel, AutoTokenizer

import rushlight

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
LONGEST = 128
SENTENCES = [
    "The bakery on the corner sells warm bread from six.",
    "Our train was an hour late because of the snow.",
    "She tuned the cello before the concert.",
    "A kernel reads each weight once for every token.",
    "The puppy slept through the thunderstorm.",
]


class Embedder(torch.nn.Module):
    """Pooling is part of the module, so that it runs on the GPU too."""

    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(MODEL)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.encoder(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1))


def main(query: str = "something to eat") -> None:
    tokenizer = AutoTokenizer.from_pretrained(MODEL)

    def tokens(texts: list[str]) -> tuple[torch.Tensor, torch.Tensor]:
        batch = tokenizer(texts, padding=True, truncation=True, max_length=LONGEST, return_tensors="pt")
        return batch.input_ids, batch.attention_mask

    axes = {0: torch.export.Dim("batch", max=16), 1: torch.export.Dim("length", max=LONGEST)}
    with rushlight.compile(Embedder().eval(), tokens(SENTENCES), dynamic_shapes=(axes, axes)) as embed:
        scores = embed(*tokens(SENTENCES)) @ embed(*tokens([query]))[0]
    for score, sentence in sorted(zip(scores.tolist(), SENTENCES, strict=True), reverse=True):
        print(f"{score:5.2f}  {sentence}")


if __name__ == "__main__":
    main(*sys.argv[1:2])
