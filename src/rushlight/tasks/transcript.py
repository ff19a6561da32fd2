"""What was said in a recording, and the forms that it is written in."""

from __future__ import annotations

import html
import json
from dataclasses import asdict, dataclass

from rushlight.core.errors import InputError

FORMATS = {
    "text": "text/plain",
    "json": "application/json",
    "verbose_json": "application/json",
    "srt": "application/x-subrip",
    "vtt": "text/vtt",
}
"""Each format's media type, by OpenAI's name for it."""


@dataclass(frozen=True)
class Segment:
    """A sentence or a part of one. The last two fields describe the whole window that it was heard in."""

    start: float
    """In seconds."""
    end: float
    text: str
    tokens: list[int]
    avg_logprob: float
    no_speech_prob: float


@dataclass(frozen=True)
class Transcript:
    text: str
    language: str | None
    """A code such as "en". None if it was not given and there was no speech."""
    duration: float
    segments: list[Segment]

    def format(self, name: str) -> str:
        """As a file's contents: "text", "json" (the text alone), "verbose_json", "srt" or "vtt"."""
        check_format(name)
        if name == "text":
            return self.text + "\n"
        if name in ("srt", "vtt"):
            cues = [_cue(number, segment, name) for number, segment in enumerate(self.segments, 1)]
            return "\n".join(["WEBVTT\n", *cues] if name == "vtt" else cues)
        segments = [{"id": number, **asdict(segment)} for number, segment in enumerate(self.segments)]
        whole = {
            "language": self.language,
            "duration": self.duration,
            "text": self.text,
            "segments": segments,
        }
        return json.dumps({"text": self.text} if name == "json" else whole, ensure_ascii=False) + "\n"


def check_format(name: object) -> None:
    if name not in list(FORMATS):
        raise InputError(f"the format must be one of {', '.join(FORMATS)}, not {name!r:.60}")


def _cue(number: int, segment: Segment, name: str) -> str:
    """A blank line would end a cue, and an arrow would start another."""
    text, times = " ".join(segment.text.split()), f"{_clock(segment.start)} --> {_clock(segment.end)}"
    if name == "vtt":
        return f"{times}\n{html.escape(text, quote=False)}\n"
    return f"{number}\n{times.replace('.', ',')}\n{text.replace('-->', '→')}\n"


def _clock(seconds: float) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds / 1000:06.3f}"
