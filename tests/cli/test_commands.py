import io
import os
import re
import stat
import sys
import threading

import numpy as np
import pytest

import rushlight
from tests.support import programs
from tests.support.cli import cli
from tests.support.fuzzing import around
from tests.support.processes import output_of, piped, python
from tests.support.pte_writer import Delegate, Method, pte


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    here = tmp_path / "mes modèles"
    here.mkdir()
    monkeypatch.chdir(here)
    (here / "layer.pte").write_bytes(programs.layer())
    np.savez("x.npz", programs.rows())
    return here


def error_of(*arguments):
    outcome = cli(*arguments)
    [line] = outcome.err.splitlines()
    assert (outcome.code, outcome.out) == (1, "")
    return line.removeprefix("rushlight: error: ")


def test_run_saves_the_outputs(folder):
    outcome = cli("run", folder / "layer.pte", "x.npz", "-o", "résultat final")
    assert (outcome.code, outcome.out) == (0, "output 0: float32[3, 5]\n")
    with np.load("résultat final") as saved:
        np.testing.assert_allclose(saved["arr_0"], programs.layer_result(programs.rows()), atol=1e-5)


def test_run_takes_inputs_in_saved_order_and_prints_any_method(folder):
    method = Method()
    difference = method.call("aten::sub.out", method.input((1,)), method.input((1,)), 1, shape=(1,))
    (folder / "sub.pte").write_bytes(pte(other=method.returns(difference, 7, None)))
    np.savez("pair.npz", z=[5.0], a=[3.0])
    arguments = "run", "sub.pte", "pair.npz", "--method", "other"
    assert cli(*arguments).out == "output 0: float32[1]\n[2.]\noutput 1: 7\noutput 2: None\n"
    cli(*arguments, "-o", "y.npz")
    with np.load("y.npz") as saved:
        assert {name: array.tolist() for name, array in saved.items()} == {"arr_0": [2], "arr_1": 7}


def test_run_reads_only_the_data_that_it_is_given(folder):
    (folder / "outer.pte").write_bytes(programs.layer(external=True))
    (folder / "outer.ptd").write_bytes(programs.layer_weights())
    np.save("x.npy", programs.rows())
    assert "pass the .ptd" in error_of("run", "outer.pte", "x.npy")
    assert cli("run", "outer.pte", "x.npy", "--data", "outer.ptd").out == cli("run", "layer.pte", "x.npz").out


def test_a_failed_write_leaves_the_old_output_and_nothing_else(folder, monkeypatch):
    def fill_the_disk(stream, **_):
        stream.write(b"half")
        raise OSError(28, "No space left on device")

    (folder / "y.npz").write_bytes(b"old")
    before = set(folder.iterdir())
    monkeypatch.setattr(np, "savez", fill_the_disk)
    assert (
        error_of("run", "layer.pte", "x.npz", "-o", "y.npz") == "cannot write y.npz: No space left on device"
    )
    assert ((folder / "y.npz").read_bytes(), set(folder.iterdir())) == (b"old", before)


def holds_the_result(data):
    with np.load(io.BytesIO(data)) as saved:
        return np.allclose(saved["arr_0"], programs.layer_result(programs.rows()), atol=1e-5)


posix_only = pytest.mark.skipif(os.name != "posix", reason="It needs links, FIFOs or /dev.")


@posix_only
def test_run_writes_through_links_and_keeps_a_files_permissions(folder):
    (folder / "far").mkdir()
    link, target = folder / "y.npz", folder / "far" / "real.npz"
    link.symlink_to("far/real.npz")
    assert cli("run", "layer.pte", "x.npz", "-o", link).code == 0
    assert link.is_symlink() and holds_the_result(target.read_bytes())
    target.write_bytes(b"old")
    target.chmod(0o600)
    assert cli("run", "layer.pte", "x.npz", "-o", link).code == 0
    assert link.is_symlink() and holds_the_result(target.read_bytes())
    assert (stat.S_IMODE(target.stat().st_mode), list(target.parent.iterdir())) == (0o600, [target])
    (folder / "loop").symlink_to("loop")
    assert "cannot write loop" in error_of("run", "layer.pte", "x.npz", "-o", "loop")


@posix_only
def test_run_reads_and_writes_fifos(folder):
    given, taken = folder / "in", folder / "out"
    os.mkfifo(given)
    os.mkfifo(taken)
    reader = os.open(taken, os.O_RDONLY | os.O_NONBLOCK)  # The pipe has room for the whole result.
    threading.Thread(target=given.write_bytes, args=[(folder / "x.npz").read_bytes()], daemon=True).start()
    assert cli("run", "layer.pte", given, "-o", taken).code == 0
    with os.fdopen(reader, "rb") as stream:
        assert taken.is_fifo() and holds_the_result(stream.read())


