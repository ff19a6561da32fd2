import contextlib
import io
import os
import select
import signal
import socket
import subprocess
import sys

import openai
import pytest

import rushlight
from rushlight.llm.stream import Stream
from tests.support.checkpoints import write_checkpoint, write_tokenizer
from tests.support.cli import cli
from tests.support.processes import PATIENCE

SMALL = "--weights", "f32", "--context", 128


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("commands") / "petit modèle")


@pytest.fixture(scope="module")
def llm(model, device):
    with rushlight.LLM(model, weights="f32", context=128, device=device) as loaded:
        yield loaded


@pytest.fixture
def asked(monkeypatch):
    """What each call of `LLM.stream` was given."""
    calls, stream = [], rushlight.LLM.stream

    def record(self, given, **options):
        calls.append(given)
        return stream(self, given, **options)

    monkeypatch.setattr(rushlight.LLM, "stream", record)
    return calls


def said(role, content):
    return {"role": role, "content": content}


def test_generate_answers_through_the_template(model, llm):
    sampling = {
        "temperature": 1.3,
        "top_k": 40,
        "top_p": 0.9,
        "min_p": 0.01,
        "repetition_penalty": 1.1,
        "seed": 3,
    }
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in sampling.items()]
    outcome = cli("generate", model, "Hi", "--system", "Be brief", "-n", 12, *flags, *SMALL)
    expected = llm.chat([said("system", "Be brief"), said("user", "Hi")], max_tokens=12, **sampling)
    assert (outcome.code, outcome.out) == (0, expected.text + "\n")


def test_generate_continues_raw_text_from_standard_input(model, llm, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("Once"))
    outcome = cli("generate", model, "-", "--raw", "-n", 12, *SMALL)
    assert outcome.out == llm.generate("Once", max_tokens=12).text + "\n"


def test_a_model_with_no_template_continues_and_cannot_chat(tmp_path, asked):
    write_tokenizer(write_checkpoint(tmp_path), chat_template=None)
    assert cli("generate", tmp_path, "Once", "-n", 1, *SMALL).code == 0
    assert asked == ["Once"]
    assert "has no chat template" in cli("chat", tmp_path, *SMALL).err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["x" * 200], "prompt is too long"),
        (["Hi", "--top-p", 2], "top_p must be a number from 0 to 1"),
        (["Hi", "--raw", "--system", "x"], "leave out --raw"),
        (["caf\udce9"], "not valid Unicode"),
    ],
)
def test_generate_explains_errors_in_a_line(model, arguments, expected):
    outcome = cli("generate", model, *arguments, *SMALL)
    [line] = outcome.err.splitlines()
    assert (outcome.code, outcome.out) == (1, "")
    assert expected in line


def test_chat_keeps_clears_and_survives_an_overlong_turn(model, llm, asked, monkeypatch):
    typed = ["one\\", "two", "", "x" * 200, "three", "/clear", "four", "/exit", "five"]
    monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(typed)))
    outcome = cli("chat", model, "--system", "S", "-n", 5, *SMALL)
    first = [said("system", "S"), said("user", "one\ntwo")]
    second = [*first, said("assistant", llm.chat(first, max_tokens=5).text), said("user", "three")]
    third = [said("system", "S"), said("user", "four")]
    assert [asked[0], *asked[3:]] == [first, second, third]
    assert outcome.out == "".join(llm.chat(turn, max_tokens=5).text + "\n" for turn in (first, second, third))
    assert outcome.code == 0
    assert "too long" in outcome.err


def test_ctrl_c_stops_the_reply_and_keeps_the_conversation(model, llm, asked, monkeypatch):
    step = Stream._wait_and_read

    def interrupt_the_first_reply(stream):
        if len(asked) == 1 and len(stream.completion.text) >= 3:
            signal.raise_signal(signal.SIGINT)
        return step(stream)

    monkeypatch.setattr(Stream, "_wait_and_read", interrupt_the_first_reply)
    monkeypatch.setattr(sys, "stdin", io.StringIO("one\ntwo\n"))
    outcome = cli("chat", model, "-n", 16, *SMALL)
    first, partial, second = asked[1]
    whole = llm.chat([first], max_tokens=16).text
    assert (first, second) == (said("user", "one"), said("user", "two"))
    assert 3 <= len(partial["content"]) < len(whole)
    assert whole.startswith(partial["content"])
    assert (outcome.code, outcome.out) == (
        0,
        f"{partial['content']}\n{llm.chat(asked[1], max_tokens=16).text}\n",
    )


@contextlib.contextmanager
def command(*arguments, **streams):
    words = [sys.executable, "-m", "rushlight", *map(str, [*arguments, *SMALL])]
    with subprocess.Popen(words, env=os.environ | {"TERM": "xterm", "PYTHONUTF8": "1"}, **streams) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="It needs a pseudo-terminal.")
def test_chat_edits_lines_in_a_terminal(model):
    ours, theirs = os.openpty()

    def read_until(text):
        seen = b""
        while text.encode() not in seen.replace(b"\r", b""):
            assert select.select([ours], [], [], PATIENCE)[0], seen
            seen += os.read(ours, 1)

    with command("chat", model, "-n", 6, stdin=theirs, stdout=theirs, stderr=theirs) as process:
        os.close(theirs)
        read_until(">")
        os.write(ours, b"lp\x01/he\r")  # Ctrl-A goes to the line's start.
        read_until("Alt-Enter")
        read_until(">")
        os.write(ours, b"Hi\r")
        read_until("6 tokens")
        read_until(">")
        os.write(ours, b"\x04")
        assert process.wait(PATIENCE) == 0
    os.close(ours)


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="It sends a signal.")
def test_serve_listens_on_loopback_until_ctrl_c(model, llm):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "encoding": "utf-8"}
    with command("serve", model, "--port", 0, "--api-key", "key", **pipes) as process:
        banner = process.stdout.readline()
        assert banner.startswith("Serving petit modèle at http://127.0.0.1:")
        direct = openai.DefaultHttpxClient(trust_env=False)
        with openai.OpenAI(base_url=banner.split()[-1], api_key="key", http_client=direct) as client:
            reply = client.chat.completions.create(model="any", messages=[said("user", "Hi")], max_tokens=6)
        assert reply.choices[0].message.content == llm.chat([said("user", "Hi")], max_tokens=6).text
        process.send_signal(signal.SIGINT)
        assert "Traceback" not in process.communicate(timeout=PATIENCE)[1]


def test_serve_reports_a_busy_port_before_it_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        outcome = cli("serve", "./absent", "--port", taken.getsockname()[1])
    assert outcome.code == 1
    assert "choose another --host or --port" in outcome.err
