"""Streamed text."""

import pytest
from tokenizers import Tokenizer, decoders, models

from rushlight.llm.text import Detokenizer, StopStrings

LLAMA_BYTES = ["<0xF0>", "<0x9F>", "<0xA6>", "<0x99>"]


@pytest.mark.parametrize(
    ("preceding", "tokens", "pieces"),
    [
        ([], LLAMA_BYTES * 2, ["", "", "", "\N{LLAMA}"] * 2 + [""]),
        ([], ["▁a", "<s>", "▁b"], ["a", "", " b", ""]),
        (["▁a"], ["▁b"], [" b", ""]),
        (LLAMA_BYTES, [*LLAMA_BYTES, "▁b"], ["", "", "", "\N{LLAMA}", " b", ""]),
        (LLAMA_BYTES, ["▁b"], [" b", ""]),
        ([], [*LLAMA_BYTES, "<0xF0>"], ["", "", "", "\N{LLAMA}", "", "\ufffd"]),
    ],
)
def test_pieces_are_whole_characters_and_keep_their_spaces(preceding, tokens, pieces):
    ids = {name: number for number, name in enumerate(["<s>", "▁a", "▁b", *LLAMA_BYTES])}
    tokenizer = Tokenizer(models.BPE(ids, [], byte_fallback=True))
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    detokenizer = Detokenizer(tokenizer.decode, [ids[name] for name in preceding])
    assert [*(detokenizer.push(ids[name]) for name in tokens), detokenizer.rest()] == pieces


def test_text_is_held_back_only_while_it_may_begin_a_stop_string():
    stops = StopStrings(["END", "\n\n"])
    assert [stops.push(text) for text in ("aE", "N", "d\n", "bEN")] == ["a", "", "ENd", "\nb"]
    assert not stops.found
    assert (stops.push("D\n\n"), stops.found) == ("", True)
    assert StopStrings(["END"]).push("aEN", final=True) == "aEN"
