"""`Transcriber` against Transformers, on a tiny random Whisper and on real ones."""

import re
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise

import numpy as np
import pytest
import torch
from transformers import WhisperFeatureExtractor, WhisperForConditionalGeneration

import rushlight
from rushlight import ir
from rushlight.api.model import Model
from rushlight.core.dtypes import DType
from rushlight.nn.log_mel import log_mel
from rushlight.tasks.kinds import model_kind
from tests.support.cli import cli
from tests.support.speech import RATE, as_file, speak, warble
from tests.support.task_models import CONTROLS, write_embedder, write_whisper


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_whisper(tmp_path_factory.mktemp("whisper"))


@pytest.fixture(scope="module")
def transcriber(folder, device):
    with rushlight.Transcriber(folder, device=device) as loaded:
        yield loaded


def features(samples, seconds, bands=80):
    extractor = WhisperFeatureExtractor(bands, chunk_length=seconds)
    return extractor(samples, sampling_rate=RATE, return_tensors="pt").input_features


def assert_hears_as_transformers(
    transcriber, name, samples, *, timed, language=None, task="transcribe", prompt=None
):
    """One window's tokens, its language and both of its probabilities."""
    model, special = WhisperForConditionalGeneration.from_pretrained(name), transcriber._model.tokens
    mel, preface = features(samples, transcriber._model.window // RATE), transcriber._preface(prompt)
    options = {"language": language, "task": task} if special.languages else {}
    expected = model.generate(
        mel,
        prompt_ids=torch.tensor(preface) if preface else None,
        return_timestamps=timed,
        force_unique_generate_call=True,
        return_dict_in_generate=True,
        output_scores=True,
        **options,
    )
    given, tokens = expected.sequences[0].split(
        [expected.sequences.shape[1] - len(expected.scores), len(expected.scores)]
    )
    heard, spoken = transcriber._hear(samples, preface, language, task, timed=timed)
    assert heard.tokens == [token for token in tokens.tolist() if token != special.end]
    if special.languages:
        assert special.languages[spoken] == given[len(preface) + 1]
    logprobs = torch.cat(expected.scores).log_softmax(1)[range(len(tokens)), tokens]
    assert heard.avg_logprob == pytest.approx(logprobs.sum().item() / (len(heard.tokens) + 1), abs=2e-3)
    logits = model(mel, decoder_input_ids=given[None]).logits[0, len(preface)]
    assert heard.no_speech_prob == pytest.approx(logits.softmax(0)[special.no_speech].item(), rel=0.02)
    return transcriber._text(heard.tokens), spoken


@pytest.mark.parametrize("bands", [pytest.param(80, marks=pytest.mark.slow), 128])
def test_the_log_mel_is_transformers(device, bands):
    graph = ir.trace(lambda trace: trace.finish([log_mel(trace.input([RATE], DType.F32), bands)]))
    samples = np.roll(warble(1), 3000)
    executable = Model({"forward": graph}).load(device._gpu)
    [actual] = executable.submit("forward", [samples]).result()
    executable.close()
    np.testing.assert_allclose(actual.T, features(samples, 1, bands)[0], atol=1e-3)


@pytest.mark.parametrize(
    "options",
    [
        {"timed": True},
        {"timed": False},
        {"timed": True, "language": "de", "task": "translate"},
        {"timed": True, "language": "en", "prompt": "Names"},
    ],
    ids=str,
)
def test_a_window_gives_transformers_tokens(transcriber, folder, monkeypatch, options):
    transcriber._decoder.executable.poison_scratch()
    for seed, steps_in_flight in enumerate([1, 3]):
        monkeypatch.setattr(transcriber._decoder, "_ahead", steps_in_flight)
        assert_hears_as_transformers(transcriber, folder, warble(0.9, seed), **options)


@pytest.mark.heavy
def test_an_english_model_on_a_gpus_kernels(tmp_path, gpu_kernels):
    with rushlight.Transcriber(
        write_whisper(tmp_path, seed=1, multilingual=False), device=gpu_kernels
    ) as english:
        assert english.languages == ["en"]
        assert_hears_as_transformers(english, tmp_path, warble(0.9), timed=True)
        with pytest.raises(rushlight.Error, match="task must be transcribe, not 'translate'"):
            english.transcribe(warble(1), task="translate")


def test_a_long_recording_moves_on_from_any_thread(transcriber):
    samples = np.concatenate([np.zeros(2 * RATE, np.float32), warble(2)])
    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(transcriber.transcribe, [samples, as_file(samples, subtype="FLOAT")])
    assert [(s.start, s.tokens) for s in first.segments] == [(s.start, s.tokens) for s in second.segments]
    times = [time for segment in first.segments for time in (segment.start, segment.end)]
    assert times == sorted(times) and times[0] > 1.9 and 3.5 < times[-1] <= first.duration == 4
    assert first.text == "".join(segment.text for segment in first.segments)


def test_without_timestamps_a_clip_is_one_segment(transcriber):
    [segment] = transcriber.transcribe(warble(0.9), "en", timestamps=False).segments
    assert (segment.start, segment.end) == (0, 0.9)


def test_silence_has_no_words(transcriber):
    hiss = np.random.default_rng(0).integers(-1, 2, 3 * RATE, np.int16)
    for given, duration in [(np.zeros(0), 0), (as_file(np.zeros(0)), 0), (as_file(hiss), 3)]:
        transcript = transcriber.transcribe(given)
        assert vars(transcript) == {"text": "", "language": None, "duration": duration, "segments": []}


def test_a_prompt_is_only_text(transcriber):
    previous, *text = transcriber._preface("many words " * 9 + "<|de|>")
    assert previous == CONTROLS["startofprev"] and transcriber._text(text) == "ny words <|de|>"


def test_slips_are_named(transcriber, folder, tmp_path, device):
    assert model_kind(folder) == "transcriber"
    with pytest.raises(rushlight.Error, match="language must be one of de en fr, not 'English'"):
        transcriber.transcribe(warble(1), "English")
    with pytest.raises(rushlight.Error, match=r"use rushlight\.Embedder"):
        rushlight.Transcriber(write_embedder(tmp_path), device=device)


@pytest.mark.slow
def test_the_command_writes_subtitles(transcriber, folder, tmp_path):
    (path := tmp_path / "talk.flac").write_bytes(as_file(warble(0.9), kind="FLAC"))
    assert cli("transcribe", folder, path, "--language", "de", "-o", tmp_path / "talk.srt").code == 0
    assert (
        (tmp_path / "talk.srt").read_text("utf-8") == transcriber.transcribe(path, "de").format("srt") != ""
    )
    failed = cli("transcribe", folder, folder / "config.json", "-o", tmp_path / "none.vtt")
    assert failed.code == 1 and "config.json is damaged, or is not WAV" in failed.err
    assert not (tmp_path / "none.vtt").exists()


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("name", "timed", "voice", "text", "word"),
    [
        (
            "openai/whisper-tiny",
            True,
            "en-us",
            "The weather is very good today. We are going to the park.",
            "park",
        ),
        ("openai/whisper-base", False, "de", "Guten Morgen. Das Wetter ist heute sehr gut.", "heute"),
    ],
    ids=["tiny", "base"],
)
def test_a_real_model_gives_transformers_tokens(device, name, timed, voice, text, word):
    with rushlight.Transcriber(name, device=device) as real:
        heard, language = assert_hears_as_transformers(real, name, speak(text, voice), timed=timed)
    assert word in heard and language == voice[:2]


