"""Selections, groups, the slowest runs, exports, and Dask."""

import csv
import json
import os
from pathlib import Path

import pyarrow.parquet
import pytest

from instrument import Bus, EventType, OperatorInfo, OptapError, Reading, Source, TracingObserver
from sinks import ArrowSink, Selection, export, read_events, summarize
from tests.recorder import OPERATOR, serve

DAY_NS = 86_400 * 10**9


def begin_earlier(frame, by_ns):
    frame.innermost.start_ns -= by_ns
    frame.probe.start_ns -= by_ns
    frame.probe.entered_ns -= by_ns


@pytest.fixture
def log(tmp_path):
    """Ten runs on each of two hosts, a day apart from the start of 1970. Run 7's first operator is slow."""
    for day, host in enumerate("ab"):
        bus = Bus(strict=True)
        bus.source = Source(host, host, bus.source.pid, day * DAY_NS, bus.source.clock_ns)
        model = bus.describe_model("net", "f" * 64)
        with ArrowSink(tmp_path / "log") as sink, bus.attach(TracingObserver(sink)):
            for run in range(10):
                with bus.run(model) as frame:
                    slow_us = 10**8 * (run == 7)
                    begin_earlier(frame, slow_us * 1000 * day)
                    bus.add_event("CONV", OPERATOR, 10 + slow_us * day, 0, 0, OperatorInfo("=1+1", "gpu"))
                    bus.add_event("ADD", OPERATOR, 0, 1, 0, OperatorInfo("sum", "cpu", "backward"))
    return tmp_path / "log"


@pytest.mark.parametrize(
    ("select", "runs", "types"),
    [
        ({"host": "B", "model": "ffffffff"}, 10, 2),
        ({"until": "1970-01-01T12:00"}, 10, 2),
        ({"since": "1970-01-03"}, 0, 0),
        ({"runs": "0, 3-5"}, 8, 2),
        ({"backend": "GPU"}, 20, 1),
        ({"phase": "backward", "model": 0}, 20, 1),
    ],
)
def test_selections(log, select, runs, types):
    summary = summarize(log, select=Selection(**select))
    assert (summary.runs, summary.types.num_rows, len(summary.notes)) == (runs, types, runs == 0)


@pytest.mark.parametrize(
    ("select", "note"),
    [
        ({"backend": "zz"}, "No operator has backend 'zz'; these runs have cpu, gpu."),
        ({"backend": "gpu", "phase": "backward"}, "these runs have cpu backward, gpu forward."),
        ({"runs": "5-3"}, "matches none of the runs"),
    ],
)
def test_a_selection_of_nothing_is_noted(log, select, note):
    (found,) = summarize(log, select=Selection(**select)).notes
    assert note in found


def test_settings_that_are_no_json_still_tell_models_apart(tmp_path):
    for host, properties in (("a", {"threads": 1}), ("b", {("not", "text"): 4})):
        bus = Bus(strict=True)
        bus.source = Source(host, host, bus.source.pid, 0, bus.source.clock_ns)
        with ArrowSink(tmp_path) as sink, bus.attach(TracingObserver(sink)):
            serve(bus, model=bus.describe_model("net", "", properties))
    first, second = sorted(summarize(tmp_path).models["name"].to_pylist(), key=len)
    assert "threads 1" in first and "threads unset" in second
    assert summarize(tmp_path, select=Selection(model=first)).runs == 1
    assert summarize(tmp_path, select=Selection(model="net")).runs == 2


@pytest.mark.parametrize("select", [{"host": "c"}, {"model": "other"}, {"since": "noon"}, {"runs": "a"}])
def test_a_bad_selection_is_refused(log, select):
    with pytest.raises(OptapError):
        summarize(log, select=Selection(**select))


def test_groups(log):
    assert summarize(log, by=["host"]).sections["group"].to_pylist() == ["a", "b"]
    assert summarize(log, by=["day"]).sections["warm_runs"].to_pylist() == [
        11,
        9,
    ]  # the slow run began the day before
    assert summarize(log, by=["backend"]).types["type"].to_pylist() == ["gpu", "cpu"]


