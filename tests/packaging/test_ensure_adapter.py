"""The Makefile's step that finds a driver, on a pretend machine whose programs are a line of shell each."""

import os
import shutil
import subprocess

import pytest

from tests.support.processes import ROOT

pytestmark = pytest.mark.skipif(os.name != "posix", reason="It is a shell script.")

INSTALLS = "apt-get install -y -qq --no-install-recommends mesa-vulkan-drivers libvulkan1"


def ensure_adapter(folder, user, *, has_driver=False):
    """The script's outcome, and the commands that it gave to apt-get."""
    programs = {
        "id": f"echo {user}",
        "sudo": "exit 1",  # It wants a password.
        "apt-get": 'echo "apt-get $*" >> apt.log; : > driver',
        "rushlight": "[ -e driver ]",
    }
    for name, body in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    (folder / "sh").symlink_to(shutil.which("sh"))
    (folder / "apt.log").touch()
    if has_driver:
        (folder / "driver").touch()
    command = [folder / "sh", ROOT / "scripts" / "ensure-adapter.sh", "rushlight"]
    finished = subprocess.run(command, cwd=folder, env={"PATH": folder}, capture_output=True, text=True)
    return finished, (folder / "apt.log").read_text().splitlines()


def test_nothing_is_installed_where_there_is_an_adapter(tmp_path):
    finished, commands = ensure_adapter(tmp_path, 0, has_driver=True)
    assert (finished.returncode, finished.stderr, commands) == (0, "", [])


def test_root_installs_the_driver(tmp_path):
    finished, commands = ensure_adapter(tmp_path, 0)
    assert (finished.returncode, commands[-1]) == (0, INSTALLS)


def test_anyone_else_is_given_the_command(tmp_path):
    finished, commands = ensure_adapter(tmp_path, 1000)
    assert (finished.returncode, commands) == (1, [])
    assert f"sudo sh -c 'apt-get update -qq && {INSTALLS}'" in finished.stderr
