"""The summary's figures, against numpy on the same events."""

import contextlib
import re
import shutil
import time
from collections import Counter

import numpy as np
import pytest

from instrument import Bus, Every, Observer, Publisher, Step, Steps, TracingObserver
from runtime import Config, Session, sample
from sinks import ArrowSink, read_events, summarize
from tests import models
from tests.recorder import OPERATOR


def record(folder, model, requests, sampler=None, timing="auto"):
    with ArrowSink(folder) as log, Session(model, Config(timing=timing)) as session:
        session.attach(TracingObserver(log), sample=sampler)
        for request in requests:
            with contextlib.suppress(RuntimeError):
                session.run(request)
    return summarize(folder)


def test_quantiles_are_within_one_percent(tmp_path):
    bus, durations_us = Bus(), np.random.default_rng(0).lognormal(5, 1, 3000).astype(int)
    with ArrowSink(tmp_path, capacity=500, on_full="block") as log, bus.attach(TracingObserver(log)):
        for duration_us in durations_us:
            with bus.run():
                bus.add_event("ADD", OPERATOR, duration_us, 2)
    (row,) = summarize(tmp_path).operators.to_pylist()
    assert (row["index"], row["count"], row["mean_ns"]) == (2, 3000, round(durations_us.mean() * 1000))
    expected = np.quantile(durations_us * 1000, [0.5, 0.95, 0.99])
    assert [row["median_ns"], row["p95_ns"], row["p99_ns"]] == pytest.approx(expected, rel=0.01)


def test_warm_runs_count_and_the_unobserved_stand_beside_them(tmp_path):
    summary = record(tmp_path, sample.MODEL, sample.digits()[0][:100, None], Every(20, burst=4), "stepwise")
    (section,) = summary.sections.to_pylist()
    assert (summary.runs, section["warm_runs"], section["cold_runs"], section["unobserved_count"]) == (
        20,
        15,
        5,
        80,
    )
    assert summary.operators["count"].to_pylist() == [15] * 6
    times_ns = summary.types["per_run_ns"].to_pylist()
    assert "CONV_2D" in summary.types["type"].to_pylist() and times_ns == sorted(times_ns, reverse=True)


def test_with_no_warm_run_the_cold_ones_are_used_and_it_says_so(tmp_path, optap):
    summary = record(tmp_path / "log", sample.MODEL, sample.digits()[0][:30, None], Every(10), "stepwise")
    assert summary.operators["count"].to_pylist() == [3] * 6
    assert "No run was warm" in optap("summary", "log").stdout


def test_the_felt_time_includes_every_observers_hooks(tmp_path, optap):
    class Slow(Observer):
        def on_run_end(self, run):
            time.sleep(0.02)

    with ArrowSink(tmp_path / "log") as log, Session(sample.MODEL) as session:
        session.attach(TracingObserver(log))
        session.attach(Slow())
        for image in sample.digits()[0][:5]:
            session.run(image[None])
    (section,) = summarize(tmp_path / "log").sections.to_pylist()
    assert section["felt_median_ns"] >= section["median_ns"] + 19_000_000
    assert "with observers' hooks" in optap("summary", "log", "--all").stdout


@pytest.mark.parametrize(
    ("duration_ns", "rounding_ns", "is_coarse"), [(2000, 500, 1), (9000, 500, 0), (2001, 0, 0)]
)
def test_what_whole_microseconds_lose_is_shown(tmp_path, optap, duration_ns, rounding_ns, is_coarse):
    bus = Bus()
    publisher = Publisher(bus, bus.describe_model("net", "abc"))
    with ArrowSink(tmp_path / "log") as log, bus.attach(TracingObserver(log)):
        for _ in range(5):
            with publisher.admit() as probe:
                start_ns = time.perf_counter_ns()
                time.sleep(0.001)
                probe.spans(Steps([Step("ADD", 0)]), [start_ns, start_ns + duration_ns])
    summary = summarize(tmp_path / "log")
    assert summary.sections["rounding_ns"].to_pylist() == [rounding_ns]
    assert sum("--timing stepwise" in note for note in summary.notes) == is_coarse
    assert ("lost to whole µs" in optap("summary", "log").stdout) == bool(rounding_ns)


def test_a_merged_operator_of_an_engine_that_counts_nanoseconds_loses_nothing(tmp_path):
    bus = Bus()
    publisher = Publisher(bus, bus.describe_model("net", "abc"))
    with ArrowSink(tmp_path) as log, bus.attach(TracingObserver(log)), publisher.admit() as probe:
        start_ns = time.perf_counter_ns()
        time.sleep(0.001)
        probe.spans(Steps([Step("Conv", 0), Step("Relu", 1)]), [start_ns, *[start_ns + 2001] * 3])
    assert summarize(tmp_path).sections["rounding_ns"].to_pylist() == [0]


