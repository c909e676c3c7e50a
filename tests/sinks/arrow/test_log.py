"""The Arrow log, written and read back."""

import json
import shutil
import threading

import numpy as np
import pyarrow as pa
import pyarrow.dataset
import pytest

from instrument import Bus, EventType, Every, Observer, OptapError, Reading, TracingObserver, request
from runtime import Session
from sinks import ArrowSink, read_counters, read_event_batches, read_events, read_requests, summarize
from sinks.arrow.schema import VERSION_KEY
from sinks.arrow.segments import SegmentWriter
from tests import models
from tests.recorder import serve


def write_log(folder, runs, **options):
    bus = Bus(strict=True)
    with ArrowSink(folder, **options) as log, bus.attach(TracingObserver(log)):
        serve(bus, runs, bus.describe_model("net", "abc"))
    return log.statistics()


def test_a_sampled_session_is_logged(tmp_path):
    with ArrowSink(tmp_path) as log, Session(models.branching()) as session:
        session.attach(TracingObserver(log, mask=Observer.mask), sample=Every(10, burst=2))
        for _ in range(30):
            session.run(models.noise(1, 8), models.noise(1, 4))
    events = read_events(tmp_path).to_pylist()
    tags = ["FULLY_CONNECTED", "FULLY_CONNECTED", "ADD", "SOFTMAX", "Invoke", "invoke"]
    assert [event["tag"] for event in events] == tags * 6
    assert len({event["event_id"] for event in events}) == 36
    assert [event["cold"] for event in events[5::6]] == [True] + [False] * 5
    *operators, subgraph, run = events[-6:]
    assert [event["parent_id"] for event in events[-6:]] == [subgraph["event_id"]] * 4 + [
        run["event_id"],
        None,
    ]
    assert [(e["metadata1"], e["backend"], e["plan"], e["weight"]) for e in operators] == [
        (index, "xnnpack", "timed", 5.0) for index in range(4)
    ]
    assert subgraph["start_ns"] <= operators[0]["start_ns"] <= operators[1]["start_ns"]
    assert 0 <= sum(event["duration_ns"] for event in operators) < subgraph["duration_ns"]
    assert pa.dataset.dataset(tmp_path / "events", format="arrow").to_table().to_pylist() == events


def test_shapes_that_differ_from_the_first_are_in_detail(tmp_path):
    with ArrowSink(tmp_path) as log, Session(models.branching()) as session:
        session.attach(TracingObserver(log))
        for batch in (1, 3):
            session.run(models.noise(batch, 8), models.noise(batch, 4))
    first, second = [
        event["detail"] for event in read_events(tmp_path).to_pylist() if event["tag"] == "SOFTMAX"
    ]
    assert (first, json.loads(second)["output_shapes"]) == (None, [[3, 6]])


def test_each_batch_has_its_own_events_whether_or_not_they_recur(tmp_path):
    bus, tags = Bus(strict=True), ["a", "a", "b", "a"]
    with ArrowSink(tmp_path) as log, bus.attach(TracingObserver(log)):
        for tag in tags:
            with bus.run(), bus.scope(tag):
                pass
            assert log.flush()
    assert read_events(tmp_path)["tag"].to_pylist() == [name for tag in tags for name in (tag, "invoke")]


def test_an_open_log_is_readable_after_a_flush(tmp_path):
    bus = Bus(strict=True)
    with ArrowSink(tmp_path) as log, bus.attach(TracingObserver(log)):
        serve(bus, 5)
        assert log.flush()
        assert read_events(tmp_path).num_rows == 15


def test_of_two_copies_of_an_open_segment_the_longer_is_read(tmp_path):
    bus, logs = Bus(strict=True), [tmp_path / "early", tmp_path / "late"]
    with ArrowSink(tmp_path / "log") as log, bus.attach(TracingObserver(log)):
        for copy in logs:
            serve(bus, 5)
            log.flush()
            shutil.copytree(log.path, copy)
    assert summarize(logs).runs == summarize(logs[::-1]).runs == 10


def test_a_counter_scaled_by_a_numpy_number_costs_no_run(tmp_path):
    bus = Bus(strict=True)
    with ArrowSink(tmp_path) as log, bus.attach(TracingObserver(log)), bus.run():
        bus.add_event_with_data("power", EventType.COUNTER_EVENT, Reading(3 * np.float32(0.5)))
    assert read_counters(tmp_path)["value"].to_pylist() == [1.5]


def test_odd_text_in_a_counter_or_a_request_costs_no_row(tmp_path):
    bus, odd = Bus(strict=True), "a\udc80"
    with ArrowSink(tmp_path) as log, bus.attach(TracingObserver(log)), request(odd, **{odd: odd}), bus.run():
        bus.add_event_with_data(odd, EventType.COUNTER_EVENT, Reading(1, odd, odd))
    assert log.statistics().error is None and len(read_requests(tmp_path)) == 1
    assert read_counters(tmp_path)["name"].to_pylist() == ["a\\udc80"]


