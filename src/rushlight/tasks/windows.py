"""Where a long recording's windows end, which of their tokens to keep, and where the next window starts.

A window ends in a pause if there is one, since Whisper's own timestamps can be seconds out. Otherwise it ends
inside a sentence, and the next starts where the last whole segment ended, to hear that sentence again. Times
are in ticks of 20 ms. `player/pages/transcribe/windows.js` follows the same rules.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from rushlight.core.dtypes import Array

Ending = Literal["last", "pause", "speech"]
"""What a window ends in. The last ends with the recording."""

_QUIET = 0.01
"""A pause has less than this share of its window's mean power."""


class Piece(NamedTuple):
    start: int
    end: int
    tokens: list[int]


def find_pause(samples: Array, tick: int) -> int | None:
    """The middle of the longest pause in a whole window's last third, if any lasts 0.3 s of 30."""
    power = np.square(samples.reshape(-1, tick)).mean(axis=1)
    quiet, shortest = _QUIET * power.mean(), max(1, len(power) // 100)
    middle, run = None, 0
    for time in range(2 * len(power) // 3, len(power)):
        run = run + 1 if power[time] < quiet else 0
        if run >= shortest:
            middle, shortest = time + 1 - run // 2, run
    return middle


def split_window(
    tokens: Sequence[int], first_timestamp: int, length: int, ending: Ending
) -> tuple[list[Piece], int]:
    """The pieces to keep, and how far to move on."""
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
    if not pieces and text:
        return [Piece(start, length, text)], length
    if not pieces:  # A word that starts at the very end is not heard, so the next window overlaps.
        return [], length - edge if ending == "speech" else length
    # A model that stops long before a pause may have skipped a sentence.
    if is_closed and (ending == "last" or (ending == "pause" and pieces[-1].end > length - 5 * edge)):
        return pieces, length
    if ending == "speech" and len(pieces) > 1 and pieces[-1].end > length - edge:
        pieces.pop()  # It may be closed only because the sound stopped.
    return pieces, max(pieces[-1].end, edge)
