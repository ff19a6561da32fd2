"""Whisper's log-mel spectrogram. Its Fourier transform is short, so it is one matrix product."""

from __future__ import annotations

import math

import numpy as np

from rushlight import ir
from rushlight.core import expr
from rushlight.core.dtypes import Array
from rushlight.ir import Value

SAMPLE_RATE = 16_000
HOP = 160
"""The samples from one frame to the next."""
FRAME = 400

_FREQUENCIES = FRAME // 2 + 1
_DECADES_KEPT = 8.0


def log_mel(samples: Value, bands: int) -> Value:
    """From `[frames * HOP]` to `[frames, bands]`. The frames are centred, with the ends mirrored."""
    count, half = expr.upper(samples.shape[0]), FRAME // 2
    before, after = (ir.flip(ir.narrow(samples, 0, start, half), 0) for start in (1, count - half - 1))
    frames = ir.strided(ir.concat([before, samples, after], 0), (count // HOP, FRAME), (HOP, 1))
    parts = ir.linear(frames, ir.constant(_fourier()))
    real, imaginary = (ir.narrow(parts, 1, start, _FREQUENCIES) for start in (0, _FREQUENCIES))
    power = ir.linear(real * real + imaginary * imaginary, ir.constant(_mel_filters(bands)))
    level = ir.apply("log", ir.apply("maximum", power, 1e-10)) * (1 / math.log(10))
    return ir.apply("maximum", level, ir.reduce("max", level, [0, 1]) - _DECADES_KEPT) * 0.25 + 1.0


def _fourier() -> Array:
    """Each frequency's cosine, then each one's sine, under a Hann window."""
    turn = 2 * np.pi * np.arange(FRAME) / FRAME
    angles = np.outer(np.arange(_FREQUENCIES), turn)
    return np.asarray(np.concatenate([np.cos(angles), np.sin(angles)]) * np.sin(turn / 2) ** 2, np.float32)


def _mel_filters(bands: int) -> Array:
    """Triangles of equal area on Slaney's scale: linear up to 15 mels at 1 kHz, then logarithmic."""
    growth = math.log(6.4) / 27
    mels = np.linspace(0, 15 + math.log(SAMPLE_RATE / 2 / 1000) / growth, bands + 2)
    corners = 1000 * np.where(mels < 15, mels / 15, np.exp(growth * (mels - 15)))
    hertz = np.linspace(0, SAMPLE_RATE / 2, _FREQUENCIES)
    triangles = (corners[band : band + 3] for band in range(bands))
    return np.array([np.interp(hertz, at, [0, 2 / (at[2] - at[0]), 0]) for at in triangles], np.float32)
