"""The chat's face in a terminal: a prompt that edits, and replies rendered as they come."""

from __future__ import annotations

import re
import signal
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from markdown_it import MarkdownIt
from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from rich.console import Console, RenderableType
from rich.live import Live
from rich.markdown import Markdown
from rich.segment import Segment, SegmentLines
from rich.text import Text

if TYPE_CHECKING:
    from rushlight.llm.stream import Stream

_FRAME_SECONDS = 0.05
# With these a model could move the cursor, rename the window or write to the clipboard.
_CONTROLS = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")
# Rich leaves HTML out, which would lose text such as `List<int>`.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])


def typed_messages(commands: Iterable[str]) -> Iterator[str]:
    """Until Ctrl-D."""
    keys = KeyBindings()
    keys.add("enter")(_send_or_break)
    keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
    session: PromptSession[str] = PromptSession(
        [("bold ansiyellow", "> ")],
        multiline=True,
        prompt_continuation="  ",
        key_bindings=keys,
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
    )
    while True:
        try:
            yield session.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return


def _send_or_break(event: KeyPressEvent) -> None:
    buffer = event.current_buffer
    # Not every terminal marks a paste, but only a paste has more keys waiting behind its Enter.
    if any(press.key != Keys.CPRResponse for press in event.app.key_processor.input_queue):
        buffer.insert_text("\n")
    elif buffer.text.endswith("\\") and buffer.document.is_cursor_at_the_end:
        buffer.delete_before_cursor()
        buffer.insert_text("\n")
    else:
        buffer.validate_and_handle()


def show_reply(stream: Stream) -> None:
    console, started = Console(highlight=False), 0.0
    live = Live(Text("\N{HORIZONTAL ELLIPSIS}", "dim"), console=console, auto_refresh=False, transient=True)
    with _closed_by_ctrl_c(stream), _without_echo(), live:
        view = ReplyView(live)
        try:
            for delta in stream.deltas():
                started = started or time.perf_counter()
                view.add(delta.reasoning, delta.content)
        finally:
            view.finish()
    if (count := len(stream.completion.tokens)) > 1:
        rate = (count - 1) / (time.perf_counter() - started)
        console.print(Text(f"{count} tokens, {rate:.1f} a second", "dim"))
    console.print()


@contextmanager
def _closed_by_ctrl_c(stream: Stream) -> Iterator[None]:
    """An exception could land in the middle of drawing. Only a second press raises one."""

    def close(*_: object) -> None:
        stream.close()
        signal.signal(signal.SIGINT, usual)

    usual = signal.signal(signal.SIGINT, close)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, usual)


@contextmanager
def _without_echo() -> Iterator[None]:
    """Keys that are pressed meanwhile would move the cursor. They wait for the next prompt instead."""
    if sys.platform == "win32":  # It echoes only while a program reads.
        yield
        return
    import termios

    usual, quiet = termios.tcgetattr(sys.stdin), termios.tcgetattr(sys.stdin)
    quiet[3] &= ~termios.ECHO  # Among the local modes.
    try:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, quiet)
        yield
    finally:
        termios.tcsetattr(sys.stdin, termios.TCSADRAIN, usual)


class ReplyView:
    """What can no longer change is printed for good, and only the rest is drawn again and again."""

    def __init__(self, live: Live) -> None:
        self._live = live
        self._console = live.console
        self._thinking = self._answer = ""
        self._next_frame = 0.0

    def add(self, reasoning: str, content: str) -> None:
        self._thinking += _CONTROLS.sub("", reasoning)
        self._answer += _CONTROLS.sub("", content)
        if (now := time.perf_counter()) >= self._next_frame:
            self._draw()
            # The model waits meanwhile, so a long block of code is drawn less often.
            self._next_frame = now + max(_FRAME_SECONDS, 10 * (time.perf_counter() - now))

    def finish(self) -> None:
        self._live.update("", refresh=True)
        self._end_thinking()
        if self._answer.strip():
            self._print(_Answer(self._answer))

    def _draw(self) -> None:
        changing: RenderableType
        if self._answer:
            self._end_thinking()
            lines = self._answer.split("\n")
            whole = _PARSER.parse("\n".join(lines[:-1]))
            starts = [token.map[0] for token in whole if token.level == 0 and token.map]
            if len(starts) > 1:
                settled, self._answer = "\n".join(lines[: starts[-1]]), "\n".join(lines[starts[-1] :])
                self._print(_Answer(settled))
                self._console.print()
            changing = _Answer(self._answer)
        else:
            settled, found, self._thinking = self._thinking.rpartition("\n")
            if found:
                self._console.print(_dimmed(settled))
            changing = _dimmed(self._thinking)
        # Lines that have scrolled away could not be erased.
        visible = self._lines(changing)[-max(1, self._console.height - 2) :]
        self._live.update(SegmentLines(visible, new_lines=True), refresh=True)

    def _print(self, blocks: Markdown) -> None:
        self._console.print(SegmentLines(self._lines(blocks), new_lines=True))

    def _lines(self, part: RenderableType) -> list[list[Segment]]:
        """Without the blank ones that Rich puts around some blocks."""
        lines = self._console.render_lines(part, pad=False)
        filled = [number for number, line in enumerate(lines) if any(piece.text.strip() for piece in line)]
        return lines[filled[0] : filled[-1] + 1] if filled else []

    def _end_thinking(self) -> None:
        thinking, self._thinking = self._thinking, ""
        if thinking:
            self._console.print(_dimmed(f"{thinking}\n"))


class _Answer(Markdown):
    def __init__(self, text: str) -> None:
        super().__init__("", code_theme="ansi_dark", hyperlinks=False)
        self.parsed = _PARSER.parse(text)
        for token in (child for block in self.parsed for child in block.children or ()):
            if token.type == "softbreak":  # In a poem or an address, the lines are meant.
                token.type = "hardbreak"


def _dimmed(text: str) -> Text:
    return Text(text, "dim italic")
