"""`/v1/audio/transcriptions` and `/v1/audio/translations`, whose body is a form."""

from __future__ import annotations

import io
import json
import zlib
from typing import Annotated, Any, BinaryIO, ClassVar, Literal

from pydantic import Field
from python_multipart import parse_form
from python_multipart.exceptions import FormParserError

from rushlight.server.catalog import Catalog, Served
from rushlight.server.jobs import Job, Json, WholeJob
from rushlight.server.records import Request
from rushlight.server.refusals import Refusal
from rushlight.tasks.transcribe import Transcriber
from rushlight.tasks.transcript import FORMATS

_MOST_FIELDS = 32
_LONGEST_FIELD = 10_000


class Transcription(Request):
    """A form's values are all text."""

    is_recording: ClassVar[bool] = True
    task: ClassVar[str] = "transcribe"

    file: Any
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    temperature: Annotated[float, Field(strict=False)] = 0
    granularity: Literal["segment"] | None = Field(None, alias="timestamp_granularities[]")
    stream: Literal["false", "False"] | None = None

    @classmethod
    def read(cls, body: bytes, content_type: str, catalog: Catalog) -> Json:
        if not content_type.lower().startswith("multipart/form-data"):
            raise Refusal(400, "the body must be multipart/form-data, with the recording in `file`")
        pairs: list[tuple[bytes, Any]] = []

        def add(name: bytes | None, value: Any) -> None:
            pairs.append((name or b"", value))
            if len(pairs) > _MOST_FIELDS or (isinstance(value, bytes) and len(value) > _LONGEST_FIELD):
                message = f"a form may have {_MOST_FIELDS} fields, of {_LONGEST_FIELD} bytes if not a file"
                raise Refusal(400, message, code="request_too_large")

        try:
            parse_form(
                {"Content-Type": content_type.encode("latin-1")},
                io.BytesIO(body),
                lambda field: add(field.field_name, field.value or b""),
                lambda file: add(file.field_name, file.file_object),  # A large one is kept on disk.
            )
            # A repeated field keeps the value that is refused, if it has one.
            pairs.sort(key=lambda pair: pair[1] == b"word")
            return {name.decode(): x.decode() if isinstance(x, bytes) else x for name, x in pairs if x != b""}
        except (FormParserError, ValueError) as error:
            raise Refusal(400, f"the form is not valid: {error}") from None

    def prepare(self, catalog: Catalog) -> Job:
        if isinstance(self.file, str):  # It must never be taken for a path on this machine.
            raise Refusal(400, "file must be an uploaded file, with a file name, and not text", param="file")
        if self.temperature:
            raise Refusal.unsupported("temperature", "temperature must be 0, since decoding is greedy")
        return _TranscriptionJob(self, catalog.find(Transcriber, self.model))


class Translation(Transcription):
    task: ClassVar[str] = "translate"


class _TranscriptionJob(WholeJob):
    def __init__(self, asked: Transcription, served: Served[Transcriber]) -> None:
        super().__init__(served.name)
        self.media_type = FORMATS[asked.response_format]
        self._asked, self._served = asked, served
        self._text = ""

    def work(self) -> None:
        asked = self._asked
        with asked.file as file:
            file.seek(0)
            audio: Any = _UntilClosed(file, self)
            transcript = self._served.model.transcribe(
                audio, asked.language, task=asked.task, prompt=asked.prompt, show_progress_bar=False
            )
        self._text = transcript.format(asked.response_format)
        if asked.response_format == "verbose_json":
            self._text = json.dumps(_with_required_fields(json.loads(self._text)))

    def body(self) -> bytes:
        return self._text.encode()


def _with_required_fields(verbose: Json) -> Json:
    """Typed clients reject a reply without them. `seek` counts hundredths of a second."""
    for segment in verbose["segments"]:
        text = segment["text"].encode()
        ratio = len(text) / len(zlib.compress(text))
        segment |= {"seek": round(100 * segment["start"]), "temperature": 0.0, "compression_ratio": ratio}
    return verbose | {"language": verbose["language"] or ""}


class _UntilClosed(io.RawIOBase):
    """A file that ends when its job is closed. It is read as it is transcribed, so that ends the work."""

    def __init__(self, file: BinaryIO, job: Job) -> None:
        self._file, self._job = file, job

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        return self._file.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        read = b"" if self._job.is_closed else self._file.read(len(buffer))
        buffer[: len(read)] = read
        return len(read)