ANIMALS = "horse elephant monkey rabbit tiger chicken lion spider turtle penguin".split()  # noqa: SIM905
PLACES = "garden kitchen hospital library airport".split()  # noqa: SIM905


@pytest.mark.heavy
def test_five_minutes_lose_and_repeat_no_sentence(device):
    pairs = [(animal, place) for place in PLACES for animal in ANIMALS]
    pauses = np.random.default_rng(0).uniform(0.3, 1.4, len(pairs))
    clips = [
        np.pad(
            speak(f"Yesterday morning, I saw a very small {animal} walking slowly into the {place}."),
            (0, int(pause * RATE)),
        )
        for (animal, place), pause in zip(pairs, pauses, strict=True)
    ]
    with rushlight.Transcriber("openai/whisper-tiny", device=device) as real:
        transcript = real.transcribe(as_file(np.concatenate(clips), kind="FLAC"))
    print(transcript.duration, *(f"{s.start} {s.end} {s.text}" for s in transcript.segments), sep="\n")
    assert transcript.duration >= 300
    assert all(a.end <= b.start for a, b in pairwise(transcript.segments))
    # The model mishears some words of this voice, but not these, which are near each end of a sentence.
    assert re.findall("morning|into", transcript.text.lower()) == ["morning", "into"] * len(pairs)
