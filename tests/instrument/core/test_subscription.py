"""Attaching, sampling and leaving."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

from instrument import Bus, Elapsed, Every, Interval, OptapError, Probability, Runs
from runtime import Session, sample
from tests.recorder import Recorder, serve

WHOLE_RUN = ["run", "+CONV", "-CONV", "+ADD", "-ADD", "done"]


def taken(sampler, runs):
    return [run for run in range(runs) if sampler.decide()]


def test_every_with_warmup_and_burst():
    assert taken(Every(5, warmup=2, burst=2), 13) == [2, 3, 7, 8, 12]


def test_probability_is_seeded_and_its_weights_add_up():
    assert (
        taken(Probability(0.1, 7), 500) == taken(Probability(0.1, 7), 500) != taken(Probability(0.1, 8), 500)
    )
    sampler = Probability(0.05, 1, burst=3)
    assert sum(sampler.decide() for _ in range(100_000)) == pytest.approx(100_000, rel=0.05)


def test_interval():
    assert taken(Interval(4, clock=itertools.count().__next__), 10) == [0, 4, 8]


@pytest.mark.parametrize(
    "make",
    [
        lambda: Every(0),
        lambda: Every(2, burst=3),
        lambda: Probability(2),
        lambda: Runs(0),
        lambda: Elapsed(-1),
    ],
)
def test_bad_arguments_are_refused(make):
    with pytest.raises(OptapError):
        make()


def test_runs_is_exact_under_threads():
    bus = Bus(strict=True)
    tap = bus.attach(Recorder(), until=Runs(50))
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: serve(bus, 40), range(8)))
    assert (tap.runs, tap.reason, tap.wait(0), bus.idle) == (50, "runs", True, True)
    assert sorted(tap.observer.calls) == sorted([*WHOLE_RUN * 50, "detach"])


def test_a_predicate_and_satisfaction():
    bus = Bus(strict=True)
    by_rule, by_itself = bus.attach(Recorder(), until=lambda tap: tap.runs == 2), bus.attach(Recorder())
    serve(bus, 3)
    by_itself.observer.satisfied = True
    serve(bus, 3)
    assert [(tap.runs, tap.reason) for tap in (by_rule, by_itself)] == [(2, "predicate"), (3, "satisfied")]


def test_elapsed_needs_no_traffic():
    tap = Bus().attach(Recorder(), until=Elapsed(0.01))
    assert tap.wait(30)
    assert tap.reason == "elapsed"


def test_attaching_and_detaching_inside_a_hook_keeps_runs_whole():
    bus, late = Bus(strict=True), Recorder()

    class Handover(Recorder):
        def on_begin(self, event):
            super().on_begin(event)
            if event.tag == "CONV":
                tap.detach()
                bus.attach(late)

    tap = bus.attach(Handover())
    serve(bus, 2)
    assert (tap.observer.calls, late.calls) == ([*WHOLE_RUN, "detach"], WHOLE_RUN)


def test_an_observer_that_raises_is_logged_once_and_the_others_go_on(caplog):
    class Broken(Recorder):
        def on_begin(self, event):
            raise KeyError("bug")

    bus = Bus()
    broken, sound = bus.attach(Broken()), bus.attach(Recorder())
    serve(bus, 2)
    assert (broken.active, type(broken.error), len(caplog.records)) == (False, KeyError, 1)
    assert sound.observer.calls == WHOLE_RUN * 2


def test_a_session_samples_only_its_own_runs_on_a_shared_bus():
    bus, image = Bus(strict=True), sample.digits()[0][:1]
    watched, other = Session(sample.MODEL, bus=bus), Session(sample.MODEL, bus=bus)
    tap = watched.attach(Recorder(), sample=Every(2))
    for _ in range(4):
        other.run(image)
        watched.run(image)
    assert (tap.runs, tap.observer.calls.count("-SOFTMAX")) == (2, 2)
