"""`rushlight batch`, in one process."""

import subprocess
import sys
from contextlib import closing

import openai
import pytest
from filelock import FileLock

from rushlight.core.errors import DeviceError, InputError
from rushlight.server.batch.local import answer_lines
from rushlight.server.batch.run import run_batch
from rushlight.server.catalog import Catalog
from tests.support.batches import SMALL, chat_line, read_results, texts_of, write_lines
from tests.support.cli import cli
from tests.support.serving import eventually


@pytest.fixture
def files(tmp_path):
    return tmp_path / "requests.jsonl", tmp_path / "results.jsonl"


@pytest.fixture
def run(served_llm, device, files):
    """As the command does, but with the model already loaded. `asked` has the last run's custom ids."""

    def answer(lines):
        lines = list(lines)
        running.asked = [line.custom_id for line in lines]
        yield from answer_lines(lines, Catalog({"tiny": served_llm}, device))

    def running(answer=answer, model="tiny"):
        running.asked = []
        return run_batch(*files, [model], answer)

    running.answer = answer
    return running


def solo(llm, lines):
    return {line["custom_id"]: llm.chat(**line["body"]).text for line in lines}


def test_each_line_gets_its_solo_answer_or_an_error(run, files, served_llm):
    good = [chat_line(number) for number in range(20)]
    bad = {
        "line 2 is not JSON": b'{"custom_id": "cut',
        "line 3 is not UTF-8": '{"custom_id": "é"}'.encode("cp1252"),
        "line 4 must be like": b"[1]",
        "line 5 repeats the custom_id 'r0' of line 1": chat_line(0),
        "line 6 must have the method POST and one of the urls": chat_line("url") | {"url": ["/v1/files"]},
        "line 7 must have an object as its body": chat_line("stream", stream=True),
        "temperature must be": chat_line("cold", temperature=-1),
        "the prompt is too long": chat_line("x" * 200),
    }
    write_lines(files[0], [good[0], *bad.values(), b"", *good[1:]])
    assert run() == (28, 8, 0)
    results = read_results(files[1])
    assert texts_of(results) == solo(served_llm, good)
    failed = [result for result in results if result["error"]]
    for start in bad:
        [result] = [result for result in failed if result["error"]["message"].startswith(start)]
        assert (result["response"] or {}).get("status_code") == (None if start.startswith("line") else 400)
    for result in results:
        if not result["error"]:
            openai.types.chat.ChatCompletion.model_validate(result["response"]["body"])
    assert (run(), run.asked, read_results(files[1])) == ((28, 8, 28), [], results)


def test_a_file_from_windows_is_the_same_job(run, files):
    write_lines(files[0], [chat_line("é\N{LINE SEPARATOR}"), chat_line(1)])
    assert run() == (2, 0, 0)
    files[0].write_bytes(b"\xef\xbb\xbf" + files[0].read_bytes().replace(b"\n", b"\r\n").strip())
    assert run() == (2, 0, 2)


def test_it_goes_on_from_a_file_cut_anywhere(run, files):
    write_lines(files[0], [chat_line(number, max_tokens=1) for number in range(3)])
    run()
    whole, expected = files[1].read_bytes(), texts_of(read_results(files[1]))
    first = whole.index(b"\n") + 1
    for length, kept in {0: 0, 3: 0, first - 2: 0, first - 1: 1, first: 1, first + 40: 1}.items():
        files[1].write_bytes(whole[:length])
        assert (run(), len(run.asked)) == ((3, 0, kept), 3 - kept)
        assert texts_of(read_results(files[1])) == expected


def test_mended_and_added_lines_are_run_and_their_old_errors_go(run, files):
    write_lines(files[0], [chat_line(0), chat_line(1, temperature=-1), b"{"])
    assert run() == (3, 2, 0)
    write_lines(files[0], [chat_line(3), chat_line(0), chat_line(1), chat_line(2)])
    assert (run(), run.asked) == ((4, 0, 1), ["r3", "r1", "r2"])
    assert len(read_results(files[1])) == 4


def test_an_interruption_or_a_lost_gpu_records_nothing_unfinished(run, files, served_llm, monkeypatch):
    def interrupted(lines):
        with closing(run.answer(lines)) as answers:
            yield next(answers)
            raise KeyboardInterrupt

    def lost(*_, **__):
        raise DeviceError("the GPU was lost")

    lines = [chat_line(number, max_tokens=1 + 10 * number) for number in range(4)]
    write_lines(files[0], lines)
    with pytest.raises(KeyboardInterrupt):
        run(interrupted)
    with monkeypatch.context() as patch, pytest.raises(DeviceError):
        patch.setattr(served_llm, "stream", lost)
        run()
    assert run() == (4, 0, 1)
    assert texts_of(read_results(files[1])) == solo(served_llm, lines)


def test_results_of_another_job_are_left_as_they_are(run, files):
    def refused(named, **options):
        before = files[1].read_bytes()
        with pytest.raises(InputError, match=named):
            run(**options)
        assert (files[1].read_bytes(), run.asked) == (before, [])

    write_lines(files[0], [chat_line(0)])
    run()
    refused("was answered by another model, tiny", model="other")
    with FileLock(f"{files[1]}.lock"):
        refused("another batch job is writing")
    write_lines(files[0], [chat_line(0, max_tokens=2)])
    refused("answers a request that has been changed or removed")
    for other in (files[0].read_bytes(), b"my notes"):
        files[1].write_bytes(other)
        refused("line 1 of .* is not a batch's result")


@pytest.mark.parametrize(
    ("content", "named"),
    [(None, "is not a file"), (b"\n", "it is empty"), ("{}\n".encode("utf-16"), "line 1 is not UTF-8 text")],
)
def test_a_file_with_no_request_is_refused_before_loading(files, content, named):
    if content is not None:
        files[0].write_bytes(content)
    outcome = cli("batch", "./absent", files[0], "-o", files[1])
    assert (outcome.code, named in outcome.err, files[1].exists()) == (1, True, False)


@pytest.mark.slow
def test_a_killed_job_ends_with_each_result_once(files, served_folder, served_llm):
    lines = [chat_line(number, max_tokens=6) for number in range(64)]
    write_lines(files[0], lines)
    arguments = ["batch", served_folder, files[0], "-o", files[1], *SMALL]
    with subprocess.Popen([sys.executable, "-m", "rushlight", *map(str, arguments)]) as process:
        try:
            eventually(lambda: files[1].exists() and files[1].read_bytes().count(b"\n") >= 16)
        finally:
            process.kill()
    kept = files[1].read_bytes().count(b"\n")
    assert kept < len(lines)
    assert f"64 results, {kept} from an earlier run; 0 failed" in cli(*arguments).err
    assert texts_of(read_results(files[1])) == solo(served_llm, lines)
