"""Streamed text. `tests/browser/test_chat_text.py` gives the chat page the same vectors."""

import random

import pytest

from rushlight.checkpoints.gguf_tokenizer import gguf_tokenizer
from rushlight.llm.text import Detokenizer, StopStrings
from tests.support.text_vectors import VECTORS
from tests.support.vocabularies import TEXTS, gguf_vocabulary


def streamed(decode, tokens, stops=(), preceding=()):
    """A piece for each token and a last of what was held back, and whether a stop string ended them."""
    detokenizer, stopper = Detokenizer(decode, preceding), StopStrings(stops)
    pieces = [stopper.push(detokenizer.push(token)) for token in tokens if not stopper.found]
    pieces.append("" if stopper.found else stopper.push(detokenizer.rest(), final=True))
    return pieces, stopper.found


@pytest.mark.parametrize("vector", VECTORS.values(), ids=VECTORS)
def test_pieces(vector):
    backend, tokens, preceding = vector.tokenizer()
    assert streamed(backend.decode, tokens, vector.stops, preceding) == (vector.pieces, vector.stopped)


@pytest.mark.parametrize("model", ["gpt2", "llama", "gemma4"])
def test_the_pieces_make_up_the_whole_text_before_its_first_stop(model):
    tokenizer, generator = gguf_tokenizer(gguf_vocabulary(model)), random.Random(0)
    tokens = tokenizer.encode("".join(TEXTS))
    whole = tokenizer.decode(tokens)
    assert "".join(streamed(tokenizer.decode, tokens)[0]) == whole
    for _ in range(30):
        stops = [whole[at : at + generator.randint(1, 9)] for at in generator.sample(range(len(whole)), 3)]
        end = next(end for end in range(len(whole) + 1) if whole[:end].endswith(tuple(stops)))
        longest = max(len(stop) for stop in stops if whole[:end].endswith(stop))
        assert "".join(streamed(tokenizer.decode, tokens, stops)[0]) == whole[: end - longest]
