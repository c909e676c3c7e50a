"""A log counts every run that it did not observe."""

from instrument import Every, TracingObserver
from runtime import Session
from sinks import ArrowSink, summarize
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
