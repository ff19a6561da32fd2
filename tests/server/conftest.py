import pytest

import rushlight
from tests.support.checkpoints import write_checkpoint
from tests.support.serving import serving


@pytest.fixture(scope="session")
def served_folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("served") / "tiny")


@pytest.fixture(scope="session")
def served_llm(device, served_folder):
    with rushlight.LLM(served_folder, weights="f32", context=128, device=device) as model:
        yield model


@pytest.fixture(scope="module")
def client(served_llm, device):
    with serving(served_llm, device) as connected:
        yield connected
