import pytest

from tests.support.checkpoints import write_checkpoint


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "model", tokenizer=False)
