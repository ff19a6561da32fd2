"""Which of a window's tokens to keep, and where the next window starts. Times are in ticks of 20 ms.

A window mostly ends inside a sentence. So the next starts where the last whole segment ended, and hears that
sentence again from its beginning. `player/pages/transcribe/windows.js` follows the same rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple


class Piece(NamedTuple):
    start: int
    end: int
    tokens: list[int]


def split_window(
    tokens: Sequence[int], first_timestamp: int, length: int, *, is_last: bool
) -> tuple[list[Piece], int]:
    """The pieces to keep, and how far to move on. `is_last` says that the recording ends at `length`."""
    pieces: list[Piece] = []
    text: list[int] = []
    start, is_closed = 0, False
    for token in tokens:
        is_closed = token >= first_timestamp and bool(text)
        if token < first_timestamp:
            text.append(token)
            continue
        time = min(token - first_timestamp, length)
        if text:
            pieces.append(Piece(start, time, text))
        start, text = time, []

    edge = max(1, length // 30)  # A second of a whole window.
    if not pieces:
        # A word that starts at the very end is not heard, so even a window without speech overlaps the next.
        return ([Piece(start, length, text)], length) if text else ([], length if is_last else length - edge)
    if is_last and is_closed:
        return pieces, length
    if not is_last and len(pieces) > 1 and pieces[-1].end > length - edge:
        pieces.pop()  # It may be closed only because the sound stopped.
    return pieces, max(pieces[-1].end, edge)
