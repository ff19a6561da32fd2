"""Splits a reply into thinking, answer and tool calls as it comes. How it is cut changes nothing."""

from __future__ import annotations

import json
from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import compress
from typing import Any, Literal

from rushlight.llm.chat.calls import Call, ReadCalls, Tools

Kind = Literal["reasoning", "content", "calls", "ignored"]
# A call's closing marker may stand inside one of its strings, so a few later ones are tried too.
_MOST_CLOSINGS = 8


@dataclass(frozen=True)
class Region:
    """A part of a reply, between two markers. Those are regular expressions."""

    kind: Kind
    opening: str
    closing: str = r"\Z"
    read: ReadCalls | None = None
    leads: bool = False
    """Whether it counts only before the answer has begun."""


@dataclass(frozen=True)
class Layout:
    regions: Sequence[Region]
    rest: Kind = "content"
    """What lies outside them."""
    begun: str = ""
    """The start of the reply, if the prompt wrote it."""
    tools: Tools = field(default_factory=dict)


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[Call] = field(default_factory=list)


class Parser:
    """Markers may be special tokens, which are pushed as hidden text: they match, but are never given out."""

    def __init__(self, layout: Layout) -> None:
        self.reasoning_end = 0
        """Where the thinking has got to, in all that was pushed."""
        self._layout = layout
        self._regions = [region for region in layout.regions if layout.tools or region.kind != "calls"]
        self._text = layout.begun
        self._is_shown = bytearray(len(layout.begun))
        self._ending = ""
        """The hidden text with which it ends, which at the last is the stop token."""
        self._at = 0
        """All before it has been dealt with."""
        self._open: tuple[Region, Any] | None = None
        """The region that it is in, and the match that opened it."""
        self._searched = self._closings = 0
        """In a call: where to look for its closing marker, and how many have been tried."""
        self._is_leading = True
        self._has_regions = self._has_calls = False
        self._spaces: dict[str, str] = {}
        """For the thinking and the answer, once each has begun: the white space that waits for more text."""
        self._parts = Parts()

    @property
    def length(self) -> int:
        return len(self._text)

    def push(self, text: str, *, is_hidden: bool = False) -> None:
        self._text += text
        self._is_shown += bytes([not is_hidden]) * len(text)
        if text:
            self._ending = text if is_hidden else ""

    def take(self, *, is_final: bool = False, is_cut: bool = False) -> Parts:
        """What has become certain. In a reply that was cut short, a call that is still open is only text."""
        while self._outside(is_final) if self._open is None else self._inside(is_final, is_cut):
            pass
        if is_final and not self._has_calls:
            self._parts.content += self._spaces.pop("content", "")
        parts, self._parts = self._parts, Parts()
        return parts

    def _outside(self, is_final: bool) -> bool:
        """Like `_inside`, it says whether it got past a marker."""
        found = [
            (region, match)
            for region in self._regions
            if (self._is_leading or not region.leads)
            and (match := self._find(region.opening, self._at, is_final, anchored=region.leads))
        ]
        region, match = min(found, key=lambda pair: pair[1].start(), default=(None, None))
        stop = match.start() if match else len(self._text)
        self._is_leading &= stop == self._at
        self._give(self._layout.rest, stop)
        if region is None or match is None:
            return False
        if not self._is_settled(match, is_final) or stop == len(self._text):
            return False
        self._open, self._searched, self._closings = (region, match), match.end(), 0
        if region.kind != "calls":
            self._at, self._has_regions = match.end(), True
        return True

    def _inside(self, is_final: bool, is_cut: bool) -> bool:
        assert self._open is not None
        region, opening = self._open
        match = self._find(region.closing, self._searched, is_final)
        self._searched = stop = match.start() if match else len(self._text)
        is_closed = match is not None and self._is_settled(match, is_final)
        end = match.end() if is_closed else stop
        if region.kind != "calls":
            self._give(region.kind, stop)
            if region.kind == "reasoning" and end > len(self._layout.begun):
                self.reasoning_end = end
        if not is_closed and not is_final:
            return False
        is_last = stop == len(self._text)
        if region.kind != "calls" or (not (is_cut and is_last) and self._read_calls(stop, match)):
            self._at = end
        elif not is_last and self._closings < _MOST_CLOSINGS:
            self._searched, self._closings = stop + 1, self._closings + 1
            return True
        else:
            self._is_leading = False
            self._give("content", opening.end())
        if self._at == opening.start():  # Markers of no width would match here again.
            self._give(self._layout.rest, self._at + 1)
        self._open = None
        return True

    def _read_calls(self, stop: int, closing: Any) -> bool:
        assert self._open is not None
        (region, opening), tools = self._open, self._layout.tools
        assert region.read is not None
        groups = [*opening.groupdict().items(), *(closing.groupdict().items() if closing else ())]
        body = self._text[opening.end() : stop].removesuffix(self._ending if stop == len(self._text) else "")
        try:
            calls = region.read(body, {k: v for k, v in groups if v}, tools)
            json.dumps(calls, allow_nan=False, ensure_ascii=False).encode()  # It must be fit to send on.
        except (ValueError, LookupError, RecursionError):
            return False
        if not calls or not all(name in tools for name, _ in calls):
            return False
        self._parts.calls += calls
        self._has_regions = self._has_calls = True
        return True

    def _find(self, pattern: str, start: int, is_final: bool, *, anchored: bool = False) -> Any:
        """A match, or the start of one that more text may complete."""
        find = compiled(rf"\s*(?:{pattern})").match if anchored else compiled(pattern).search
        return find(self._text, start, partial=not is_final)

    def _is_settled(self, match: Any, is_final: bool) -> bool:
        return is_final or (not match.partial and match.end() < len(self._text))

    def _give(self, kind: Kind, stop: int) -> None:
        """The thinking is stripped, and so is the answer where it meets a region."""
        text = "".join(compress(self._text[self._at : stop], self._is_shown[self._at : stop]))
        self._at = stop
        if kind == "ignored":
            return
        if kind not in self._spaces and self._has_regions:
            text = text.lstrip()
        if text:
            text = self._spaces.get(kind, "") + text
            words = text.rstrip()
            self._spaces[kind] = text[len(words) :]
            setattr(self._parts, kind, getattr(self._parts, kind) + words)


class TokenParser:
    """Feeds a `Parser` with a generation's tokens, but with no text that a stop string may yet remove."""

    def __init__(self, layout: Layout, markers: Mapping[int, str]) -> None:
        """`markers` are the special tokens, which add no text of their own."""
        self.parser = Parser(layout)
        self._markers = markers
        self._starts: list[int] = []
        """Where each token begins in the parser's text."""
        self._pushed = 0
        self._held = ""

    @property
    def reasoning_tokens(self) -> int:
        return bisect_left(self._starts, self.parser.reasoning_end)

    def feed(self, tokens: Sequence[int], start: int, texts: Sequence[str], length: int) -> None:
        """`tokens[start:]` added `texts`, of which `length` characters are certain. All three only grow."""
        while True:
            certain, self._held = self._held[: length - self._pushed], self._held[length - self._pushed :]
            self.parser.push(certain)
            self._pushed += len(certain)
            if self._held or (count := len(self._starts)) == len(texts):
                return
            self._starts.append(self.parser.length)
            self.parser.push(self._markers.get(tokens[start + count], ""), is_hidden=True)
            self._held = texts[count]


@cache
def compiled(pattern: str) -> Any:
    import regex  # Unlike `re`, it finds the start of a match at the end of a text.

    return regex.compile(pattern, regex.DOTALL)
