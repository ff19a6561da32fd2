"""Transcriptions, through the real `openai` client."""

import io

import numpy as np
import openai
import pytest
import soundfile

import rushlight
from rushlight.server.catalog import Catalog
from rushlight.server.transcriptions import Transcription
from tests.support.serving import checked, fetch, serving
from tests.support.task_models import write_whisper

PATH = "/v1/audio/transcriptions"

# The client marks /v1/audio/translations so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")


def wav(seconds, *, noise=0.5):
    """Noise, and then silence, which costs the model nothing."""
    samples, file = np.zeros(int(16_000 * seconds)), io.BytesIO()
    samples[: int(16_000 * noise)] = np.random.default_rng(0).uniform(-0.5, 0.5, int(16_000 * noise))
    soundfile.write(file, samples, 16_000, format="WAV")
    return file.getvalue()


@pytest.fixture(scope="module")
def transcriber(device, tmp_path_factory):
    with rushlight.Transcriber(write_whisper(tmp_path_factory.mktemp("whisper")), device=device) as model:
        yield model


@pytest.fixture(scope="module")
def client(transcriber, device):
    with serving(transcriber, device) as connected:
        yield connected


def test_each_format(client, transcriber):
    expected, asked = transcriber.transcribe(wav(0.5)), {"model": "whisper-1", "file": ("a.wav", wav(0.5))}
    create = client.audio.transcriptions.create
    assert checked(create(**asked, temperature=0, stream=False)).text == expected.text != ""
    assert create(**asked, response_format="srt") == expected.format("srt")
    verbose = checked(create(**asked, response_format="verbose_json", timestamp_granularities=["segment"]))
    assert [(x.start, x.end) for x in verbose.segments] == [(x.start, x.end) for x in expected.segments]


def test_options_and_a_recording_larger_than_any_json_reach_the_model(client, transcriber, monkeypatch):
    transcribe, calls = transcriber.transcribe, []

    def noting(audio, language, *, task, prompt, **options):
        calls.append((language, task, prompt))
        return transcribe(audio, **options)

    monkeypatch.setattr(transcriber, "transcribe", noting)
    asked = {"model": "any", "file": ("a.wav", wav(70, noise=0)), "response_format": "verbose_json"}
    assert client.audio.transcriptions.create(**asked, language="de", prompt="Grüße").duration == 70
    client.audio.translations.create(**asked)
    assert calls == [("de", "transcribe", "Grüße"), (None, "translate", None)]


def test_a_closed_job_reads_no_further(transcriber, device):
    class Leaving(io.BytesIO):
        def read(self, size):
            if self.tell() > 100_000:
                job.close()
            return super().read(size)

    asked = Transcription(file=Leaving(wav(70, noise=0)), response_format="verbose_json")
    job = asked.prepare(Catalog({"whisper": transcriber}, device))
    job.work()
    assert openai.types.audio.TranscriptionVerbose.model_validate_json(job.body()).duration < 10


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"file": ("a.wav", b"not audio")}, "is not WAV, FLAC, MP3 or Ogg"),
        ({"file": ("a.wav", b"")}, "is empty"),
        ({"language": "Elvish"}, "language must be one of"),
        ({"temperature": 0.5}, "temperature must be 0"),
        ({"stream": True}, "stream is not valid"),
        ({"timestamp_granularities": ["word", "segment"]}, "timestamp_granularities"),
        ({"prompt": "a" * 10_001}, "10000 bytes"),
        ({"chunking_strategy": "auto"}, "chunking_strategy is not supported"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_refused(client, change, named):
    with pytest.raises(openai.BadRequestError, match=named):
        client.audio.transcriptions.create(**{"model": "any", "file": ("a.wav", wav(0.5))} | change)


def test_a_body_that_is_not_a_form_with_a_file(client, tmp_path):
    (tmp_path / "a.wav").write_bytes(wav(0.5))
    field = f'--b\r\nContent-Disposition: form-data; name="file"\r\n\r\n{tmp_path / "a.wav"}\r\n'
    form = "multipart/form-data; boundary=b"
    for kind, body, named in [
        ("application/json", "{}", "must be multipart/form-data"),
        ("multipart/form-data", "", "the form is not valid"),
        (form, "nonsense", "the form is not valid"),
        (form, field + "--b--\r\n", "file must be an uploaded file"),
        (form, field * 40 + "--b--\r\n", "32 fields"),
        (form, field, "file is not valid"),
    ]:
        response = fetch(client, "POST", PATH, body.encode(), {"Content-Type": kind})
        assert (response.status, named in response.json["error"]["message"]) == (400, True), response.text
