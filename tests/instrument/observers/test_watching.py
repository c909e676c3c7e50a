"""Budget and FlightRecorder."""

import contextlib
import time

import pytest

from instrument import Budget, Bus, FlightRecorder
from sinks import ArrowSink, read_events


@pytest.mark.parametrize("observed_ns", [1100, 1500, 9000])
def test_a_budget_spends_half_of_its_share_and_no_more(observed_ns):
    budget, total_ns, weights, runs = Budget(0.02), 0, 0, 100_000
    for _ in range(runs):
        weight = budget.decide()
        budget.record(bool(weight), duration_ns := observed_ns if weight else 1000)
        total_ns, weights = total_ns + duration_ns, weights + weight
    assert 1.01 < total_ns / (runs * 1000) <= 1.02
    assert weights == pytest.approx(runs, rel=0.05)


def test_the_flight_recorder_hands_over_slow_and_failed_runs_with_those_before(tmp_path, monkeypatch):
    bus, skew_ns = Bus(strict=True), [0]
    for module in ("probe", "publisher"):
        monkeypatch.setattr(
            f"instrument.core.{module}.perf_counter_ns", lambda: time.perf_counter_ns() + skew_ns[0]
        )
    with ArrowSink(tmp_path) as log, bus.attach(FlightRecorder(log, before=2, slow_s=100)):
        for run in range(20):
            with contextlib.suppress(KeyError), bus.run():
                skew_ns[0] += 200 * 10**9 * (run == 7)
                if run in (8, 15):
                    raise KeyError
    assert read_events(tmp_path)["run"].to_pylist() == [5, 6, 7, 8, 13, 14, 15]
