"""A model that the GPU cannot hold is refused before upload, with what would fit."""

import re

import pytest

import rushlight
from tests.support.checkpoints import write_checkpoint


def test_the_context_that_is_suggested_fits(tmp_path):
    folder = write_checkpoint(tmp_path, model_type="mistral", sliding_window=2000, tokenizer=False)
    with rushlight.Device(memory_limit=1 << 20) as device:
        need = r"needs [\d.]+ MiB, of which [\d.]+ MiB is weights.*context of 8192.*room for 1\.0 MiB"
        with pytest.raises(rushlight.Error, match=need) as refusal:
            rushlight.LLM(folder, context=8192, device=device)
        assert device.stats.buffers_created == 0
        context = int(re.search(r"it fits with context=(\d+)", str(refusal.value))[1])
        with pytest.raises(rushlight.Error, match="out of GPU memory"):
            rushlight.LLM(folder, context=2 * context, device=device)
        assert (
            len(rushlight.LLM(folder, context=context, device=device).generate([5], max_tokens=1).tokens) == 1
        )


def test_weights_that_do_not_fit_are_told_a_size_that_would(model):
    with rushlight.Device(memory_limit=200_000) as device:
        with pytest.raises(rushlight.Error, match=r'about 0\.000261 billion parameters.*weights="int4"'):
            rushlight.LLM(model, weights="f32", device=device)
        assert device.stats.buffers_created == 0
