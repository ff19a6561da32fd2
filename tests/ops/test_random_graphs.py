"""Seeded random programs against eager PyTorch. They meet fusions and passes in unplanned orders."""

import contextlib
import copy
import random
import re

import pytest
import torch

import rushlight
from tests.support.graphs import open_device
from tests.support.random_programs import SIZES, random_program

# No result is wrong where PyTorch's or ExecuTorch's own tools give none.
NOT_EXPORTABLE = (
    "torch.export cannot trace|PyTorch cannot decompose|ExecuTorch cannot export|applied to a view"
    "|elements share memory"
)
NOT_AT_ONE = "squeezes a dynamic axis|takes another path"


def seeds(quick, slow, heavy):
    tiers = {"slow": range(quick, slow), "heavy": range(slow, heavy)}
    marked = [pytest.param(seed, marks=getattr(pytest.mark, tier)) for tier in tiers for seed in tiers[tier]]
    return [*range(quick), *marked]


@pytest.mark.parametrize("seed", seeds(12, 40, 800))
def test_a_compiled_program_matches_eager(seed):
    check(seed, rushlight.compile)


@pytest.mark.parametrize("seed", seeds(2, 8, 300))
def test_a_pte_matches_eager(seed):
    def through_a_pte(*args, device, **options):
        return rushlight.load(rushlight.export_pte(*args, **options), device=device)

    check(100_000 + seed, through_a_pte)


@torch.no_grad()
def check(seed, build):
    torch.manual_seed(seed)
    rng = random.Random(seed)
    is_dynamic, is_exact = seed % 2 == 1, seed % 4 > 1
    program = random_program(rng, rng.randint(6, 16), is_exact=is_exact)
    device = open_device(rng.choice(["cpu", "gpu"]), rng.choice(["native", "baseline"]))
    axis = {0: torch.export.Dim.AUTO(max=SIZES[0])}
    examples, shapes = program.inputs(SIZES[0]), (axis, axis, None, None) if is_dynamic else None
    try:
        built = build(program, examples, dynamic_shapes=shapes, device=device)
    except rushlight.Error as error:
        if re.search(NOT_EXPORTABLE, str(error)):
            pytest.skip(str(error))
        raise AssertionError(program) from error

    calls = [program.inputs(size) for size in ((*SIZES, 1, 2) if is_dynamic else SIZES[:1] * 2)]
    if not is_exact:  # Casting them to integers is undefined.
        calls.append(program.inputs(SIZES[0], finite=False))
    with built:
        for inputs in calls:
            after, given = copy.deepcopy((program, inputs))
            try:
                expected = after(*given)
            except (RuntimeError, IndexError):
                continue
            built._executable.poison_scratch()
            try:
                results = built(*copy.deepcopy(inputs))
            except rushlight.Error as error:
                excused = len(inputs[0]) == 1 and re.search(NOT_AT_ONE, str(error))
                assert excused or not torch_takes(program, examples, shapes, inputs), f"{error}\n{program}"
                continue
            # A `.pte` gives the inputs that it changes first.
            for got, wanted in zip(results[-len(expected) :], expected, strict=True):
                note = f"at size {len(inputs[0])} of {program}"
                torch.testing.assert_close(
                    got,
                    wanted,
                    atol=2e-4,
                    rtol=2e-4,
                    equal_nan=True,
                    msg=lambda text, note=note: f"{text}\n{note}",
                )
            program = after


def torch_takes(program, examples, shapes, inputs):
    """Whether PyTorch's own export accepts a call, both as it is and when made functional."""
    program, examples, inputs = copy.deepcopy((program, examples, inputs))
    exported = torch.export.export(program, examples, dynamic_shapes=shapes)
    try:
        exported.module()(*inputs)
    except (RuntimeError, AssertionError):
        return False
    with contextlib.suppress(AssertionError):  # It can fail after it has noted its assumptions.
        exported.run_decompositions({})
    guards = exported.graph.find_nodes(op="placeholder")[-1].meta["val"].fake_mode.shape_env.guards
    return all(g.expr.subs(dict.fromkeys(g.expr.free_symbols, len(inputs[0]))) for g in guards)
