"""Rotary position embedding: its frequencies, and how checkpoints stretch them over a longer context."""

from __future__ import annotations

import hashlib
import logging
import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rushlight import ir
from rushlight.checkpoints.settings import Settings
from rushlight.core.dtypes import Array, DType
from rushlight.core.errors import FormatError, InputError, UnsupportedError

# A note on training, and how channels are shared among an image's axes, which for text all count alike.
_WITHOUT_EFFECT = ("finetuned", "mrope_section", "mrope_interleaved")


class Positioned(Protocol):
    """Tokens with their places, as a `Batch` and `Texts` both hold them."""

    positions: ir.Value
    context: int
    """Every position is below it."""


@dataclass(frozen=True)
class Rope:
    """It rotates the first `2 * len(frequencies)` channels of a head, pairing those half of that apart."""

    frequencies: tuple[float, ...]
    """Radians a position, for each pair of channels."""
    amplitude: float = 1.0
    longest_context: int | None = None
    long_frequencies: tuple[float, ...] | None = None
    """For a context beyond that. The context decides, not the text, so that cached keys stay valid."""

    def tables(self, batch: Positioned) -> tuple[ir.Value, ir.Value]:
        """The cosines and sines `[T, channels]` of these positions."""
        is_long = batch.context > (self.longest_context or math.inf)
        if (frequencies := self.long_frequencies if is_long else self.frequencies) is None:
            raise InputError(
                f"its dynamic rope runs only up to a context of {self.longest_context}; lower `context`"
            )

        def read() -> Array:
            angles = np.outer(np.arange(batch.context), frequencies)  # In f64, which far positions need.
            waves = np.stack([np.cos(angles), np.sin(angles)], axis=1, dtype=np.float32)
            return waves * np.float32(self.amplitude)

        key = f"rotary tables {hashlib.sha256(repr(self).encode()).hexdigest()}"
        table = ir.Constant(key, (batch.context, 2, len(self.frequencies)), DType.F32, read)()
        rows = ir.take(table, batch.positions, checked=False)
        cos, sin = (ir.per_channel(ir.select(rows, 1, which), interleaved=False) for which in range(2))
        return cos, sin


def read_rope(config: Settings, head_dim: int, *, partial: bool = False) -> Rope:
    """Transformers 5 keeps everything in `rope_parameters`; before it, the base stood outside.

    `partial` says that the architecture may rotate only the first channels of a head.
    """
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    rope = Settings(old or new, "config.json's rope settings")
    base = rope.number("rope_theta", config.number("rope_theta", new.get("rope_theta", 10000.0)))
    kind = rope.get("rope_type", rope.get("type", "default"))
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0))
    if share != 1 and not partial and kind != "proportional":
        raise UnsupportedError("a partial_rotary_factor other than 1 is not implemented for this family")
    # The margin is for a share that was worked out from a count of channels.
    channels = head_dim if kind == "proportional" else int(head_dim * min(share, 1) + 1e-9)
    if share > 1 or channels % 2 or not channels:
        raise FormatError(f"a partial_rotary_factor of {share} is not whole pairs of {head_dim} channels")
    trained = config.count("max_position_embeddings")
    original = config.count(
        "original_max_position_embeddings", rope.count("original_max_position_embeddings", trained)
    )
    frequencies, amplitude, longest = base ** -(np.arange(0, channels, 2) / channels), 1.0, None
    long_frequencies = None
    match kind:
        case "default" | "mrope":
            pass
        case "linear":
            frequencies /= rope.number("factor")
        case "proportional":  # Partners lie half of the whole head apart, and the slower pairs rest.
            frequencies[int(share * head_dim // 2) :] = 0
            frequencies /= rope.number("factor", 1.0)
        case "dynamic":  # It stretches nothing until a text outgrows the trained context.
            rope.number("factor")
            longest = trained
        case "llama3":
            turns = original * frequencies / (2 * math.pi)
            kept = _ramp(turns, rope.number("low_freq_factor"), rope.number("high_freq_factor"))
            frequencies *= kept + (1 - kept) / rope.number("factor")
        case "yarn":
            factor = rope.number("factor", trained / original)
            slowed = _yarn_share(rope, base, channels, original)
            frequencies *= 1 - slowed + slowed / factor
            amplitude = _yarn_amplitude(rope, factor)
        case "longrope" | "su":
            long_frequencies = tuple((frequencies / _divisors(rope, "long_factor", channels)).tolist())
            frequencies /= _divisors(rope, "short_factor", channels)
            growth = math.log(max(rope.number("factor", trained / original), 1), max(original, 2))
            amplitude, longest = rope.number("attention_factor", math.sqrt(1 + growth)), original
        case _:
            raise UnsupportedError(
                f"the rope type {kind!r} is not implemented; "
                "linear, dynamic, llama3, yarn, longrope and proportional are"
            )
    if rope.get("gguf_divisors") is not None:  # GGUF keeps Llama 3's stretching this way.
        frequencies /= _divisors(rope, "gguf_divisors", channels)
    if ignored := [name for name in rope.unread if name not in _WITHOUT_EFFECT]:
        logging.getLogger("rushlight").warning(
            "rushlight: %s rope ignores %s, as it does in Transformers",
            kind,
            ", ".join(map(ascii, ignored)),
        )
    return Rope(tuple(frequencies.tolist()), amplitude, longest, long_frequencies)


def _divisors(rope: Settings, name: str, channels: int) -> Array:
    given = rope.get(name)
    is_whole = isinstance(given, list) and len(given) == channels // 2
    if not is_whole or not all(type(x) in (int, float) and 0 < x < math.inf for x in given):
        raise FormatError(f"its rope's {name} must be {channels // 2} positive numbers")
    return np.array(given, float)


def _ramp(x: Array, low: float, high: float) -> Array:
    return np.clip((x - low) / max(high - low, 1e-3), 0, 1)


def _yarn_share(rope: Settings, base: float, channels: int, original: int) -> Array:
    """How much of the slowing each pair takes: none if it turned often in the original context."""
    if base <= 1:
        raise FormatError(f"yarn needs a rope_theta above 1, not {base}")
    first, last = (
        channels / 2 * math.log(original / (2 * math.pi * turns), base)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return _ramp(np.arange(channels // 2), max(first, 0), min(last, channels - 1))


def _yarn_amplitude(rope: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = (rope.get(name) and rope.number(name) for name in ("mscale", "mscale_all_dim"))
    implied = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return rope.number("attention_factor", implied)
