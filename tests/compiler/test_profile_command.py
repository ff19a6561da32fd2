import json

import numpy as np

from tests.support import programs
from tests.support.checkpoints import write_checkpoint
from tests.support.cli import cli


def test_profile_prints_each_kernel_and_writes_a_trace(tmp_path):
    trace = tmp_path / "trace.json"
    result = cli("profile", "tiny-llama", "--position", "5", "--trace", str(trace))
    assert result.code == 0, result.err
    assert all(word in result.out for word in ("int4_gemv", "append_heads", "GB/s", "GFLOP/s"))
    events = json.loads(trace.read_text())["traceEvents"]
    assert len(events) == int(result.out.splitlines()[-1].split()[1])
    assert all(event["ph"] == "X" and event["args"]["bytes"] > 0 for event in events)
    assert sum(event["dur"] for event in events) > 0


def test_profile_tells_a_checkpoints_folder_from_a_program(tmp_path):
    folder, program, inputs = write_checkpoint(tmp_path / "tiny"), tmp_path / "layer.pte", tmp_path / "x.npz"
    program.write_bytes(programs.layer())
    np.savez(inputs, programs.rows())
    assert "append_heads" in cli("profile", folder).out
    assert "total" in cli("profile", program, inputs).out
    assert "are for a program" in cli("profile", folder, inputs).err
    assert "are for a checkpoint" in cli("profile", program, "--tokens", 2).err
