"""What goes into a decoder's plan, and what comes out."""

from enum import IntEnum

METHOD = "forward"


class In(IntEnum):
    """The method's inputs."""

    TOKENS = 0
    """int64 `[1, S]`."""
    POSITION = 1
    """int64 `[1]`: where the first token goes in the cache."""
    SETTINGS = 2
    """f32: `core.sampling.SETTINGS`."""
    SEEN = 3
    """bool `[V]`: the tokens that the penalty applies to."""


class Out(IntEnum):
    """The method's outputs. A call computes only those that it asks for."""

    LOGITS = 0
    """f32 `[V]`, before the penalty."""
    GREEDY = 1
    """`[1, 1]`: the likeliest token, or -1 if the logits are not numbers."""
    SEEN_WITH_GREEDY = 2
    SAMPLED = 3
    SEEN_WITH_SAMPLED = 4
