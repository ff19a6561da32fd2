"""Reading and planning a file stop at a limit. The clock here ticks when it is read, so nothing is timed."""

import itertools
from types import SimpleNamespace

import pytest

import rushlight
from rushlight.api.load import read_model
from rushlight.core import time_limit
from rushlight.plan.profile import BASELINE
from tests.support import programs
from tests.support.fuzzing import plan

TOO_LONG = "too long to plan.*RUSHLIGHT_PLANNING_SECONDS=inf"


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0.0, ticks=itertools.repeat(0.0))

    def thread_time():
        clock.now += next(clock.ticks, 0.0)
        return clock.now

    monkeypatch.setattr(time_limit, "time", SimpleNamespace(thread_time=thread_time))
    monkeypatch.delenv("RUSHLIGHT_PLANNING_SECONDS", raising=False)
    return clock


def test_reading_stops_at_the_limit(clock):
    clock.ticks = itertools.repeat(0.5)
    with pytest.raises(rushlight.Error, match=TOO_LONG):
        rushlight.load(programs.layer())
    assert 4 < clock.now <= 5


def test_planning_has_what_reading_left(clock):
    clock.ticks = iter([0.0, 3.0])
    model = read_model(programs.layer(), None, "f16", "f32")
    clock.ticks = iter([0.0, 0.9])
    assert model.compile(BASELINE)[0].methods
    clock.ticks = iter([0.0, 1.1])
    with pytest.raises(rushlight.Error, match=TOO_LONG):
        model.compile(BASELINE)


def test_larger_weights_allow_more_time(clock, tmp_path):
    program, path = programs.layer(external=True), tmp_path / "weights.ptd"
    path.write_bytes(programs.layer_weights().ljust(3 << 20, b"\0"))
    clock.ticks = iter([0.0, 11.0])
    assert plan(program, path).methods
    clock.ticks = iter([0.0, 13.0])
    with pytest.raises(rushlight.Error, match=TOO_LONG):
        plan(program, path)


def test_the_limit_can_be_lifted(clock, monkeypatch):
    monkeypatch.setenv("RUSHLIGHT_PLANNING_SECONDS", "inf")
    clock.ticks = itertools.repeat(1000.0)
    assert plan(programs.layer()).methods


@pytest.mark.parametrize("setting", ["0", "-1", "nan", "soon"])
def test_a_limit_that_is_no_time(monkeypatch, setting):
    monkeypatch.setenv("RUSHLIGHT_PLANNING_SECONDS", setting)
    with pytest.raises(rushlight.Error, match="must be a positive number"):
        plan(programs.layer())
