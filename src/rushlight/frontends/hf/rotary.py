"""Rotary embedding's frequencies, and the ways in which checkpoints stretch them over a longer context."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from rushlight.checkpoints.settings import Settings
from rushlight.core.dtypes import Array
from rushlight.core.errors import FormatError, UnsupportedError


@dataclass(frozen=True)
class Rotary:
    frequencies: tuple[float, ...]
    """Radians a position, for each pair of channels."""
    amplitude: float = 1.0

    def table(self, wave: np.ufunc, positions: int) -> Array:
        """`np.cos` or `np.sin` of each position's angles, worked out in f64."""
        angles = np.outer(np.arange(positions), self.frequencies)
        return np.asarray(wave(angles) * self.amplitude, np.float32)


def read_rotary(config: Settings, head_size: int, trained_context: int) -> Rotary:
    """Transformers 5 keeps everything in `rope_parameters`; before it, the base stood outside."""
    old, new = config.section("rope_scaling"), config.section("rope_parameters")
    rope = Settings(old or new, "config.json's rope settings")
    base = rope.number("rope_theta", config.number("rope_theta", new.get("rope_theta", 10000.0)))
    if rope.number("partial_rotary_factor", config.number("partial_rotary_factor", 1.0)) != 1:
        raise UnsupportedError("a partial_rotary_factor other than 1 is not implemented")
    original = config.count(
        "original_max_position_embeddings", rope.count("original_max_position_embeddings", trained_context)
    )
    frequencies, amplitude = base ** -(np.arange(0, head_size, 2) / head_size), 1.0
    match kind := rope.get("rope_type", rope.get("type", "default")):
        case "default":
            pass
        case "linear":
            frequencies /= rope.number("factor")
        case "llama3":
            turns = original * frequencies / (2 * math.pi)
            kept = _ramp(turns, rope.number("low_freq_factor"), rope.number("high_freq_factor"))
            frequencies *= kept + (1 - kept) / rope.number("factor")
        case "yarn":
            factor = rope.number("factor", trained_context / original)
            slowed = _yarn_share(rope, base, head_size, original)
            frequencies *= 1 - slowed + slowed / factor
            amplitude = _yarn_amplitude(rope, factor)
        case _:
            raise UnsupportedError(f"the rope type {kind!r} is not implemented; linear, llama3 and yarn are")
    rope.get("finetuned")  # A note on how the model was trained.
    if rope.unread:
        raise UnsupportedError(f"{kind} rope does not implement the settings {', '.join(rope.unread)}")
    return Rotary(tuple(frequencies.tolist()), amplitude)


def _ramp(x: Array, low: float, high: float) -> Array:
    return np.clip((x - low) / max(high - low, 1e-3), 0, 1)


def _yarn_share(rope: Settings, base: float, head_size: int, original: int) -> Array:
    """How much of the slowing each pair takes: none if it turned often in the original context."""
    if base <= 1:
        raise FormatError(f"yarn needs a rope_theta above 1, not {base}")
    first, last = (
        head_size / 2 * math.log(original / (2 * math.pi * turns), base)
        for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
    )
    if rope.flag("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    return _ramp(np.arange(head_size // 2), max(first, 0), min(last, head_size - 1))


def _yarn_amplitude(rope: Settings, factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    above, below = (rope.get(name) and rope.number(name) for name in ("mscale", "mscale_all_dim"))
    implied = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return rope.number("attention_factor", implied)
