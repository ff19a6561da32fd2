"""Prompts, templates and streamed text."""

import json

import pytest
from tokenizers import Tokenizer, decoders, models

import rushlight
from rushlight.checkpoints.repository import Repository
from rushlight.checkpoints.tokenizer import read_tokenizer
from rushlight.llm.text import Detokenizer, StopStrings
from tests.support.checkpoints import TEMPLATE, VOCABULARY, write_tokenizer

MESSAGES = [
    {"role": "system", "content": "Be <brief> & \N{LLAMA}"},
    {"role": "user", "content": "  I'M 12345\n\n你好<extra>"},
    {"role": "assistant", "content": "Yes"},
    {"role": "user", "content": "Go on"},
]

ELABORATE = """\
{% if tools is not none %}tools{% endif %}
{% for message in messages %}
    {% if message.role == "system" %}{{ message | tojson }}{% continue %}{% endif %}
    <turn>{% generation %}{{ message.content | trim }}{% endgeneration %}{{ eos_token }}
{% endfor %}
{{ strftime_now("%%") }}{{ pad_token }}
"""

EXTRA = {"content": "<extra>", "lstrip": False, "rstrip": False, "normalized": False, "special": True}


@pytest.mark.parametrize(
    ("config", "file"),
    [
        ({}, None),
        ({"bos_token": {"content": "<s>", "__type": "AddedToken"}}, None),
        (
            {
                "chat_template": [
                    {"name": "tool_use", "template": "no"},
                    {"name": "default", "template": TEMPLATE},
                ]
            },
            None,
        ),
        ({"added_tokens_decoder": {str(VOCABULARY): EXTRA}}, None),
        ({}, ELABORATE),
        ({"chat_template": None}, ELABORATE.replace("\n", "\r\n")),
    ],
)
def test_prompt_ids_equal_transformers(config, file, tmp_path):
    from transformers import AutoTokenizer

    write_tokenizer(tmp_path, **config)
    if file:
        (tmp_path / "chat_template.jinja").write_bytes(file.encode())
    ours, theirs = read_tokenizer(Repository(str(tmp_path))), AutoTokenizer.from_pretrained(tmp_path)
    expected = theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)
    assert ours.encode_chat(MESSAGES) == expected
    assert expected.count(1) == (0 if file else 1)
    assert ours.encode(MESSAGES[1]["content"]) == theirs.encode(MESSAGES[1]["content"])


def test_truncation_left_in_the_file_does_not_cut_a_prompt(tmp_path):
    write_tokenizer(tmp_path)
    path = tmp_path / "tokenizer.json"
    truncation = {"max_length": 4, "stride": 0, "strategy": "LongestFirst", "direction": "Right"}
    path.write_text(json.dumps(json.loads(path.read_bytes()) | {"truncation": truncation}))
    assert len(read_tokenizer(Repository(str(tmp_path))).encode("0123456789")) == 11


@pytest.mark.parametrize(
    ("template", "message"),
    [
        (None, "no chat template"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("{% for %}", "not valid"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_a_template_that_fails_gives_its_reason(template, message, tmp_path):
    write_tokenizer(tmp_path, chat_template=template)
    with pytest.raises(rushlight.Error, match=message):
        read_tokenizer(Repository(str(tmp_path))).encode_chat(MESSAGES)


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