def test_segments_rotate_and_hold_whole_runs(tmp_path):
    write_log(tmp_path, 2000, segment_bytes=10_000, on_full="block")
    assert len(list((tmp_path / "events").glob("*.arrow"))) > 3
    sizes = [batch.num_rows for batch in read_event_batches(tmp_path, ["run"])]
    assert (sum(sizes), {size % 3 for size in sizes}) == (6000, {0})


def test_the_cap_keeps_the_newest_runs_and_the_description(tmp_path):
    write_log(tmp_path, 10_000, max_total_bytes=100_000)
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 100_000
    runs = read_events(tmp_path)["run"].unique().to_pylist()
    assert runs[0] > 0 and runs == list(range(runs[0], 10_000))
    assert summarize(tmp_path).sections["name"].to_pylist() == ["net"]


@pytest.fixture
def disk(monkeypatch):
    """Every write waits until this event is set."""
    is_ready, write = threading.Event(), SegmentWriter.write
    monkeypatch.setattr(SegmentWriter, "write", lambda *arguments: is_ready.wait() and write(*arguments))
    return is_ready


def test_the_cap_holds_when_the_writer_falls_behind(tmp_path, disk):
    bus = Bus(strict=True)
    with ArrowSink(tmp_path, max_total_bytes=100_000) as log, bus.attach(TracingObserver(log)):
        serve(bus, 12_000)
        disk.set()
    assert log.statistics().error is None
    assert sum(file.stat().st_size for file in tmp_path.glob("*/*")) <= 100_000


def test_a_full_queue_drops_whole_runs_and_counts_them(tmp_path, disk):
    bus = Bus(strict=True)
    with ArrowSink(tmp_path, capacity=31) as log, bus.attach(TracingObserver(log)):
        serve(bus, 50)
        disk.set()
    assert vars(log.statistics()) == {"offered": 50, "written": 10, "dropped": 40, "error": None}
    assert (read_events(tmp_path).num_rows, summarize(tmp_path).dropped_runs) == (30, 40)


def test_events_are_let_go_once_they_are_written(tmp_path, monkeypatch):
    bus, held = Bus(strict=True), []
    with ArrowSink(tmp_path) as log, bus.attach(TracingObserver(log)):
        monkeypatch.setattr(log._output, "write_calls", held.extend)
        serve(bus, 5)
    assert [(call.run, call.event_count) for call in held] == [(run, 0) for run in range(5)]


def test_blocking_loses_nothing(tmp_path):
    assert write_log(tmp_path, 200, capacity=7, on_full="block").dropped == 0
    assert read_events(tmp_path).num_rows == 600


def test_a_tracer_leaves_when_its_sink_has_closed(tmp_path):
    bus = Bus(strict=True)
    with ArrowSink(tmp_path) as log:
        tap = bus.attach(TracingObserver(log))
    serve(bus, 2)
    assert (tap.reason, read_events(tmp_path).num_rows) == ("closed", 0)


def test_odd_values_cost_no_run(tmp_path):
    bus, settings = Bus(strict=True), {"loss": float("nan")}
    with ArrowSink(tmp_path) as log, bus.attach(TracingObserver(log, mask=EventType(255))):
        bus.add_event("bad \udc80", EventType.TELEMETRY_EVENT, 2**64 - 1, [])
        bus.add_event_with_data("settings", EventType.TELEMETRY_REPORT_SETTINGS, settings)
        settings.clear()
    odd, reported = read_events(tmp_path).to_pylist()
    assert (odd["tag"], odd["metric"], odd["run"]) == ("bad \\udc80", -1, None)
    assert json.loads(reported["detail"]) == {"loss": "NaN"}


@pytest.mark.parametrize("damage", [lambda b: b[: len(b) // 2], lambda b: b[:-4000] + b"\1\2" + b[-3998:]])
def test_a_damaged_segment_is_named_and_nothing_wrong_is_read(tmp_path, damage):
    write_log(tmp_path, 3000, capacity=3000, on_full="block")
    whole = read_events(tmp_path)
    (segment,) = (tmp_path / "events").iterdir()
    segment.write_bytes(damage(segment.read_bytes()))
    with pytest.warns(UserWarning, match=segment.name):
        part = read_events(tmp_path)
    assert 0 < part.num_rows < whole.num_rows
    assert part.equals(whole[: part.num_rows])


def test_a_newer_format_is_refused(tmp_path):
    write_log(tmp_path, 1)
    table = read_events(tmp_path).replace_schema_metadata({VERSION_KEY: "3"})
    with pa.ipc.new_file(tmp_path / "events/new.arrow", table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(OptapError, match=r"version 3.*upgrade"):
        read_events(tmp_path)
