"""The default context of `chat` and `serve`."""

import pytest

import rushlight
from rushlight.cli.language import load_llm
from rushlight.llm import loading
from tests.support.checkpoints import write_checkpoint

# Keys and values then take 1 KiB a token, and the rotary table as much again.
SHAPE = {"num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 128}


@pytest.mark.parametrize(
    ("limit", "memory", "expected"), [(1 << 17, None, 32768), (1 << 17, 32 << 20, 8192), (300, None, 300)]
)
def test_it_is_long_if_the_model_and_the_memory_allow(limit, memory, expected, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(loading, "_SOFTWARE_CONTEXT", loading._GPU_CONTEXT)
    monkeypatch.setattr(loading, "Engine", lambda gpu, decoder: decoder)
    folder = write_checkpoint(tmp_path, max_position_embeddings=limit, **SHAPE)
    with rushlight.Device(memory_limit=memory) as device:
        llm = load_llm(str(folder), device, {"weights": "f32", "parallel": 1}, long_context=True)
    assert llm.context == llm._engine.layout.context == expected
    assert f"Context: {expected:,} tokens" in capsys.readouterr().err
