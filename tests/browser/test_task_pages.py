"""A bundled embedder and a bundled Whisper give the native results, and their pages work."""

import numpy as np
import pytest

import rushlight
from rushlight.tasks.transcript import Segment, Transcript
from tests.support.browser import assert_tint_compiles
from tests.support.cli import cli
from tests.support.speech import RATE, WINDOWS, as_file, warble
from tests.support.task_models import write_embedder, write_reranker, write_whisper

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("tab", ["chromium"], indirect=True)]

TEXTS = ["A cat sat.", "", "<img src=x onerror=alert(1)> 猫 🙂", "Long. " * 40, "x"]


@pytest.fixture(scope="module")
def embedder(site, device, tmp_path_factory):
    folder = write_embedder(
        tmp_path_factory.mktemp("embedder"),
        settings={"prompts": {"query": "Ask: "}, "truncate_dim": 24},
        pooling={"pooling_mode": "mean", "include_prompt": False},
    )
    assert cli("bundle", folder, "-o", site.root / "embed", "--max-seq-length", 100).code == 0
    with rushlight.Embedder(folder, device=device, weights="f16", max_seq_length=100) as loaded:
        yield loaded


@pytest.fixture(scope="module")
def transcriber(site, device, tmp_path_factory):
    folder = write_whisper(tmp_path_factory.mktemp("whisper"))
    assert cli("bundle", folder, "-o", site.root / "whisper").code == 0
    with rushlight.Transcriber(folder, device=device, weights="f16") as loaded:
        yield loaded


def test_the_function_embeds_as_python_does(page, site, embedder):
    script = """async (texts) => {
      const { Embedder } = await import("/embed/embedder.js");
      const embedder = await Embedder.load();
      const found = await embedder.embed(texts, { promptName: "query" });
      embedder.close();
      return [found.map(({ vector }) => [...vector]), found.map(({ truncated }) => truncated)];
    }"""
    vectors, truncated = page.evaluate(script, TEXTS * 3)
    np.testing.assert_allclose(vectors, embedder.embed(TEXTS * 3, prompt_name="query"), atol=1e-4)
    assert truncated == [False, False, False, True, False] * 3
    assert_tint_compiles(page, site.root / "embed")


def test_the_search_page_ranks_a_files_passages(page, site, embedder):
    passages = [text.strip() for text in TEXTS if text]
    page.goto(f"{site.url}/embed/")
    text = "\r\n\r\n".join(passages).encode("utf-8-sig")
    page.set_input_files("#files", {"name": "notes.txt", "mimeType": "text/plain", "buffer": text})
    page.fill("#query", "cats")
    page.click("#go")
    page.wait_for_selector("#results li")
    scores = embedder.embed(passages) @ embedder.embed("cats", prompt_name="query")
    assert page.locator("#results p").all_text_contents() == [passages[i] for i in np.argsort(-scores)]
    assert (
        page.text_content("#status")
        == "The closest of 4 passages, of which 1 were too long to read to the end"
    )
    page.set_input_files(
        "#files", {"name": "old.txt", "mimeType": "text/plain", "buffer": "é".encode("utf-16")}
    )
    assert "is not UTF-8" in page.wait_for_selector("#error").text_content()


def test_the_transcribing_page_takes_a_file_or_the_microphone(page, site, transcriber):
    def choose(data):
        page.set_input_files("#file", {"name": "talk.wav", "mimeType": "audio/wav", "buffer": data})

    file = as_file(np.concatenate([np.zeros(RATE), warble(0.8), warble(0.4)]), subtype="FLOAT")
    expected = transcriber.transcribe(file)
    page.goto(f"{site.url}/whisper/")
    page.wait_for_selector("#open:enabled")
    choose(file)
    with page.expect_download() as saved:
        page.click("#saves [value=srt]")
    assert saved.value.suggested_filename == "talk.srt"
    assert saved.value.path().read_text("utf-8") == expected.format("srt")
    assert page.locator("#segments p").all_text_contents() == [segment.text for segment in expected.segments]

    choose(b"no sound")
    assert "is not sound that this browser can read" in page.wait_for_selector("#error").text_content()
    choose(as_file(np.zeros(RATE)))
    page.wait_for_selector("#status:has-text('No speech was heard')")

    # A tone stands for the microphone, and says when it has played for long enough.
    page.evaluate("""() => { navigator.mediaDevices.getUserMedia = async () => {
      const context = new AudioContext();
      const [tone, microphone] = [context.createOscillator(), context.createMediaStreamDestination()];
      tone.connect(microphone);
      tone.start();
      tone.stop(0.8);
      globalThis.played = new Promise((resolve) => tone.addEventListener("ended", () => resolve()));
      return microphone.stream;
    } }""")
    page.select_option("#language", "de")
    page.click("#record")
    page.evaluate("() => played")
    page.click("#stop")
    page.wait_for_selector("#status:has-text('of German')")
    assert_tint_compiles(page, site.root / "whisper")


def test_windows_and_subtitles_follow_pythons_rules(page, transcriber):
    script = """async ([windows, segments]) => {
      const { splitWindow } = await import("/whisper/windows.js");
      const { subtitles } = await import("/whisper/subtitles.js");
      const split = windows.map(([tokens, length, ending]) => splitWindow(tokens, 10_000, length, ending));
      return [split, subtitles(segments, "srt"), subtitles(segments, "vtt")];
    }"""
    segments = [
        Segment(0, 59.9996, "Tom & <b>\n\n--> é", [], 0, 0),
        Segment(3599.5, 90_000.04, "Bye", [], 0, 0),
    ]
    split, *files = page.evaluate(script, [[case[:3] for case in WINDOWS.values()], [*map(vars, segments)]])
    assert split == [[[*map(list, pieces)], advance] for *_, pieces, advance in WINDOWS.values()]
    assert files == [Transcript("", "en", 0, segments).format(name) for name in ("srt", "vtt")]


def test_what_has_no_page_is_refused(tab, tmp_path):
    for model, options, message in [
        (write_reranker(tmp_path / "reranker"), [], "a reranker has no page"),
        (write_embedder(tmp_path / "embedder"), ["--context", 64], "are for language models"),
    ]:
        outcome = cli("bundle", model, "-o", tmp_path / "out", *options)
        assert outcome.code == 1 and message in outcome.err and not (tmp_path / "out").exists()
