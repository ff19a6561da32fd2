"""`rushlight transcribe`."""

from __future__ import annotations

import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

import rushlight
from rushlight.cli import options
from rushlight.cli.streams import standard_input
from rushlight.core.disk import replacing

_BY_SUFFIX = {".srt": "srt", ".vtt": "vtt", ".json": "verbose_json"}


def transcribe(
    model: options.CheckpointName,
    audio: Annotated[
        Path, typer.Argument(metavar="AUDIO", help="A WAV, FLAC, MP3 or Ogg file, or - for standard input.")
    ],
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="By default, standard output.")
    ] = None,
    form: Annotated[
        str | None,
        typer.Option(
            "--format",
            metavar="text|json|verbose_json|srt|vtt",
            help="By default as FILE's name ends, or text.",
        ),
    ] = None,
    language: Annotated[
        str | None, typer.Option(metavar="CODE", help="Such as en or de. By default it is detected.")
    ] = None,
    task: Annotated[
        str, typer.Option(metavar="transcribe|translate", help="A translation is into English.")
    ] = "transcribe",
    prompt: Annotated[str | None, typer.Option(metavar="TEXT", help="Names and terms to expect.")] = None,
    revision: options.Revision = None,
    weights: options.FloatWeights = None,
    precision: options.Precision = "f32",
    adapter: options.Adapter = None,
    profile: options.Profile = "native",
    library: options.Library = None,
) -> None:
    """Write down what is said in a recording, with a Whisper model."""
    from rushlight.tasks.audio import Audio, open_recording
    from rushlight.tasks.transcript import check_format

    form = form or _BY_SUFFIX.get(output.suffix.lower() if output else "", "text")
    check_format(form)
    with ExitStack() as stack:
        # Both files are tried first, so that a slip does not cost a load. A pipe can be read only once.
        stream = output and stack.enter_context(replacing(output))
        source: Audio = audio
        if str(audio) == "-":
            source = stack.enter_context(standard_input()).buffer
        elif audio.is_file() or not audio.exists():
            stack.enter_context(open_recording(audio))
        device = stack.enter_context(rushlight.Device(adapter, profile=profile, library=library))
        transcriber = rushlight.Transcriber(
            model, revision=revision, device=device, weights=weights, precision=precision
        )
        transcript = transcriber.transcribe(source, language, task=task, prompt=prompt)
        if stream:
            stream.write(transcript.format(form).encode())
        else:
            print(transcript.format(form), end="")
    if not transcript.segments:
        print("rushlight: no speech was heard", file=sys.stderr)
