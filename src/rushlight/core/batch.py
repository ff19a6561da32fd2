"""The batch contract: the named tensors through which the host and a decoder's graph describe one step.

A step holds `T` tokens of one or more sequences, end to end. A sequence's run of them is a segment. While a
sequence runs it has a lane, which indexes all that the device keeps for it. A slot holds one token's keys and
values, and sequences that start alike share slots.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

METHOD = "forward"

BATCH_INPUTS = (
    "tokens",  # [T]. `-1 - i` stands for element `i` of `previous`.
    "places",  # [T]: a `Place` for each token.
    "segments",  # A `Segment` for each sequence, in the order of their tokens.
    "rows",  # [R]: which of the T tokens' logits are wanted.
    "pages",  # [lanes, context]: the slot of each position of each lane.
    "longest",  # [1]: no sequence is longer. Only the host reads it, to size the grids.
)
SCALAR_INPUTS = ("tokens", "position")
"""Those of an exported model, which takes one sequence: `[1, T]`, and where the first token goes."""
SAMPLER_INPUTS = (
    "previous",  # [lanes]: the tokens that the last step sampled, which the host may not have seen yet.
    "settings",  # [R]: `Settings` for each row, as f32.
    "lanes",  # [R]: each row's.
    "history",  # [lanes, V]: 1 if a token is in the lane's prompt, plus 2 for each time it was generated.
    "bias",  # [lanes, V]: added to the logits, as f32.
    "forbidden",  # [lanes, V / 32, rounded up]: a bit for each token that the lane's grammar rules out.
    "draws",  # [1]: 0 if every row is greedy. Only the host reads it.
)
OUTPUTS = (
    "logits",  # [R, V], before any penalty.
    "tokens",  # [R]. -1 if a row's logits are not numbers.
    "history",  # With this step's tokens counted.
    "logprobs",  # [R, 1 + ALTERNATIVES, 2]: an id and its log-probability, for the token and the likeliest.
)
"""A step computes only those that it is asked for."""
ALTERNATIVES = 20


class Place(NamedTuple):
    position: int
    lane: int
    slot: int
    segment: int


class Segment(NamedTuple):
    first: int
    """Where its tokens start among the step's."""
    length: int
    lane: int
    position: int
    """Of its first token."""
    state_in: int
    """The snapshot from which recurrent layers start, or -1 for zeros."""
    state_out: int
    """The snapshot that they leave, which is never the same one."""


class Settings(NamedTuple):
    """How one row's token is sampled."""

    repetition_penalty: float
    temperature: float
    top_k: int
    """0 for all."""
    top_p: float
    min_p: float
    noise: int
    """1 to draw, or 0 to take the likeliest token."""
    first_seed: int
    """Both seeds are below 2^24, so that f32 holds them."""
    second_seed: int
    position: int
    """Of the token to be sampled, which gives each draw from one seed its own noise."""
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


@dataclass(frozen=True)
class CacheLayout:
    """What a decoder keeps between steps, and how each kind of state goes back to an earlier position."""

    context: int
    """The longest sequence, and the count of slots."""
    lanes: int
    chunk: int
    """The most tokens in a step."""
    paged: bool = False
    """Whether some layers keep every position in slots. Any prefix of those can be reused, by any lane."""
    rewind: int | None = None
    """Set if some layers keep the latest positions in each lane's own ring: how far back that can go."""
    snapshots: int = 0
    """How many recurrent states each lane keeps. They can go back only to where one was left."""