@posix_only
def test_run_writes_to_a_device_and_leaves_it_one(folder):
    """The device is a terminal of our own, since a failure on /dev/null would damage the machine."""
    ours, theirs = os.openpty()
    with os.fdopen(ours, "rb", buffering=0) as screen, os.fdopen(theirs, "wb"):
        assert cli("run", "layer.pte", "x.npz", "-o", os.ttyname(theirs)).code == 0
        assert screen.read(2) == b"PK" and stat.S_ISCHR(os.lstat(os.ttyname(theirs)).st_mode)


@posix_only
def test_run_sends_only_the_arrays_down_a_pipe(folder):
    arguments = "run", "layer.pte", "/dev/fd/0", "-o", "/dev/fd/1"
    finished = piped((folder / "x.npz").read_bytes(), "-m", "rushlight", *arguments, cwd=folder)
    assert holds_the_result(finished.stdout) and b"output 0" not in finished.stdout


def test_a_tilde_is_the_home_folder(folder, tmp_path, monkeypatch):
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(tmp_path))
    assert cli("run", f"~/{folder.name}/layer.pte", "x.npz", "--output=~/y.npz").code == 0
    assert cli("bundle", f"~/{folder.name}/layer.pte", "--output=~/site").code == 0
    assert cli("run", "~/site", "x.npz", "-o", "~y.npz").code == 0
    assert (tmp_path / "y.npz").read_bytes() == (folder / "~y.npz").read_bytes()
    monkeypatch.setenv("RUSHLIGHT_CACHE", "~/c")
    assert cli("cache").out.endswith(f" in {tmp_path / 'c'}\n")
    monkeypatch.delenv("RUSHLIGHT_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", "~/c")
    assert cli("cache").out.endswith(f" in {tmp_path / 'c' / 'rushlight'}\n")


LANGUAGE_MODELS_AND_FOLDERS = [
    ("Qwen/Qwen2.5-0.5B", None, "`rushlight generate Qwen/Qwen2.5-0.5B PROMPT`"),
    ("owner/repo:Q4_K_M", None, "`rushlight generate owner/repo:Q4_K_M PROMPT`"),
    ("my llama", "my llama/config.json", '`rushlight generate "my llama" PROMPT`'),
    ("llama.gguf", "llama.gguf", "`rushlight generate llama.gguf PROMPT`"),
    ("models/absent", "models/other", "there is no such file"),
    ("notes", "notes/a.txt", "is not a bundle"),
]
OTHER_FILES = [
    ("llama/model.safetensors", "llama/model.safetensors", "`rushlight generate llama PROMPT`"),
    ("net.pt2", "net.pt2", "give torch.export.load(path) to rushlight.compile"),
    ("net.onnx", "net.onnx", "does not read ONNX; give the model's PyTorch module to rushlight.compile"),
    ("net.pth", "net.pth", "PyTorch module to rushlight.compile"),
    ("models/absent.pte", None, "there is no such file"),
]


@pytest.mark.parametrize(
    ("command", "model", "file", "expected"),
    [
        *(("run", *case) for case in LANGUAGE_MODELS_AND_FOLDERS + OTHER_FILES),
        *(("inspect", *case) for case in OTHER_FILES),
        # `inspect` takes language models, so it says what is wrong with one.
        ("inspect", "my llama", "my llama/config.json", "config.json is not valid JSON"),
        ("inspect", "llama.gguf", "llama.gguf", "it is not a GGUF file"),
        ("inspect", "notes", "notes/a.txt", "it has no config.json"),
    ],
)
def test_another_kind_of_model_gets_the_command_that_takes_it(folder, command, model, file, expected):
    if file:
        (folder / file).parent.mkdir(exist_ok=True)
        (folder / file).write_bytes(b"PK\x03\x04 or anything else")
    assert expected in error_of(command, model)


def test_a_pte_loads_under_any_name(folder):
    (folder / "layer.pte").rename("layer.pt2")
    assert cli("run", "layer.pt2", "x.npz").code == 0


def unsupported_ops():
    inner, method = Delegate(), Method()
    first = inner.call("custom.first.default", inner.input((2,)), shape=(2,))
    blob = inner.returns(inner.call("custom.second.default", first, shape=(2,))).blob()
    y = method.delegate(blob, method.input((2,)), shape=(2,))
    return pte(forward=method.returns(method.call("custom::third.out", y, shape=(2,))))


