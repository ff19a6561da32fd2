"""`rushlight finetune`: its records, its checkpoints and the adapter that it writes."""

import itertools
import json

import pytest

import rushlight
from rushlight.llm.source import read_source
from rushlight.tasks.finetune.records import IGNORED, Reader
from rushlight.tasks.train.training import Training
from tests.support.checkpoints import TEMPLATE, VOCABULARY, write_checkpoint, write_tokenizer
from tests.support.cli import cli

OPTIONS = ["--lr", 0.02, "--epochs", 6, "--batch-size", 3, "--rank", 4, "--held-out", 0.2, "--max-tokens", 40]


def chat(*contents):
    roles = itertools.cycle(("user", "assistant"))
    return {
        "messages": [{"role": role, "content": text} for text, role in zip(contents, roles, strict=False)]
    }


def write_records(path, *records):
    lines = (x if isinstance(x, bytes) else json.dumps(x).encode() for x in records)
    path.write_bytes(b"\n".join(lines) + b"\n")
    return path


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), num_hidden_layers=1)


def learned(model, path):
    """For each example of each record, the text of its labels."""
    tokenizer = read_source(model, weights="f32").tokenizer
    records = Reader(tokenizer, {tokenizer.end_id}, VOCABULARY, 100).read(path)
    for tokens, labels in itertools.chain(*records):
        assert labels[-1] == IGNORED and ((labels[:-1] == tokens[1:]) | (labels[:-1] == IGNORED)).all()
    decode = tokenizer.backend.decode
    return [
        [decode(x.labels[x.labels != IGNORED], skip_special_tokens=False) for x in record]
        for record in records
    ]


def test_the_loss_is_on_replies_and_on_whole_texts(model, tmp_path):
    unweighted = chat("a", "b", "c", "d")
    unweighted["messages"][1]["weight"] = 0
    path = write_records(
        tmp_path / "data", chat("Hi", "é!", "Why?", "So.", "Oh"), b" ", {"text": "abc"}, unweighted
    )
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert learned(model, path) == [["é!</s>So.</s>"], ["abc</s>"], ["d</s>"]]


def test_a_template_that_rewrites_earlier_replies_gives_an_example_for_each(tmp_path):
    model = write_checkpoint(tmp_path / "model")
    forgetful = "message.content if loop.last or message.role == 'user' else message.content[-1]"
    write_tokenizer(model, chat_template=TEMPLATE.replace("message.content", forgetful))
    path = write_records(tmp_path / "data", chat("a", "hm, b", "c", "hm, d"))
    assert learned(model, path) == [["hm, b</s>", "hm, d</s>"]]
    write_tokenizer(model, chat_template=TEMPLATE.replace("assistant\n", "assistant\nThinking:"))
    with pytest.raises(rushlight.Error, match="line 1: the model's chat template does not start a reply"):
        learned(model, path)


@pytest.mark.parametrize(
    ("record", "message"),
    [
        (b'{"text": "cut', "is not JSON"),
        (b'{"text": "caf\xe9"}', "is not UTF-8"),
        ([], "either messages or a text"),
        ({"prompt": "a"}, "either messages or a text"),
        ({"text": ""}, "not empty"),
        ({"text": "\ud800"}, "lone surrogate"),
        ({"text": "a" * 40}, "more than 40 tokens"),
        ({"text": "a" * 100_000}, "more than 40 tokens"),
        ({"messages": "Hi"}, "messages must be a list"),
        ({"messages": [{"role": "user"}]}, "message 0 must have"),
        (chat("Hi"), "no reply from the assistant"),
    ],
)
def test_a_bad_record_is_named_before_anything_is_written(model, record, message, tmp_path):
    path = write_records(tmp_path / "data.jsonl", {"text": "fine"}, b"", record)
    outcome = cli("finetune", model, path, "-o", tmp_path / "out", *OPTIONS)
    assert outcome.code == 1 and "data.jsonl, line 3: " in outcome.err and message in outcome.err
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "query"], "this model has down_proj, gate_proj"),
        (["--lr", "nan"], "--lr must be"),
        (["--held-out", 1], "--held-out must be"),
        (["-o", None], "a folder of its own"),
    ],
)
def test_a_bad_option_is_named(model, options, message, tmp_path):
    path = write_records(tmp_path / "data.jsonl", {"text": "fine"})
    outcome = cli("finetune", model, path, "-o", tmp_path / "out", *(x or model for x in options))
    assert outcome.code == 1 and message in outcome.err


@pytest.mark.slow
def test_a_job_learns_its_reply_and_an_interrupted_one_ends_the_same(model, device, tmp_path, monkeypatch):
    path = write_records(tmp_path / "data.jsonl", *(chat(letter, "Yo") for letter in "abcdefghij"))

    def finetune(folder, *options):
        return cli(
            "finetune",
            model,
            path,
            "-o",
            tmp_path / folder,
            "--target",
            "down_proj",
            "--target",
            "up_proj",
            *OPTIONS,
            *options,
        )

    whole = finetune("whole")
    losses = [float(line.rpartition(" ")[2]) for line in whole.out.splitlines() if "held-out" in line]
    assert whole.code == 0 and len(losses) == 7 and losses[-1] < losses[0] / 10
    assert sorted(x.name for x in (tmp_path / "whole").iterdir()) == [
        "adapter_config.json",
        "adapter_model.safetensors",
    ]
    with rushlight.LLM(model, lora=tmp_path / "whole", context=64, device=device) as llm:
        assert llm.chat(chat("z")["messages"], temperature=0, max_tokens=5).text == "Yo"

    passes, backward = itertools.count(1), Training.backward

    def interrupted(*arguments):
        if next(passes) == 14:  # Within a step, of the second epoch.
            raise KeyboardInterrupt
        return backward(*arguments)

    monkeypatch.setattr(Training, "backward", interrupted)
    stopped = finetune("broken")
    assert stopped.code == 130 and "the same command goes on" in stopped.err
    assert "other options" in finetune("broken", "--seed", 1).err
    assert "resuming after step 4 of 18" in finetune("broken").out
    for file in (tmp_path / "whole").iterdir():
        assert (tmp_path / "broken" / file.name).read_bytes() == file.read_bytes()
