"""A `.pte` as a language model: its external weights and its metadata."""

import numpy as np
import pytest

import rushlight
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import cli
from tests.support.pte_writer import Delegate, Method, ptd, pte

VOCABULARY, CHUNK = 8, 4
SUCCESSORS = np.roll(np.eye(VOCABULARY, dtype=np.float32), 1, axis=1)


def write_counter(folder, *state_shapes, **metadata):
    """A model that follows each token with the next id, by a table that is in a `.ptd`."""
    lookup, shape = Delegate(), (1, CHUNK, VOCABULARY)
    table, ids = lookup.constant(SUCCESSORS, "table"), lookup.input((1, CHUNK), "int32")
    lookup.returns(lookup.call("aten.embedding.default", table, ids, -1, False, False, shape=shape))
    forward = Method()
    logits = forward.delegate(lookup.blob(), forward.input((1, CHUNK), "int64", dynamic=True), shape=shape)
    forward.input((1,), "int64")
    for number, size in enumerate(state_shapes):
        state = forward.tensor(size, state=f"state {number}", offset=number << 12)
        forward.call_raw("aten::copy_", state, forward.call("aten::exp.out", state, shape=size), False, state)
    methods = {name: Method().returns(value) for name, value in metadata.items()}
    (folder / "model.pte").write_bytes(pte(forward=forward.returns(logits), **methods))
    (folder / "model.ptd").write_bytes(ptd(table=SUCCESSORS))
    return folder / "model.pte", folder / "model.ptd"


def test_external_weights_come_from_data(tmp_path, device):
    model, data = write_counter(tmp_path, (1, 16, 2, 4), get_eos_id=6)
    with rushlight.LLM(model, data=data, device=device) as llm:
        assert (llm.context, llm.generate([7, 7, 7, 7, 7, 2]).tokens) == (16, [3, 4, 5])
    assert "decode at 2" in cli("bench", model, "--data", data, "--decode", 2, "--tokens", 2).out
    with pytest.raises(rushlight.Error, match=r"\.ptd"):
        rushlight.LLM(model, device=device)
    with pytest.raises(rushlight.Error, match="leave `data` out"):
        rushlight.LLM(write_checkpoint(tmp_path / "tiny"), data=[data], device=device)


def test_a_cache_with_its_heads_first_has_the_declared_context(tmp_path, device):
    model, data = write_counter(tmp_path, (1, 2, 16, 4), get_max_context_len=16)
    with rushlight.LLM(model, data=[data], device=device) as llm:
        assert (llm.context, len(llm.generate([0]).tokens)) == (16, 16)


def test_state_that_cannot_be_rewound_is_bounded_or_refused(tmp_path, device):
    model, data = write_counter(tmp_path, (1, 16, 2, 4), (1, 8, 2, 4), get_max_context_len=16)
    with rushlight.LLM(model, data=data, device=device) as ring:
        assert ring.context == 8
    model, data = write_counter(tmp_path, (1, 16, 2, 4), (1, 4, 3))
    with pytest.raises(rushlight.Error, match="recurrent state"):
        rushlight.LLM(model, data=data, device=device)
