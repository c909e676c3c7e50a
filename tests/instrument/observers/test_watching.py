"""Budget and FlightRecorder."""

import contextlib
import itertools
import os
import sys
import time
from types import SimpleNamespace

import pytest

from instrument import Budget, Bus, Every, FlightRecorder, Runs, TracingObserver
from sinks import ArrowSink, read_calls, read_events


@pytest.mark.parametrize("observed_ns", [1100, 1500, 9000])
def test_a_budget_spends_half_of_its_share_and_no_more(observed_ns):
    budget, total_ns, weights, runs = Budget(0.02), 0, 0, 100_000
    for _ in range(runs):
        weight = budget.decide()
        budget.record(bool(weight), duration_ns := observed_ns if weight else 1000)
        total_ns, weights = total_ns + duration_ns, weights + weight
    assert 1.01 < total_ns / (runs * 1000) <= 1.02
    assert weights == pytest.approx(runs, rel=0.05)


def decisions(budget, durations_ns, runs):
    """Serve that many runs. `durations_ns(run, is_observed)` gives each one's time."""
    taken = []
    for run in range(runs):
        taken.append(bool(budget.decide()))
        budget.record(taken[-1], durations_ns(run, taken[-1]))
    return taken


def test_a_cheap_clock_runs_on_most_calls_but_never_on_all():
    taken = decisions(Budget(0.02), lambda _, is_observed: 1005 if is_observed else 1000, 5000)
    assert 0.9 < sum(taken) / len(taken) < 0.97
    controls = [run for run, is_taken in enumerate(taken) if not is_taken]
    assert len({later - earlier for earlier, later in itertools.pairwise(controls)}) > 10  # not periodic


def test_a_budget_may_take_single_runs():
    for _ in range(20):  # its gaps are random
        taken = decisions(Budget(0.02, burst=1), lambda _, is_observed: 1000 + 100 * is_observed, 500)
        assert 0.1 < sum(taken) / len(taken) < 0.2


@pytest.mark.parametrize("stalled_run", [0, 5, 3000])
def test_one_stall_does_not_exhaust_a_budget(stalled_run):
    stalls = [10**9]

    def duration_ns(run, is_observed):
        return stalls.pop() if is_observed and run >= stalled_run and stalls else 1000 + 100 * is_observed

    taken = decisions(Budget(0.02), duration_ns, stalled_run + 2000)
    assert not stalls and 0.1 < sum(taken[-1900:]) / 1900 < 0.17


def test_a_budget_keeps_a_few_events_a_second_and_every_stall_at_a_bounded_rate():
    keep, stalls, kept = Budget(0.02).keep, {20_000, 50_001, 50_002}, {}
    for run in range(100_000):  # 100 s of calls of 1 ms. After the 80th second, one in 20 is slow.
        duration_ns = 10**8 if run in stalls else 5 * 10**6 if run > 80_000 and run % 20 == 7 else 10**6
        kept[run] = keep(1.0, run * 10**6, duration_ns, run == 0)
    assert all(kept[run] == (1.0, True) for run in (0, *stalls) if not kept[run][0] > 1)
    assert 500 <= sum(weight > 0 and not is_outlier for weight, is_outlier in kept.values()) <= 540
    outliers = [weight for run, (weight, is_outlier) in kept.items() if is_outlier and run > 80_000]
    assert len(outliers) > 900 and 100 <= sum(outliers) <= 141
    assert sum(weight for weight, _ in kept.values()) == pytest.approx(100_000, abs=200)


@pytest.mark.parametrize("until", [None, Runs(100)])
def test_under_a_budget_every_call_has_a_row_and_a_failed_one_its_events(tmp_path, until):
    bus = Bus(strict=True)
    with ArrowSink(tmp_path) as log:
        tap = bus.attach(TracingObserver(log), sample=Budget(1.0, events_per_s=1e-6), until=until)
        model, served = bus.describe_model("m"), 0
        while tap.active and served < 1000:
            with contextlib.suppress(KeyError), bus.run(model):
                time.sleep(0)
                if (served := served + 1) % 100 == 0:
                    raise KeyError
    calls, runs = read_calls(tmp_path).to_pylist(), set(read_events(tmp_path)["run"].to_pylist())
    assert len(calls) == served and {call["run"] for call in calls} - {None} == runs
    if until:  # whoever asks for a number of runs gets the events of that many
        assert len(runs) == 100
    else:
        assert sum(call["run"] is not None and not call["outlier"] for call in calls) == 40
        assert all(call["outlier"] for call in calls if call["status"] and call["observed"])


def test_the_flight_recorder_hands_over_slow_and_failed_runs_with_those_before(tmp_path, monkeypatch):
    bus, skew_ns = Bus(strict=True), [0]
    for module in ("core.probe", "scopes"):
        monkeypatch.setattr(
            f"instrument.{module}.perf_counter_ns", lambda: time.perf_counter_ns() + skew_ns[0]
        )
    with ArrowSink(tmp_path) as log, bus.attach(FlightRecorder(log, before=2, slow_s=100)):
        for run in range(20):
            with contextlib.suppress(KeyError), bus.run():
                skew_ns[0] += 200 * 10**9 * (run == 7)
                if run in (8, 15):
                    raise KeyError
    assert read_events(tmp_path)["run"].to_pylist() == [5, 6, 7, 8, 13, 14, 15]


def sink_into(runs, latencies):
    return SimpleNamespace(closed=False, write_run=runs.append, write_latencies=latencies.append)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_childs_incident_comes_without_its_parents_runs():
    bus, runs = Bus(strict=True), []
    bus.attach(FlightRecorder(sink_into(runs, [])))
    with bus.run():
        pass
    if not (child := os.fork()):
        try:
            with contextlib.suppress(KeyError), bus.run():
                raise KeyError
        finally:
            os._exit(len(runs))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 1


def test_two_threads_may_hand_over_the_same_latencies():
    def overtake(frame, what, function):
        if what == "c_call" and function.__name__ == "popleft":
            poll()  # as another thread might, just before this one takes a call

    bus, latencies, polls = Bus(strict=True), [], []
    sink = sink_into([], latencies)
    sink.poll_latencies = polls.append
    bus.attach(TracingObserver(sink), sample=Every(1, warmup=9))
    (poll,) = polls
    sys.setprofile(overtake)
    try:
        with bus.run():
            pass
    finally:
        sys.setprofile(None)
    assert [len(record.calls) for record in latencies] == [1]
