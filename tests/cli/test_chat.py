"""The chat's commands, its context and its face in a terminal, on a scripted model."""

import contextlib
import io
import sys

import pytest
from prompt_toolkit.application import create_app_session
from prompt_toolkit.input import create_pipe_input
from prompt_toolkit.output import DummyOutput
from rich.console import Console
from rich.live import Live

from rushlight.cli import chat, generate, terminal
from tests.support.cli import cli
from tests.support.scripted import scripted_llm


@pytest.fixture
def run(monkeypatch):
    def run_with(llm, typed, *arguments):
        for command in (chat, generate):
            monkeypatch.setattr(command, "open_llm", lambda *_, **__: contextlib.nullcontext(llm))
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(typed)))
        return cli(*arguments or ("chat", "model"))

    return run_with


def test_commands_never_reach_the_model(run):
    llm = scripted_llm(["Yes"])
    outcome = run(llm, ["/help", "/hlep", "/etc/hosts is what?", "/no-think", "Hi"])
    assert "/clear" in outcome.out
    assert "no command /hlep" in outcome.err
    assert [prompt.endswith("</think>\n\n") for prompt in llm.prompts] == [False, True]


def test_thinking_is_printed_as_written_and_left_out_of_the_next_prompt(run):
    llm = scripted_llm([reply := "<think>Hm</think>Yes"])
    assert run(llm, ["One", "Two"]).out == f"{reply}\n" * 2
    assert "assistant\nYes</s>" in llm.prompts[1]
    run(llm, [], "generate", "model", "Hi", "--no-think")
    assert llm.prompts[2].endswith("</think>\n\n")
    llm = scripted_llm(["<|channel>thought\nHm<channel|>Yes"], "gemma4")
    assert run(llm, [], "generate", "model", "Hi").out == "Yes\n"


def test_a_full_context_drops_the_oldest_turns_and_says_so(run):
    llm = scripted_llm(["Yes"], context=200)
    outcome = run(llm, [f"Question {number}" for number in range(5)], "chat", "model", "--system", "Rules")
    assert outcome.out == "Yes\n" * 5
    assert outcome.err == "rushlight: the context is nearly full, so the oldest 6 messages were dropped\n"
    assert [word in llm.prompts[-1] for word in ("Rules", "Question 2", "Question 3")] == [True, False, True]


def test_a_reply_that_fills_the_context_gets_a_notice(run):
    llm = scripted_llm(["x" * 99], context=64)
    assert "filled the context of 64 tokens" in run(llm, ["Hi"]).err
    assert not run(llm, ["Hi"], "chat", "model", "-n", 5).err


@pytest.mark.parametrize(
    "keys",
    [
        "\x1b[200~one\rtwo\rthree\x1b[201~\r",
        "one\rtwo\rthree\r",
        "one\x1b\rtwo\x1b\rthree\r",
    ],
    ids=["a marked paste", "an unmarked paste", "Alt-Enter"],
)
def test_several_lines_are_one_message(keys):
    with create_pipe_input() as keyboard, create_app_session(keyboard, DummyOutput()):
        keyboard.send_text(keys)
        assert next(terminal.typed_messages([])) == "one\ntwo\nthree"


def test_a_reply_is_rendered_alike_however_it_comes_and_its_text_stays_text():
    answer = (
        "**Bold** List<int> [red]x \x1b]0;title\x07\nnext\n\n1. a\n\n2. b\n\n```c\nf();\n\ng();\n```\n\nEnd"
    )

    def printed(pieces):
        console = Console(file=io.StringIO(), width=60, force_terminal=False)
        view = terminal.ReplyView(Live(console=console))
        for reasoning, content in [("Hm\nso", ""), *(("", piece) for piece in pieces)]:
            view._next_frame = 0
            view.add(reasoning, content)
        view.finish()
        return [line.strip() for line in console.file.getvalue().splitlines() if line.strip()]

    lines = ["Hm", "so", "Bold List<int> [red]x ]0;title", "next", "1 a", "2 b", "f();", "g();", "End"]
    assert printed(answer) == printed([answer]) == lines
