"""Sound for tests: tones, and sentences that espeak-ng speaks."""

import io
import shutil
import subprocess

import numpy as np
import pytest
import soundfile
import soxr

RATE = 16_000

# Tokens, of which 10,000 is the first timestamp; the length; what it ends in; the pieces; the advance.
_ONE = [10_000, 1, 2, 10_400]
WINDOWS = {
    "a sentence left open": ([*_ONE, 10_450, 3], 1500, "speech", [(0, 400, [1, 2])], 400),
    "a sentence closed at the edge": ([*_ONE, 10_400, 3, 11_490], 1500, "speech", [(0, 400, [1, 2])], 400),
    "speech that ends early": (
        [*_ONE, 10_500, 3, 10_900],
        1500,
        "speech",
        [(0, 400, [1, 2]), (500, 900, [3])],
        900,
    ),
    "one long sentence": ([10_000, 1, 11_500], 1500, "speech", [(0, 1500, [1])], 1500),
    "no end": ([10_020, 1, 2], 1500, "speech", [(20, 1500, [1, 2])], 1500),
    "no speech": ([], 1500, "speech", [], 1450),
    "hardly any progress": ([10_000, 1, 10_001, 10_001], 1500, "speech", [(0, 1, [1])], 50),
    "closed near a pause": (_ONE, 450, "pause", [(0, 400, [1, 2])], 450),
    "closed long before a pause": (_ONE, 1200, "pause", [(0, 400, [1, 2])], 400),
    "open at a pause": ([*_ONE, 10_400], 450, "pause", [(0, 400, [1, 2])], 400),
    "the last, closed": (_ONE, 700, "last", [(0, 400, [1, 2])], 700),
    "the last, closed too late": (_ONE, 300, "last", [(0, 300, [1, 2])], 300),
    "the last, with more to come": ([*_ONE, 10_400], 700, "last", [(0, 400, [1, 2])], 400),
    "the last, without timestamps": ([1, 2], 700, "last", [(0, 700, [1, 2])], 700),
    "the last, without speech": ([10_000], 700, "last", [], 700),
}


def warble(seconds, seed=0, rate=RATE):
    """A few gliding tones below 4 kHz, the same at any rate."""
    time = np.arange(round(seconds * rate)) / rate
    voices = np.random.default_rng(seed).uniform((200, 1), (3000, 9), (4, 2))
    tones = [np.sin(2 * np.pi * hertz * time + 30 * np.sin(sway * time)) for hertz, sway in voices]
    return (0.2 * sum(tones) * np.sin(np.pi * time / seconds)).astype(np.float32)


def speak(text, voice="en-us"):
    if not shutil.which("espeak-ng"):
        pytest.skip("needs espeak-ng")
    wav = subprocess.run(
        ["espeak-ng", "-v", voice, "-s", "150", "--stdout", text], capture_output=True, check=True
    )
    samples, rate = soundfile.read(io.BytesIO(wav.stdout), dtype="float32")
    return soxr.resample(samples, rate, RATE)


def as_file(samples, rate=RATE, kind="WAV", **options):
    soundfile.write(stream := io.BytesIO(), samples, rate, format=kind, **options)
    return stream.getvalue()
