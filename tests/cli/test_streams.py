"""Text on its way into and out of the commands, whatever the system's own encoding."""

import contextlib
import io
import os
import sys
from types import SimpleNamespace

import pytest

from rushlight.cli import chat, generate, main
from tests.support.cli import cli
from tests.support.processes import piped

TEXT = "Où est 東京?\n🦙"
ECHO = """
from rushlight.cli import generate, main
from tests.cli.test_streams import echo
generate.open_llm = echo
main()
"""


class Echoed(list):
    def close(self):
        self.completion = SimpleNamespace(content="".join(self), prompt_tokens=1, tokens=[])


@contextlib.contextmanager
def echo(*_, **__):
    """A model that answers with what it was asked, in brackets."""

    def stream(messages, **_):
        pieces = Echoed(["[", messages[-1]["content"], "]"])
        pieces.close()
        return pieces

    plain = SimpleNamespace(dialect=SimpleNamespace(hides_markers=False))
    yield SimpleNamespace(has_chat_template=True, context=100, stream=stream, _chat=plain)


@pytest.fixture(autouse=True)
def pipe_in(monkeypatch):
    """Gives a function that sets standard input to bytes, opened as Windows' Python would."""
    for command in (generate, chat):
        monkeypatch.setattr(command, "open_llm", echo)
    return lambda data: monkeypatch.setattr(
        sys, "stdin", data and io.TextIOWrapper(io.BytesIO(data), "cp1252", newline="\n")
    )


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n"])
def test_piped_text_is_utf_8_however_it_was_saved(pipe_in, encoding, line_end):
    pipe_in(TEXT.replace("\n", line_end).encode(encoding))
    assert cli("generate", "model", "-").out == f"[{TEXT}]\n"
    pipe_in(TEXT.replace("\n", f"\\{line_end}").encode(encoding))
    assert cli("chat", "model").out == f"[{TEXT}]\n"


@pytest.mark.parametrize("command", [("generate", "model", "-"), ("chat", "model")], ids=["generate", "chat"])
@pytest.mark.parametrize(
    ("data", "reason"),
    [(TEXT.encode("utf-16"), "not UTF-8"), ("Où ça".encode("cp1252"), "not UTF-8"), (None, "closed")],
    ids=["utf-16", "cp1252", "closed"],
)
def test_input_that_cannot_be_read_is_explained(pipe_in, command, data, reason):
    pipe_in(data)
    outcome = cli(*command)
    [line] = outcome.err.splitlines()
    assert (outcome.code, outcome.out) == (1, "")
    assert line.startswith(f"rushlight: error: standard input is {reason}")


def test_a_process_with_another_encoding_pipes_utf_8():
    finished = piped(TEXT.encode(), "-c", ECHO, "generate", "model", "-", PYTHONIOENCODING="cp1252")
    assert finished.stdout.decode() == f"[{TEXT}]\n".replace("\n", os.linesep)
    finished = piped(b"", "-m", "rushlight", "cache", "clear", "東京", PYTHONIOENCODING="cp1252")
    assert "nothing is cached for 東京" in finished.stderr.decode()


def test_a_terminal_keeps_its_encoding(monkeypatch):
    class Terminal(io.BytesIO):
        def isatty(self):
            return True

    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(screen := Terminal(), "latin-1", newline="\n"))
    with pytest.raises(SystemExit):
        main(["generate", "model", "Où 東"])
    assert screen.getvalue() == b"[O\xf9 ?]\n"


def test_a_prompt_is_not_expanded_as_a_path_would_be():
    """On Windows the command-line library does that, unless it is told not to."""
    for prompt in ("*", "~/%PATH% costs $PATH"):
        finished = piped(b"", "-c", ECHO, "generate", "model", prompt)
        assert finished.stdout.decode().splitlines() == [f"[{prompt}]"]
