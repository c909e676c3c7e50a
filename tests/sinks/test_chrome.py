"""Traces, checked by a strict parser and by Perfetto's importer."""

import asyncio
import csv
import json
import threading
import time
from collections import Counter

import pytest
from pyarrow import parquet

from instrument import Bus, OptapError, TracingObserver, request
from runtime import Session
from sinks import ArrowSink, ChromeTraceSink, Selection, export, read_calls, read_events
from tests import models
from tests.conftest import ROOT
from tests.recorder import OPERATOR


def slices(path):
    entries = json.loads(path.read_text(), parse_constant=pytest.fail)
    return [entry for entry in entries if entry["ph"] == "X"]


@pytest.fixture
def traces(tmp_path):
    """A live trace and an exported one of two models, overlapping tasks and an overlapping added event."""
    bus = Bus(strict=True)
    looping, plain = Session(models.loop(), bus=bus), Session(models.branching(), bus=bus)

    async def request():
        with bus.run(), bus.scope('a "quoted"\n\\ name'):
            await asyncio.sleep(0)
            looping.run(models.noise(1, 4))
            plain.run(models.noise(1, 8), models.noise(1, 4))
        with bus.scope("outside"):
            await asyncio.sleep(0)
            bus.add_event("added", OPERATOR, 700, 0)

    async def main():
        await asyncio.gather(*(request() for _ in range(4)))

    live, log = ChromeTraceSink(tmp_path / "live.json"), ArrowSink(tmp_path / "log")
    with live, log, bus.attach(TracingObserver(live, log)):
        asyncio.run(main())
    export(tmp_path / "log", tmp_path / "exported.json")
    return tmp_path / "live.json", tmp_path / "exported.json"


def test_the_sink_and_the_export_agree(traces):
    live, exported = ([(s["name"], s["dur"], s["args"]) for s in slices(trace)] for trace in traces)
    assert sorted(live, key=str) == sorted(exported, key=str)
    args = next(args for name, _, args in live if name == "SOFTMAX")
    assert (args["backend"], args["name"], args["input_shapes"]) == ("xnnpack", "scores", "[[1, 6]]")


def test_perfetto_loses_no_slice(traces, perfetto, tmp_path):
    for trace in traces:
        count, errors = perfetto(trace)
        assert (count, errors) == ([{"slices": read_events(tmp_path / "log").num_rows}], [])


@pytest.fixture
def requests(tmp_path):
    """A log of three overlapping requests on one thread, each with a call, and a name that is a formula."""
    session = Session(models.chain("NEG"))

    async def handle(number):
        with request("=job", number=number):
            await asyncio.sleep(0)
            session.run(models.noise(1, 4))

    async def main():
        await asyncio.gather(*map(handle, range(3)))

    with ArrowSink(tmp_path / "log") as log, session, session.attach(TracingObserver(log)):
        asyncio.run(main())
    return log.path


def test_an_export_has_each_request_around_its_call(requests, tmp_path):
    count = export(requests, tmp_path / "all.json")
    spans = slices(tmp_path / "all.json")
    served, calls = ([span for span in spans if span["name"] == name] for name in ("=job", "invoke"))
    assert count == len(spans) and len({span["tid"] for span in served}) == 3
    for outer, call in zip(served, calls, strict=True):
        assert outer["ts"] < call["ts"] < call["ts"] + call["dur"] < outer["ts"] + outer["dur"]
        assert outer["args"]["attributes"] == call["args"]["attributes"]
    export(requests, tmp_path / "one.json", select=Selection(where=["number=1"]))
    assert [span["dur"] for span in slices(tmp_path / "one.json") if span["cat"] == "request"] == [
        served[1]["dur"]
    ]


def test_perfetto_loses_no_request(requests, perfetto, tmp_path):
    count = export(requests, tmp_path / "all.json")
    assert perfetto(tmp_path / "all.json") == [[{"slices": count}], []]


def test_calls_and_requests_are_exported_as_tables(requests, tmp_path):
    assert export(requests, tmp_path / "calls.parquet", table="calls") == 3
    calls = parquet.read_table(tmp_path / "calls.parquet")
    assert calls.drop_columns(["time", "host"]).to_pylist() == read_calls(requests).to_pylist()
    assert abs(calls["time"][0].value - time.time_ns()) < 600e9
    expected = {"calls": ("input_shapes", "[[1, 4]]"), "requests": ("name", "'=job")}
    for table, (column, text) in expected.items():
        export(requests, out := tmp_path / f"{table}.csv", table=table, select=Selection(where=["number=2"]))
        assert [row[column] for row in csv.DictReader(out.read_text().splitlines())] == [text]
    old = ROOT / "tests/released/fixtures/v1-all-tables/log"
    assert export(old, tmp_path / "old.parquet", table="calls") == 37
    assert parquet.read_table(tmp_path / "old.parquet")["time"].null_count == 28
    for name, table in ("calls.json", "calls"), ("other.csv", "other"):
        with pytest.raises(OptapError, match=table):
            export(requests, tmp_path / name, table=table)


def test_no_file_is_overwritten_unasked(traces, tmp_path):
    with pytest.raises(OptapError, match="exists"):
        ChromeTraceSink(traces[0])
    with pytest.raises(OptapError, match="exists"):
        export(tmp_path / "log", traces[0])
    ChromeTraceSink(traces[0], overwrite=True).close()
    assert slices(traces[0]) == []


def test_threads_that_come_and_go_are_forgotten_and_keep_their_own_tracks(tmp_path, monkeypatch):
    def request():
        with bus.run():
            pass

    monkeypatch.setattr("sinks.chrome._MAX_THREADS_KEPT", 8)
    bus = Bus(strict=True)
    with ChromeTraceSink(tmp_path / "trace.json") as sink, bus.attach(TracingObserver(sink)):
        for _ in range(50):
            request()
            thread = threading.Thread(target=request)
            thread.start()
            thread.join()
    assert len(sink._output._encoder._lanes) == 8
    assert sorted(Counter(each["tid"] for each in slices(sink.path)).values()) == [1] * 50 + [50]
