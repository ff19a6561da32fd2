"""Turning tokens into text as they come, holding back whatever may yet change.

The chat page's `text.js` behaves the same, and both are tested on the same vectors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

Decode = Callable[[Sequence[int]], str]

_UNFINISHED = "\N{REPLACEMENT CHARACTER}"
_LONGEST_CHARACTER = 4


class Detokenizer:
    """A token's text depends on its neighbours: characters span tokens, and a first space is dropped."""

    def __init__(self, decode: Decode, preceding: Sequence[int]) -> None:
        self._decode = decode
        endings = (list(preceding[-count:]) for count in range(1, _LONGEST_CHARACTER + 1))
        self._shown = next((ids for ids in endings if _UNFINISHED not in decode(ids)), [])
        self._waiting: list[int] = []

    def push(self, token: int) -> str:
        self._waiting.append(token)
        text = self.rest()
        if not text or text.endswith(_UNFINISHED):
            return ""
        self._shown, self._waiting = self._waiting, []
        return text

    def rest(self) -> str:
        """The text of the tokens that have not been shown."""
        before, together = self._decode(self._shown), self._decode(self._shown + self._waiting)
        return together[len(before) :] if together.startswith(before) else self._decode(self._waiting)


class StopStrings:
    """Passes text on, up to the first stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self._stops = stops
        self._held = ""

    def push(self, text: str, *, final: bool = False) -> str:
        text, self._held = self._held + text, ""
        if matches := [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]:
            # The one that ends first, so that it does not matter how the text was cut into pieces.
            self.found = True
            return text[: min(matches)[1]]
        unsure = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in self._stops))
        safe = len(text) if final else next(unsure, len(text))
        self._held = text[safe:]
        return text[:safe]