def test_stepwise_times_that_include_waiting_are_called_spoilt(tmp_path):
    class Absent(Observer):
        def on_begin(self, event):
            time.sleep(0.005)  # as long as a busy thread keeps the interpreter lock

    with ArrowSink(tmp_path) as log, Session(sample.MODEL) as session:
        session.attach(TracingObserver(log))
        session.attach(Absent())
        for image in sample.digits()[0][:4]:
            session.run(image[None])
    (note,) = summarize(tmp_path).notes
    assert "are spoilt: 4 runs waited" in note


def test_the_parts_add_up_with_operators_inside_a_loop(tmp_path):
    summary = record(tmp_path, models.loop(), [models.noise(1, 4)] * 10)
    (section,) = summary.sections.to_pylist()
    parts_ns = sum(summary.operators["per_run_ns"].to_pylist())
    outer_ns = Counter()
    for event in read_events(tmp_path).to_pylist():
        outer_ns[event["run"]] += event["duration_ns"] * (
            event["tag"] in ("WHILE", "NEG") and not event["cold"]
        )
    runs = [e for e in read_events(tmp_path).to_pylist() if e["tag"] == "invoke" and not e["cold"]]
    typical = sorted(runs, key=lambda e: e["duration_ns"])[: len(runs) - section["slow_runs"]]
    assert parts_ns == pytest.approx(np.mean([outer_ns[e["run"]] for e in typical]), abs=10)
    assert parts_ns + section["unattributed_ns"] == pytest.approx(section["typical_ns"], abs=10)


def test_a_model_that_runs_both_alone_and_in_blocks_keeps_its_times(tmp_path):
    with ArrowSink(tmp_path) as log, Session(sample.MODEL) as session:
        session.run(image := sample.digits()[0][:1])
        session.attach(TracingObserver(log))
        for number in range(8):
            with contextlib.nullcontext() if number % 2 else session.bus.run():
                session.run(image)
    events = read_events(tmp_path).to_pylist()
    longest_ns = max(event["duration_ns"] for event in events if event["tag"] == "invoke")
    assert all(0 <= event["duration_ns"] <= longest_ns < 60e9 for event in events)


def test_failed_runs_are_counted_apart(tmp_path):
    summary = record(tmp_path, models.lookup(), [models.ints(i) for i in (0, 1, 9, 2)])
    assert (summary.sections["failed_runs"].to_pylist(), summary.operators["count"].to_pylist()) == (
        [1],
        [2, 2],
    )


def test_logs_merge_by_model_and_a_copy_counts_once(tmp_path):
    images = sample.digits()[0][:5, None]
    for folder in "ab":
        record(tmp_path / folder, sample.MODEL, images)
    record(tmp_path / "c", models.lookup(), [models.ints(0)] * 3)
    shutil.copytree(tmp_path / "a", tmp_path / "copy")
    summary = summarize(tmp_path.iterdir())
    assert summary.runs == 13
    assert summary.sections.select(["model", "name", "warm_runs"]).to_pylist() == [
        {"model": 0, "name": "digits", "warm_runs": 8},
        {"model": 1, "name": "model", "warm_runs": 2},
    ]


def test_other_settings_make_another_model(tmp_path):
    for folder, threads in (("a", 1), ("b", 1), ("c", 2)):
        with ArrowSink(tmp_path / folder) as log, Session(sample.MODEL, Config(threads=threads)) as session:
            session.attach(TracingObserver(log))
            session.run(sample.digits()[0][:1])
    found = summarize(tmp_path.iterdir()).models.to_pylist()
    assert {row["name"]: row["calls"] for row in found} == {"digits (threads 1)": 2, "digits (threads 2)": 1}


def test_top_cuts_each_table_and_says_by_how_much(tmp_path, optap):
    bus = Bus()
    with ArrowSink(tmp_path / "log") as log, bus.attach(TracingObserver(log)), bus.run():
        for index, duration_us in enumerate([1, 40, 2, 30, 3]):
            bus.add_event(f"OP{duration_us}", OPERATOR, duration_us, index)
    text = optap("summary", "log", "--top", 2).stdout
    assert re.findall(r"OP\d+", text.partition("By operator type")[2]) == ["OP40", "OP30"] * 2
    assert text.count("3 of 5 rows left out") == 2
    assert "left out" not in optap("summary", "log", "--top", 5).stdout
    assert "every row" in optap("summary", "log", "--top", 2, "--json").stderr
