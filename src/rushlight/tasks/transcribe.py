"""`rushlight.Transcriber`."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Self

import numpy as np

from rushlight.api.device import Device, gpu_of
from rushlight.core.dtypes import Array
from rushlight.core.errors import InputError
from rushlight.core.progress import progress
from rushlight.formats.files import blaming
from rushlight.nn.log_mel import SAMPLE_RATE
from rushlight.tasks.audio import Audio, Recording, open_recording
from rushlight.tasks.kinds import Name
from rushlight.tasks.speech_decoder import Heard, SpeechDecoder
from rushlight.tasks.speech_model import TICK, SpeechModel
from rushlight.tasks.speech_tokens import TASKS
from rushlight.tasks.transcript import Segment, Transcript
from rushlight.tasks.windows import Ending, Piece, find_pause, split_window

SILENCE = 2.0**-12
"""Whisper makes words up for silence, so it is not given a window whose peak is below this: -72 dB."""
NO_SPEECH_PROB, LOW_LOGPROB = 0.6, -1.0
"""A window is dropped if the model thinks that it holds no speech, and is unsure of its words as well."""

_NOTHING = Heard([], 0.0, 1.0)


class Transcriber:
    """A Whisper model on a GPU. Threads may share one; their recordings take turns, a window at a time.

    Args:
        model: a Hugging Face name or a folder.
        revision: a branch, tag or commit on the Hugging Face Hub.
        device: by default, one shared device on the best adapter.
        weights: "f32" (the default), "f16", "int8" or "int4".
        precision: "f16" rounds the operands of matrix products to f16.
    """

    def __init__(
        self,
        model: Name,
        *,
        revision: str | None = None,
        device: Device | None = None,
        weights: str | None = None,
        precision: str = "f32",
    ) -> None:
        gpu = gpu_of(device)
        self._model = SpeechModel(model, revision, weights, precision)
        with blaming(model):
            self._decoder = SpeechDecoder(self._model, gpu)
        self._lock = threading.Lock()

    @property
    def name(self) -> str:
        """The model's own name, without its owner or folder."""
        return self._model.name

    @property
    def languages(self) -> list[str]:
        """The codes of the languages that it knows."""
        return sorted(self._model.tokens.languages) or ["en"]

    def transcribe(
        self,
        audio: Audio,
        language: str | None = None,
        *,
        task: str = "transcribe",
        prompt: str | None = None,
        timestamps: bool = True,
        show_progress_bar: bool = True,
    ) -> Transcript:
        """What is said in a recording of any length: `.text`, `.language`, `.duration` and `.segments`.

        Args:
            audio: a WAV, FLAC, MP3 or Ogg file, as a path, bytes or an open file; or mono floats at 16 kHz.
            language: one of `languages`. By default it is detected from the first speech.
            task: "translate" writes English, whatever is spoken.
            prompt: text that seems to come before each window, which teaches spellings and style.
            timestamps: without them, a recording that fits one window is one segment.
            show_progress_bar: whether a long job shows one, if standard error is a terminal.
        """
        language, preface = self._checked(language, task), self._preface(prompt)
        segments: list[Segment] = []
        with (
            open_recording(audio) as recording,
            progress("Transcribing", recording.expected)
            if show_progress_bar
            else nullcontext(bool) as advance,
        ):
            while True:
                samples, ending = self._next_window(recording)
                if not len(samples):
                    break
                heard, timed = _NOTHING, timestamps or ending != "last" or recording.position > 0
                if np.abs(samples).max() >= SILENCE:
                    heard, language = self._hear(samples, preface, language, task, timed=timed)
                length, first_timestamp = -(-len(samples) // TICK), self._model.tokens.first_timestamp
                tokens = [token for token in heard.tokens if timed or token < first_timestamp]
                pieces, ticks = split_window(tokens, first_timestamp, length, ending)
                segments += self._segments(pieces, heard, recording, len(samples))
                recording.advance(count := min(ticks * TICK, len(samples)))
                advance(count)
        text = self._text([token for segment in segments for token in segment.tokens])
        return Transcript(text, language, recording.position / SAMPLE_RATE, segments)

    def close(self) -> None:
        """Return the model's GPU memory."""
        self._decoder.executable.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _checked(self, language: str | None, task: str) -> str | None:
        """The language, if it is known before anything is heard."""
        if language not in (None, *self.languages):
            raise InputError(f"language must be one of {' '.join(self.languages)}, not {language!r:.60}")
        if task not in (tasks := TASKS if self._model.tokens.tasks else TASKS[:1]):
            raise InputError(f"this model's task must be {' or '.join(tasks)}, not {task!r:.60}")
        return language if self._model.tokens.languages else "en"

    def _preface(self, prompt: str | None) -> list[int]:
        """As in training, a prompt takes at most half of the context."""
        if not isinstance(prompt, str | None):
            raise InputError(f"prompt must be a string, not {type(prompt).__name__}")
        if not prompt or prompt.isspace():
            return []
        model = self._model
        ids = model.tokenizer.encode(f" {prompt.strip()}", add_special_tokens=False)
        return [model.tokens.previous, *[i for i in ids if i < model.tokens.end][1 - model.context // 2 :]]

    def _next_window(self, recording: Recording) -> tuple[Array, Ending]:
        samples, is_last = recording.window(self._model.window)
        if is_last:
            return samples, "last"
        pause = find_pause(samples, TICK)
        return (samples, "speech") if pause is None else (samples[: pause * TICK], "pause")

    def _hear(
        self, samples: Array, preface: list[int], language: str | None, task: str, *, timed: bool
    ) -> tuple[Heard, str | None]:
        """A window without speech leaves the language undecided."""
        tokens, spoken = self._model.tokens, language
        prompt = [*preface, tokens.start]
        with self._lock:
            self._decoder.listen(samples)
            if tokens.languages:
                spoken = language or self._decoder.language()
                prompt += [tokens.languages[spoken], tokens.tasks[task]]
            heard = self._decoder.decode(prompt if timed else [*prompt, tokens.untimed], timed=timed)
        if heard.no_speech_prob > NO_SPEECH_PROB and heard.avg_logprob < LOW_LOGPROB:
            return _NOTHING, language
        return heard, spoken

    def _segments(
        self, pieces: list[Piece], heard: Heard, recording: Recording, count: int
    ) -> Iterator[Segment]:
        for piece in pieces:
            start, end = ((recording.position + min(t * TICK, count)) / SAMPLE_RATE for t in piece[:2])
            if text := self._text(piece.tokens):
                yield Segment(start, end, text, piece.tokens, heard.avg_logprob, heard.no_speech_prob)

    def _text(self, tokens: list[int]) -> str:
        return self._model.tokenizer.decode(tokens).strip()