def test_the_slowest_run_is_explained(log, optap):
    (row,) = json.loads(optap("summary", log, "--slowest", 1, "--json").stdout)["slowest"]
    assert (row["host"], row["run"], row["causes"][0]["type"]) == ("b", 7, "CONV")
    assert "CONV #0" in optap("summary", log, "--slowest", 2, "--by", "host").stdout


def test_a_slow_run_is_held_against_its_own_host(tmp_path):
    for host, usual_us in (("a", 10), ("b", 500)):
        bus = Bus(strict=True)
        bus.source = Source(host, host, bus.source.pid, 0, bus.source.clock_ns)
        with ArrowSink(tmp_path) as sink, bus.attach(TracingObserver(sink)):
            for is_slow in (False, False, host == "b"):
                with bus.run() as frame:
                    begin_earlier(frame, DAY_NS * is_slow)
                    bus.add_event("CONV", OPERATOR, usual_us + 100 * is_slow)
    (row,) = summarize(tmp_path, by=["host"], slowest=1).slowest.to_pylist()
    assert row["causes"][0]["excess_ns"] == 100_000


@pytest.mark.skipif(not Path("/dev/fd").is_dir(), reason="needs names for pipes")
def test_an_export_can_go_into_a_pipe(log):
    reading, writing = os.pipe()
    with os.fdopen(reading) as pipe:
        with os.fdopen(writing, "w"):
            export(log, f"/dev/fd/{writing}", select=Selection(runs="1"))
        assert sum(entry["ph"] == "X" for entry in json.load(pipe)) == 6


def test_exports(log, tmp_path):
    assert export(log, tmp_path / "e.parquet") == 60
    table = pyarrow.parquet.read_table(tmp_path / "e.parquet")
    assert table.select(range(21)).equals(read_events(log))
    assert table["name"].to_pylist()[:3] == ["=1+1", "sum", None]
    export(log.as_uri(), tmp_path / "e.CSV", select=Selection(runs=[2], host="a"))
    with (tmp_path / "e.CSV").open(newline="") as file:
        assert [row["name"] for row in csv.DictReader(file)] == ["'=1+1", "sum", ""]


def test_an_empty_export_gives_a_warning(log, optap):
    assert "warning: e.csv has no events" in optap("export", log, "--runs", 99, "--out", "e.csv").stderr


def test_a_trace_of_one_host_has_no_counter_of_another(tmp_path):
    a, b = Bus(strict=True), Bus(strict=True)
    for bus, host in ((a, "a"), (b, "b")):
        bus.source = Source(host, host, bus.source.pid, 0, 0)
    with ArrowSink(tmp_path) as sink, a.attach(TracingObserver(sink)), b.attach(TracingObserver(sink)):
        serve(a)
        for bus in (a, b):
            with bus.run():
                bus.add_event_with_data(bus.source.host, EventType.COUNTER_EVENT, Reading(1))
        serve(a)
    export(tmp_path, tmp_path / "t.json", select=Selection(host="a"))
    assert [e["name"] for e in json.loads((tmp_path / "t.json").read_text()) if e["ph"] == "C"] == ["a"]


def test_a_trace_too_large_for_a_viewer_is_refused(log, tmp_path, monkeypatch):
    monkeypatch.setattr("sinks.analysis.export.MAX_CHROME_EVENTS", 10)
    with pytest.raises(OptapError, match="--runs"):
        export(log, tmp_path / "t.json")
    assert export(log, tmp_path / "t.json", select=Selection(runs="1")) == 6


def test_dask_gives_the_same_result_and_the_same_warning(log):
    distributed = pytest.importorskip("distributed")
    (log / "events/junk.arrow").write_text("junk")
    results = []
    with distributed.LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
    ) as cluster:
        for scheduler in (None, cluster.scheduler_address):
            with pytest.warns(UserWarning, match="junk.arrow"):
                results.append(summarize(log, by=["shape"], slowest=3, scheduler=scheduler))
    assert results[0] == results[1]
    assert results[0].runs == sum(results[0].models["calls"].to_pylist()) == 20
