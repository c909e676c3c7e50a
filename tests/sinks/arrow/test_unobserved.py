"""A log counts every run that it did not observe."""

import pytest

from instrument import Every, TracingObserver
from runtime import Session
from sinks import ArrowSink, summarize
from sinks.arrow import writer as output
from sinks.arrow.reader import read_catalog
from sinks.delivery import queue
from tests import models

NEGATE = models.chain("NEG")


def serve(session, runs):
    for _ in range(runs):
        session.run(models.noise(1, 4))


def test_runs_that_another_observer_slowed_are_counted_apart(tmp_path):
    with (
        ArrowSink(tmp_path / "log") as log,
        ArrowSink(tmp_path / "other") as other,
        Session(NEGATE) as session,
    ):
        session.attach(TracingObserver(log), sample=Every(2))
        serve(session, 4)
        with session.attach(TracingObserver(other)):
            serve(session, 6)
    summary = summarize(tmp_path / "log")
    assert (summary.runs, summary.sections["unobserved_count"].to_pylist()) == (5, [2])
    assert any("leave out 3 runs" in note for note in summary.notes)


@pytest.mark.parametrize("on_full", ["drop", "block"])
def test_counts_reach_the_disk_though_no_run_is_sampled_after_them(tmp_path, monkeypatch, on_full):
    monkeypatch.setattr(output, "_LATENCIES_PERIOD_S", 0)
    with ArrowSink(tmp_path, on_full=on_full) as log, Session(NEGATE) as session:
        session.attach(TracingObserver(log), sample=Every(10**9))
        serve(session, 20)
        assert log.flush()
        unobserved = sum(row["count"] for row in read_catalog(tmp_path).tables["latencies"].values())
        assert unobserved + log.statistics().written == 20


def test_the_writer_does_not_wait_for_room_in_its_own_queue(tmp_path):
    with ArrowSink(tmp_path, capacity=1, on_full="block") as log, Session(NEGATE) as session:
        session.attach(TracingObserver(log), sample=Every(2))
        serve(session, 60)
    summary = summarize(tmp_path)
    assert (summary.runs, summary.sections["unobserved_count"].to_pylist()) == (30, [30])


@pytest.mark.parametrize("room", [10**6, 5])
def test_with_a_full_queue_every_run_is_recorded_or_counted(tmp_path, monkeypatch, room):
    monkeypatch.setattr(queue, "_MAX_UNSAMPLED_CALLS", room)
    with ArrowSink(tmp_path, capacity=10) as log, Session(NEGATE) as session:
        session.attach(TracingObserver(log), sample=Every(10))
        serve(session, 3000)
    summary = summarize(tmp_path)
    assert summary.runs + summary.dropped_runs + max(summary.sections["unobserved_count"].to_pylist()) == 3000
    assert bool(log.lost_calls) == (room == 5)
