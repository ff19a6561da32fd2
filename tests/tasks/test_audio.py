"""Reading recordings, joining their windows, and writing transcripts. None of it needs a device."""

import io
import json
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr

import rushlight
from rushlight.tasks import audio
from rushlight.tasks.transcript import Segment, Transcript
from rushlight.tasks.windows import find_pause, split_window
from tests.support.speech import RATE, WINDOWS, as_file, warble


def read(given):
    with audio.open_recording(given) as recording:
        return recording.window(1 << 30)[0]


@pytest.mark.parametrize(
    ("kind", "rate", "channels"),
    [("WAV", 8000, 1), ("WAV", 16000, 6), ("FLAC", 48000, 2), ("MP3", 44100, 2), ("OGG", 22050, 1)],
)
def test_a_file_read_in_blocks_is_the_file_read_whole(monkeypatch, kind, rate, channels):
    monkeypatch.setattr(audio, "_SAMPLES_AT_ONCE", 20_000)
    gains = np.linspace(0.9, 1.1, channels) if channels > 1 else 1
    file = as_file(warble(2, rate=rate)[:, None] * gains, rate, kind)
    whole = soundfile.read(io.BytesIO(file), dtype="float32", always_2d=True)[0].mean(axis=1)
    np.testing.assert_allclose(read(file), soxr.resample(whole, rate, RATE), atol=1e-5, strict=True)
    assert np.corrcoef(read(file), warble(2))[0, 1] > 0.99


def test_a_recording_may_be_a_path_a_file_or_samples(tmp_path):
    samples, path = warble(0.5), tmp_path / "named wrongly.mp3"
    path.write_bytes(as_file(samples, subtype="FLOAT"))
    for given in (path, str(path), io.BytesIO(path.read_bytes()), samples.tolist(), samples.astype(float)):
        np.testing.assert_allclose(read(given), samples, atol=1e-6, strict=True)


def test_memory_does_not_grow_with_the_length(tmp_path):
    (path := tmp_path / "long.wav").write_bytes(as_file(np.zeros(1200 * RATE, np.int16)))
    tracemalloc.start()
    with audio.open_recording(path) as recording:
        while len(samples := recording.window(30 * RATE)[0]):
            recording.advance(min(len(samples), 27 * RATE))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert recording.position == 1200 * RATE
    assert peak < 4 * 1200 * RATE / 3


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (b"", "the audio is empty"),
        (b"Dear reader, this is no recording.\n" * 99, "is not WAV, FLAC, MP3 or Ogg"),
        (as_file(warble(2), kind="FLAC")[:9000], "is damaged"),
        ("missing.wav", "cannot read missing.wav: No such file"),
        (np.zeros((9, 2)), r"mono float samples at 16 kHz, not float64 of shape \(9, 2\)"),
        (np.zeros(9, np.int16), "mono float samples"),
        (None, "not NoneType"),
        (np.array([0.0, np.nan]), "holds a NaN"),
        (np.array([0.0, 32767.0]), "floats from -1 to 1"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_is_not_audio_is_named(given, message):
    with pytest.raises(rushlight.Error, match=message):
        read(given)


@pytest.mark.parametrize("name", WINDOWS)
def test_a_window_ends_at_a_whole_segment(name):
    tokens, length, ending, pieces, advance = WINDOWS[name]
    assert split_window(tokens, 10_000, length, ending) == (pieces, advance)


@pytest.mark.parametrize(
    ("pauses", "middle"),
    [
        ([], None),
        ([(100, 900), (1200, 1210)], None),
        ([(1100, 1140), (1400, 1420)], 1120),
        ([(1480, 1500)], 1490),
    ],
)
def test_a_window_is_cut_in_its_longest_late_pause(pauses, middle):
    ticks = np.random.default_rng(0).normal(0, 0.1, (1500, 320))
    for start, stop in pauses:
        ticks[start:stop] *= 0.03
    assert find_pause(ticks.ravel(), 320) == middle


def test_formats():
    segments = [
        Segment(0, 59.9996, "Tom & <b>\n\n--> é", [1], -0.5, 0),
        Segment(3599.5, 3725.04, "Bye", [2], -1, 0),
    ]
    transcript = Transcript("é Bye", "en", 3726.0, segments)
    assert transcript.format("text") == "é Bye\n"
    assert transcript.format("json") == '{"text": "é Bye"}\n'
    assert transcript.format("srt") == (
        "1\n00:00:00,000 --> 00:01:00,000\nTom & <b> → é\n\n2\n00:59:59,500 --> 01:02:05,040\nBye\n"
    )
    assert transcript.format("vtt") == (
        "WEBVTT\n\n00:00:00.000 --> 00:01:00.000\nTom &amp; &lt;b&gt; --&gt; é\n\n"
        "00:59:59.500 --> 01:02:05.040\nBye\n"
    )
    assert json.loads(transcript.format("verbose_json"))["segments"][1] == {"id": 1} | vars(segments[1])
    with pytest.raises(rushlight.Error, match="must be one of text, json"):
        transcript.format("doc")
