"""Rushlight as its users get it: installed outside the checkout, with no torch."""

import shutil
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import rushlight
from tests.support import programs
from tests.support.checkpoints import write_checkpoint
from tests.support.processes import ROOT, output_of, python

PACKAGED = ["src", "pyproject.toml", "README.md", "LICENSE", ".gitignore"]


@pytest.fixture(scope="module")
def work(tmp_path_factory):
    """A folder that holds a program, its input and a checkpoint."""
    folder = tmp_path_factory.mktemp("work")
    (folder / "layer.pte").write_bytes(programs.layer())
    np.savez(folder / "x.npz", programs.rows())
    write_checkpoint(folder / "model")
    return folder


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    output_of("-m", "hatchling", "build", "--target", "wheel", "--directory", folder)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = (path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if name.startswith("rushlight/")}
    assert packed == {path.relative_to(ROOT / "src").as_posix() for path in files}


def test_a_device_opens_after_numpy_is_imported_and_before_the_rest():
    """NumPy's import edits the environment, under the feet of a driver that is starting."""
    script = "import sys, rushlight; rushlight.LLM; rushlight.Device().close(); print(*sys.modules)"
    assert {"numpy", "rushlight.ir", "jinja2", "tokenizers"} & set(output_of("-c", script).split()) == {
        "numpy"
    }


def test_running_and_generating_import_no_torch(work):
    script = """
import sys, numpy, rushlight
rushlight.load("layer.pte")(numpy.load("x.npz")["arr_0"])
rushlight.LLM("model", weights="f32").generate("Hi", max_tokens=2)
for name in rushlight.__all__:
    getattr(rushlight, name)
print(*{"torch", "executorch", "transformers"} & sys.modules.keys())
"""
    assert output_of("-c", script, cwd=work) == "\n"


@pytest.fixture(scope="module")
def git_url(tmp_path_factory):
    """A repository of the working tree as it stands, committed or not."""
    folder = tmp_path_factory.mktemp("repository")
    for name in PACKAGED:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, folder / name)
    git = [
        "git",
        "-c",
        "user.name=Test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    ]
    for words in (["init"], ["add", "."], ["commit", "--message", "Test"]):
        subprocess.run([*git, *words], cwd=folder, check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


@pytest.fixture(scope="module")
def scripts(tmp_path_factory):
    """A new environment's folder of programs."""
    folder = tmp_path_factory.mktemp("environment")
    output_of("-m", "venv", folder)
    return folder / ("Scripts" if sys.platform == "win32" else "bin")


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git_url"])
def test_an_install_runs_a_program_and_generates(request, source, scripts, work, device, tmp_path):
    """It fetches the dependencies, so it needs a package index."""
    outside = {"cwd": work, "PYTHONPATH": "", "PYTHONUTF8": 1, "RUSHLIGHT_CACHE": tmp_path}
    interpreter, command = ({"executable": scripts / name, **outside} for name in ("python", "rushlight"))
    output_of("-m", "pip", "uninstall", "--yes", "rushlight", **interpreter)
    output_of("-m", "pip", "install", "--no-compile", request.getfixturevalue(source), **interpreter)
    assert "No module named 'torch'" in python("-c", "import torch", **interpreter).stderr

    output_of("run", "layer.pte", "x.npz", "-o", tmp_path / "y.npz", **command)
    with np.load(tmp_path / "y.npz") as saved:
        np.testing.assert_allclose(saved["arr_0"], programs.layer_result(programs.rows()), atol=1e-5)
    with rushlight.LLM(work / "model", weights="f32", device=device) as llm:
        expected = llm.generate("Hi", max_tokens=8).text
    generated = output_of("generate", "model", "Hi", "--raw", "-n", 8, "--weights", "f32", **command)
    assert generated.splitlines() == f"{expected}\n".splitlines()

    assert "[serve] extra" in python("serve", "model", **command).stderr
    assert "[torch]" in python("-c", "import rushlight; rushlight.compile(None, ())", **interpreter).stderr
