"""Traces, checked by a strict parser and by Perfetto's importer."""

import asyncio
import json
import threading
from collections import Counter

import pytest

from instrument import Bus, OptapError, TracingObserver
from runtime import Session
from sinks import ArrowSink, ChromeTraceSink, export, read_events
from tests import models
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
