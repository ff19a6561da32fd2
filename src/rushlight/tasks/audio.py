"""A recording as mono samples at 16 kHz, read a little at a time."""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import numpy as np

from rushlight.core.disk import expand_home
from rushlight.core.dtypes import Array
from rushlight.core.errors import Error, InputError
from rushlight.nn.log_mel import SAMPLE_RATE

Audio: TypeAlias = str | os.PathLike[str] | bytes | bytearray | memoryview | BinaryIO | Array

_SAMPLES_AT_ONCE = 1 << 22
# Lossy formats overshoot 1 a little. Far more means integers that were never scaled.
_LOUDEST = 100.0


class Recording:
    """It holds only the samples from `position` to the end of the latest window."""

    def __init__(self, blocks: Iterator[Array], expected: int) -> None:
        self.expected = expected
        """How many samples it claims to have."""
        self.position = 0
        self._blocks = blocks
        self._held: Array = np.empty(0, np.float32)

    def window(self, size: int) -> tuple[Array, bool]:
        """Up to `size` samples from `position`, and whether they are the last."""
        while len(self._held) <= size and (block := next(self._blocks, None)) is not None:
            if not np.abs(block).max(initial=0) <= _LOUDEST:
                raise InputError("the audio holds a NaN or a huge value; samples must be floats from -1 to 1")
            self._held = np.concatenate([self._held, block], dtype=np.float32)
        return self._held[:size], len(self._held) <= size

    def advance(self, count: int) -> None:
        self._held, self.position = self._held[count:], self.position + count


@contextmanager
def open_recording(audio: Audio) -> Iterator[Recording]:
    with ExitStack() as stack:
        if isinstance(audio, str | os.PathLike):
            name = os.fspath(audio)
            try:
                stream: Any = stack.enter_context(Path(expand_home(audio)).open("rb"))
            except (OSError, ValueError) as error:
                raise InputError(f"cannot read {name}: {getattr(error, 'strerror', error)}") from error
        elif isinstance(audio, bytes | bytearray | memoryview):
            name, stream = "the audio", io.BytesIO(audio)
        elif hasattr(audio, "read") and not isinstance(audio, io.TextIOBase):
            name, stream = "the audio", audio
        else:
            yield _from_samples(audio)
            return
        file = stack.enter_context(
            _open_sound(stream if stream.seekable() else io.BytesIO(stream.read()), name)
        )
        yield Recording(_blocks(file, name), file.frames * SAMPLE_RATE // file.samplerate)


def _from_samples(given: object) -> Recording:
    samples = np.asarray(given if isinstance(given, list) or hasattr(given, "__array__") else None)
    if samples.ndim != 1 or samples.dtype.kind != "f":
        what = f"{samples.dtype} of shape {samples.shape}" if samples.ndim else type(given).__name__
        raise InputError(f"audio must be a path, a file's bytes, or mono float samples at 16 kHz, not {what}")
    starts = range(0, len(samples), _SAMPLES_AT_ONCE)
    return Recording((samples[start : start + _SAMPLES_AT_ONCE] for start in starts), len(samples))


def _open_sound(stream: BinaryIO, name: str) -> Any:
    try:
        import soundfile
        import soxr  # noqa: F401
    except (ImportError, OSError) as error:
        raise Error(
            f"reading audio files needs the [audio] extra: pip install 'rushlight[audio]' ({error})"
        ) from error

    class ReadInOrder(soundfile.SoundFile):  # type: ignore[misc]
        def seekable(self) -> bool:
            """Otherwise the library seeks after each read, and an MP3 then loses a moment of its sound."""
            return False

    try:
        return ReadInOrder(stream)
    except (soundfile.SoundFileError, TypeError) as error:  # The second is for a name that ends in .raw.
        if stream.seek(0, os.SEEK_END) == 0:
            raise InputError(f"{name} is empty") from error
        raise InputError(
            f"{name} is damaged, or is not WAV, FLAC, MP3 or Ogg; convert it, as with `ffmpeg -i IN out.wav`"
        ) from error


def _blocks(file: Any, name: str) -> Iterator[Array]:
    import soundfile
    import soxr

    resampler = soxr.ResampleStream(file.samplerate, SAMPLE_RATE, 1)
    frames = min(30 * file.samplerate, _SAMPLES_AT_ONCE // file.channels)
    while True:
        try:
            block = file.read(frames, "float32", always_2d=True)
        except soundfile.SoundFileError as error:
            raise InputError(f"{name} is damaged or incomplete: {error}") from error
        yield resampler.resample_chunk(block.mean(axis=1), last=not len(block))
        if not len(block):
            return