@pytest.mark.parametrize("command", ["run", "inspect"])
@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "there is no such file"),
        (b"", "it is empty"),
        (b"PK\x03\x04, as torch.save writes", "it is not an ExecuTorch .pte"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (programs.layer_weights(), "it is a .ptd"),
        (programs.layer()[:300], "truncated"),
        (programs.layer(backend="CoreMLBackend"), "'CoreMLBackend'; export it with VulkanPartitioner"),
        (unsupported_ops(), "custom.first, custom.second, custom.third"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_model_is_explained(folder, command, content, expected):
    if content is not None:
        (folder / "bad.pte").write_bytes(content)
    message = error_of(command, "bad.pte")
    assert message.startswith("cannot load bad.pte: ")
    assert expected in message


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ([np.zeros((3, 7), "f")], "input 0 has shape (3, 7), but its dimension 1 must be 8"),
        ([np.zeros((3, 8), "i")], "input 0 has dtype int32, but must be float32"),
        ([], "forward takes 1 input"),
        ([np.array([{}])], "it is not an .npz or .npy of numbers"),
    ],
)
def test_bad_inputs_are_explained(folder, arrays, expected):
    np.savez("bad.npz", *arrays)
    assert expected in error_of("run", "layer.pte", "bad.npz", "-o", "y.npz")
    assert not (folder / "y.npz").exists()


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["absent.npz"], "cannot read absent.npz: No such file"),
        (["layer.pte"], "it is not an .npz"),
        (["x.npz", "-o", "absent/y.npz"], f"cannot write absent{os.sep}y.npz"),
        (["x.npz", "-o", "."], "cannot write ."),
        (["x.npz", "--method", "backward"], "no method 'backward'"),
        (["x.npz", "--profile", "quick"], 'profile must be "native"'),
        (["x.npz", "--adapter", "abacus"], "no adapter is named 'abacus'"),
    ],
)
def test_bad_arguments_are_explained(arguments, expected):
    assert expected in error_of("run", "layer.pte", *arguments)


def test_inspect():
    plain = cli("inspect", "layer.pte", "--profile", "baseline").out
    for expected in ("method forward", "input 0: float32[<=6, 8]", "output 0: float32[<=6, 5]", "x Linear: "):
        assert expected in plain
    assert "fn main" not in plain
    full = cli("inspect", "layer.pte", "--ir", "--wgsl").out
    assert "= Linear(" in full
    assert "fn main" in full


def test_inspect_says_why_a_route_declined(folder):
    graph = Delegate()
    x = graph.input((1, 2, 40, 6))
    graph.returns(graph.call("et_vk.sdpa.default", x, x, x, None, None, shape=(1, 2, 40, 6)))
    (folder / "attention.pte").write_bytes(around(graph.blob()))
    assert re.search(r"\n +\w+ declined: \w+", cli("inspect", "attention.pte", "--profile", "baseline").out)


def test_a_bundle_is_inspected_and_run_as_its_source_is(device):
    with rushlight.load("layer.pte", device=device) as program:
        program.bundle("site")
    assert "input 0: float32[<=6, 8]" in cli("inspect", "site").out
    assert "no graph" in error_of("inspect", "site", "--ir")
    assert cli("run", "site", "x.npz").out.startswith("output 0: float32[3, 5]")


def test_devices_marks_the_default(device):
    assert [line for line in cli("devices").out.splitlines() if line[0] == "*"] == [f"* {device.name}"]


@pytest.mark.skipif(sys.platform != "linux", reason="Only Vulkan's drivers can be hidden.")
def test_a_machine_without_an_adapter_is_told_what_to_install(folder):
    hidden = dict.fromkeys(["VK_ICD_FILENAMES", "VK_DRIVER_FILES"], folder / "none.json")
    finished = python("-m", "rushlight", "run", "layer.pte", "x.npz", cwd=folder, **hidden)
    [line] = finished.stderr.splitlines()
    assert finished.returncode == 1
    assert "no WebGPU adapter was found" in line
    assert "mesa-vulkan-drivers" in line
    assert "forward" in output_of(
        "-m", "rushlight", "inspect", "layer.pte", "--profile", "fast", cwd=folder, **hidden
    )


def test_help_imports_nothing_of_the_engine():
    finished = python("-X", "importtime", "-m", "rushlight", "--help")
    imported = {line.split("|")[-1].strip() for line in finished.stderr.splitlines()}
    assert "typer" in imported
    assert imported.isdisjoint({"numpy", "wgpu", "jinja2", "huggingface_hub", "torch"})
    for command in ("run", "generate", "chat", "inspect", "profile", "bench", "serve", "bundle", "devices"):
        assert f"\n  {command} " in finished.stdout


def test_version():
    assert cli("--version").out == f"rushlight {rushlight.__version__}\n"
