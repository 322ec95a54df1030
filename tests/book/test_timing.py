import itertools
from types import SimpleNamespace

import pytest

from d2py.book import timing


@pytest.fixture
def machine(monkeypatch):
    """A clock that only the rivals move, on a machine that is idle unless the test says so."""
    state = SimpleNamespace(now=0.0, free=1.0, calls=[], notices=[])

    def rival(name, *seconds):
        durations = itertools.cycle(seconds)

        def call():
            state.calls.append(name)
            state.now += next(durations)

        return call

    state.rival = rival
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: state.now))
    monkeypatch.setattr(timing, "free_share", lambda: state.free)
    monkeypatch.setattr(timing, "display", lambda text, raw: state.notices.append(str(text)))
    return state


def test_rivals_take_turns_and_a_slow_one_runs_once(machine):
    speeds = {"a": 0.001, "b": 0.002, "slow": 3}
    times = timing.race({name: machine.rival(name, speeds[name]) for name in speeds})
    assert times == pytest.approx({"a": 1, "b": 2, "slow": 3000})
    turns = [name for name, _ in itertools.groupby(machine.calls)]
    assert turns == ["a", "b", "slow", *["a", "b"] * 6]
    assert not machine.notices


def test_a_busy_machine_and_scattered_times_are_reported(machine):
    timing.race({"a": machine.rival("a", *[0.001] * 50, *[0.002] * 50)})
    assert "repeated timings differed" in machine.notices.pop()
    machine.free = 0.4
    timing.race({"a": machine.rival("a", 0.001)})
    assert "other programs took 60%" in machine.notices.pop()
