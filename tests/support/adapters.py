"""Running a process on a software adapter other than the default one."""

import os
from pathlib import Path

import pytest

SWIFTSHADER = Path(os.environ.get("SWIFTSHADER", "/usr/lib/chromium/vk_swiftshader_icd.json"))


def on_swiftshader():
    """An environment in which Vulkan finds only SwiftShader, which comes with Chromium."""
    if not SWIFTSHADER.exists():
        pytest.fail(f"{SWIFTSHADER} is missing; install Chromium, or name the file in $SWIFTSHADER")
    return {**os.environ, "VK_ICD_FILENAMES": str(SWIFTSHADER)}
