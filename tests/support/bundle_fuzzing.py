"""The fuzz target for bundles, and the mutations that CI feeds it.

Coverage-guided, with `pip install atheris`:

    python -m tests.support.bundle_fuzzing CORPUS_FOLDER -max_total_time=600
"""

import contextlib
import json
import random
import shutil
import sys
import tempfile
from pathlib import Path

if __name__ == "__main__":
    import atheris

    with atheris.instrument_imports(include=["rushlight.plan", "rushlight.runtime.calls"]):
        import rushlight.plan.bundle
        import rushlight.runtime.calls

import numpy as np

import rushlight
from rushlight.plan.bundle import Bundle
from rushlight.plan.bundle.manifest import MANIFEST, plan_path
from rushlight.plan.profile import BASELINE
from rushlight.runtime.calls import check_inputs, choose_dispatches
from tests.support.bundles import STORED, replace_plan

_ODD = [
    None,
    True,
    0,
    1,
    -1,
    3,
    16,
    2**31,
    2**53,
    10**400,
    0.5,
    "",
    "../x",
    "\ud800",
    "state",
    "int4",
    "mul",
    [],
    {},
]


class Target:
    """A copy of the stored sample, whose manifest or plan is replaced. A plan gets a digest that matches."""

    def __init__(self, folder: Path):
        self.folder = shutil.copytree(STORED[-1], folder)
        self._manifest = (folder / MANIFEST).read_bytes()
        self._plans = set((folder / "plans").iterdir())
        plan = (folder / plan_path(Bundle(folder).manifest.plans[-1].file)).read_bytes()
        self.seeds = [self._manifest, plan]

    def install(self, data: bytes):
        for path in set((self.folder / "plans").iterdir()) - self._plans:
            path.unlink()
        is_plan = b'"shaders"' in data
        (self.folder / MANIFEST).write_bytes(self._manifest if is_plan else data)
        if is_plan:
            replace_plan(self.folder, data)

    def read(self, data: bytes):
        """All that a load and a call do without a device."""
        self.install(data)
        plan, weights = Bundle(self.folder).best_plan(BASELINE)
        for buffer in plan.buffers:
            assert buffer.key is None or sum(p.nbytes for p in weights[buffer.key]()) <= buffer.size
        for method in plan.methods.values():
            registers = check_inputs(method, zeros_for(method))
            choose_dispatches(method, registers, frozenset(range(len(method.outputs))))


def zeros_for(method):
    return [np.zeros([min(size, 8) for size in port.largest], port.dtype.numpy) for port in method.inputs]


def mutate(data: bytes, generator: random.Random) -> bytes:
    """Change, drop or repeat up to three values of a JSON document, or now and then cut it short."""
    if generator.random() < 0.03:
        return data[: generator.randrange(len(data))]
    document = json.loads(data)
    for _ in range(generator.choice([1, 1, 2, 3])):
        places = list(_places(document))
        holder, key = generator.choice(places)
        other_holder, other_key = generator.choice(places)
        old, chance = holder[key], generator.random()
        if chance < 0.1:
            del holder[key]
        elif chance < 0.2 and isinstance(holder, list):
            holder.append(old)
        elif chance < 0.6 and type(old) is int:
            holder[key] += generator.choice([-16, -2, -1, 1, 2, 16])
        else:
            holder[key] = json.loads(json.dumps(generator.choice([other_holder[other_key], *_ODD])))
    return json.dumps(document).encode()


def _places(holder):
    for key in holder if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def _fuzz(corpus: str, *flags: str) -> None:
    def attempt(data: bytes) -> None:
        with contextlib.suppress(rushlight.Error):
            target.read(data)

    def mutator(data: bytes, most: int, seed: int) -> bytes:
        if seed % 4:
            with contextlib.suppress(ValueError, TypeError, IndexError, RecursionError):  # No longer JSON.
                return mutate(data, random.Random(seed))[:most]
        return atheris.Mutate(data, most)

    with tempfile.TemporaryDirectory() as scratch:
        target = Target(Path(scratch, "bundle"))
        Path(corpus).mkdir(parents=True, exist_ok=True)
        for number, seed in enumerate(target.seeds):
            Path(corpus, f"seed{number}").write_bytes(seed)
        limits = ["-timeout=5", "-rss_limit_mb=1024", "-max_len=100000"]
        atheris.Setup([sys.argv[0], corpus, *limits, *flags], attempt, custom_mutator=mutator)
        atheris.Fuzz()


if __name__ == "__main__":
    _fuzz(*sys.argv[1:])
