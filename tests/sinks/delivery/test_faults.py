"""The file sinks under kills, failing disks, forks and odd names."""

import itertools
import json
import math
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest

from instrument import Bus, EventType, MinMaxRecorder, OperatorInfo, Reading, TracingObserver
from sinks import ArrowSink, ChromeTraceSink, MinMaxSink, read_counters, read_events, read_ranges
from sinks.arrow.reader import read_catalog
from tests.conftest import ROOT
from tests.recorder import OPERATOR, refusing_events

SINKS = {"log": ArrowSink, "trace": ChromeTraceSink, "ranges": MinMaxSink}
STEPS = 3
KILLS = 20

each_kind = pytest.mark.parametrize("kind", SINKS)
needs_posix = pytest.mark.skipif(os.name != "posix", reason="needs fork, signals and resource limits")


class Service:
    """A model on a bus of its own. Each run carries a number, by which it is known when read back."""

    def __init__(self, sink, name="model"):
        self.bus, self.name = Bus(strict=True), name
        self.model = self.bus.describe_model(name, "hash")
        observer = MinMaxRecorder(sink) if isinstance(sink, MinMaxSink) else TracingObserver(sink)
        self.subscription = self.bus.attach(observer)

    def serve(self, numbers):
        bus, info = self.bus, OperatorInfo(self.name, "cpu")
        for number in numbers:
            with bus.run(self.model):
                for step in range(STEPS):
                    bus.end_event(bus.begin_event(f"run {number}", OPERATOR, step, 0, info))
                    bus.add_event_with_data(self.name, EventType.TENSOR_EVENT, np.float32([number]), step)


def read_back(kind, path):
    """The numbers of the runs, sorted. Fails if one is partial or there twice."""
    if kind == "ranges":
        recording = read_ranges(path)
        tags = [f"run {int(low)}" for rows in recording.extremes.values() for low, _ in rows]
        assert len(tags) == STEPS * recording.runs
        assert set(recording.names) == set(recording.extremes)
    elif kind == "log":
        tags = read_events(path)["tag"].to_pylist()
    else:
        trace = json.loads(path.read_bytes(), parse_constant=pytest.fail)
        tags = [event.get("name", "") for event in trace if event.get("ph") in ("X", "B")]
    counts = Counter(int(tag.split()[1]) for tag in tags if tag.startswith("run "))
    assert set(counts.values()) <= {STEPS}
    return sorted(counts)


def in_process(function, folder, kinds=SINKS):
    """Calls one of this module's functions for each kind of sink, all in one new interpreter."""
    calls = [f"{function.__name__}({kind!r}, {str(folder / kind)!r})" for kind in kinds]
    return run_python("; ".join(calls))


def run_python(statements):
    code = f"from tests.sinks.delivery.test_faults import *; {statements}"
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, timeout=120
    )
    assert result.returncode == 0, result.stderr
    return result


def write_until_killed(kind, path, first, pipe):
    sink = ArrowSink(path, segment_bytes=8000) if kind == "log" else MinMaxSink(path)
    service = Service(sink)
    for start in itertools.count(first, 5):
        service.serve(range(start, start + 5))
        assert sink.flush(None) and not sink.statistics().dropped
        os.write(pipe, b".")


def kill_writers(kind, path):
    """Each writer takes over what the one before left. Prints the numbers of the runs that were flushed."""
    with SINKS[kind](path) as sink:  # so that the writers find everything imported
        Service(sink).serve([0])
    moments, flushed = random.Random(0), [0]
    for first in range(10_000, 10_000 * (KILLS + 1), 10_000):
        reading, writing = os.pipe()
        if not (pid := os.fork()):
            try:
                write_until_killed(kind, path, first, writing)
            finally:
                os._exit(1)
        os.close(writing)
        with os.fdopen(reading, "rb") as pipe:
            flushes = pipe.read(1)
            time.sleep(moments.uniform(0, 0.01))
            os.kill(pid, signal.SIGKILL)
            assert os.WIFSIGNALED(os.waitpid(pid, 0)[1])
            flushed += range(first, first + 5 * len(flushes + pipe.read()))
    print(flushed)


@needs_posix
def test_a_kill_loses_no_flushed_run(tmp_path):
    kinds = ["log", "ranges"]
    lines = in_process(kill_writers, tmp_path, kinds).stdout.splitlines()
    for kind, flushed in zip(kinds, map(json.loads, lines), strict=True):
        assert len(flushed) > 5 * KILLS
        assert set(flushed) <= set(read_back(kind, tmp_path / kind)), kind


def test_a_trace_cut_short_opens_in_perfetto(tmp_path, perfetto):
    path = tmp_path / "trace.json"
    with ChromeTraceSink(path) as sink:
        service = Service(sink)
        service.serve(range(5))
        sink.flush()
        flushed_bytes = path.stat().st_size
        service.serve(range(5, 10))
    os.truncate(path, (flushed_bytes + path.stat().st_size) // 2)
    assert "run 4" in str(perfetto(path, "select distinct name from slice"))


def fill_the_disk(kind, path):
    import resource

    sink = SINKS[kind](path)
    service = Service(sink)
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    for numbers, limit_bytes in [(range(5), most), (range(5, 1000), 6000), (range(1000, 1005), most)]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit_bytes, most))
        service.serve(numbers)
        sink.flush()
    statistics = sink.close()
    assert isinstance(statistics.error, OSError)
    print([statistics.written, statistics.dropped])


@needs_posix
def test_a_full_disk_loses_only_what_is_counted(tmp_path):
    result = in_process(fill_the_disk, tmp_path)
    for kind, (written, dropped) in zip(SINKS, map(json.loads, result.stdout.splitlines()), strict=True):
        numbers = read_back(kind, tmp_path / kind)
        assert dropped and written + dropped == 1005 and len(numbers) == written, kind
        assert {*range(5), *range(1000, 1005)} <= set(numbers), kind
        assert f"{kind} lost {dropped} of 1005 runs" in result.stderr


@each_kind
@pytest.mark.parametrize("is_replaced_by_a_file", [False, True])
def test_serving_outlives_the_folder(kind, is_replaced_by_a_file, tmp_path):
    path = tmp_path / "folder/out"
    with SINKS[kind](path) as sink:
        service = Service(sink)
        service.serve(range(5))
        sink.flush()
        shutil.rmtree(path.parent)
        if is_replaced_by_a_file:
            path.parent.write_text("not ours")
        service.serve(range(5, 10))
    statistics = sink.statistics()
    assert isinstance(statistics.error, OSError)
    if is_replaced_by_a_file or kind == "trace":
        assert (statistics.written, statistics.dropped) == (5, 5)
    else:
        assert read_back(kind, path) == list(range(5, 10))


def test_a_log_deleted_between_segments_is_described_again(tmp_path):
    with ArrowSink(tmp_path / "log", segment_bytes=1) as sink:
        service = Service(sink)
        service.serve([0])
        sink.flush()
        described = {name: len(rows) for name, rows in read_catalog(sink.path).tables.items()}
        shutil.rmtree(sink.path)
        service.serve([0])
    again = {name: len(rows) for name, rows in read_catalog(sink.path).tables.items()}
    assert again == described
    assert isinstance(sink.statistics().error, FileNotFoundError)


def test_tracks_keep_their_names_when_their_first_runs_are_lost(tmp_path, monkeypatch):
    def refuse(*arguments):
        raise OSError("no space left")

    with ChromeTraceSink(tmp_path / "trace.json") as sink:
        service = Service(sink, "resnet")
        with monkeypatch.context() as patch:
            patch.setattr("sinks.chrome.write_all", refuse)
            service.serve([0])
            sink.flush()
        service.serve([1])
    assert read_back("trace", sink.path) == [1]
    assert sink.path.read_text().count("resnet #0") == 1


def test_a_trace_deleted_after_its_last_run_is_reported(tmp_path):
    with ChromeTraceSink(tmp_path / "trace.json") as sink:
        Service(sink).serve([0])
        sink.flush()
        sink.path.unlink()
    assert isinstance(sink.statistics().error, FileNotFoundError)


@each_kind
def test_a_stalled_disk_holds_up_neither_serving_nor_close(kind, tmp_path, monkeypatch):
    sink = SINKS[kind](tmp_path / "out", capacity=100)
    answers = threading.Event()
    write = sink._output.write
    monkeypatch.setattr(sink._output, "write", lambda batch: (answers.wait(), write(batch)))
    try:
        Service(sink).serve(range(200))
        assert not sink.flush(0.01)
        statistics = sink.close(0.01)
    finally:
        answers.set()
    assert (statistics.offered, statistics.written, statistics.dropped) == (200, 0, 200)
    assert isinstance(statistics.error, TimeoutError)
    sink._finished.wait(None)
    statistics = sink.statistics()
    assert len(read_back(kind, sink.path)) == statistics.written == 200 - statistics.dropped


@pytest.mark.parametrize("kind", ["log", "ranges"])
def test_ctrl_c_while_a_run_is_queued_harms_no_other_run(kind, tmp_path):
    def interrupt(frame, event, argument):
        if not frame.f_code.co_filename.endswith("queue.py"):
            return None
        if event == "line" and next(lines) == moment:
            raise KeyboardInterrupt
        return interrupt

    for moment in range(1, 25):
        lines, previous, served = itertools.count(), sys.gettrace(), set()
        with SINKS[kind](tmp_path / str(moment)) as sink:
            service = Service(sink)
            sys.settrace(interrupt)
            try:
                for number in range(20):
                    with suppress(KeyboardInterrupt):
                        service.serve([number])
                        served.add(number)
            finally:
                sys.settrace(previous)
        assert len(served) == 19 and sink.statistics().error is None
        assert served <= set(read_back(kind, sink.path))


def test_a_run_that_the_disk_refuses_leaves_its_counters(tmp_path):
    bus = Bus(strict=True)
    with ArrowSink(tmp_path) as sink, bus.attach(TracingObserver(sink)), refusing_events(sink), bus.run():
        bus.add_event_with_data("loss", EventType.COUNTER_EVENT, Reading(0.5))
    assert (sink.statistics().dropped, read_counters(tmp_path)["value"].to_pylist()) == (1, [0.5])


def fork_and_exit_unclosed(folder):
    services = [Service(sink(f"{folder}/{kind}")) for kind, sink in SINKS.items()]

    def serve(numbers):
        for service in services:
            service.serve(numbers)

    serve(range(5))  # queued, or being written, when the children start
    if not (pid := os.fork()):
        Path(folder, f"trace.{os.getpid()}").write_text("[]")  # of an earlier process with this id
        serve(range(5, 10))
        sys.exit()
    worker = multiprocessing.get_context("fork").Process(target=serve, args=[range(10, 15)])
    worker.start()
    worker.join()
    assert os.waitpid(pid, 0)[1] == worker.exitcode == 0
    serve(range(15, 20))


@needs_posix
def test_parent_and_children_flush_their_own_runs_at_exit_in_silence(tmp_path):
    assert not run_python(f"fork_and_exit_unclosed({str(tmp_path)!r})").stderr
    assert read_back("trace", tmp_path / "trace") == [*range(5), *range(15, 20)]
    children = sorted(read_back("trace", child) for child in tmp_path.glob("trace.*"))
    assert children == [[], list(range(5, 10)), list(range(10, 15))]
    assert read_back("log", tmp_path / "log") == read_back("ranges", tmp_path / "ranges") == list(range(20))
    assert len(list(tmp_path.glob("log/events/*"))) == 3


@each_kind
@pytest.mark.parametrize("leaves_first", [0, 1])
def test_two_models_share_a_sink(kind, leaves_first, tmp_path):
    with SINKS[kind](tmp_path / "out") as sink:
        services = [Service(sink, "a"), Service(sink, "b")]
        for number, service in enumerate(services):
            service.serve([number])
        services.pop(leaves_first).subscription.detach()
        services[0].serve([2])
        services[0].subscription.detach()
    assert read_back(kind, sink.path) == [0, 1, 2]


@each_kind
@pytest.mark.parametrize("name", ['a"b\\c\n\t\0\x1b\u2028', os.fsdecode(b"a\xff\xfe"), "a\ud800"], ids=ascii)
def test_odd_names_and_nan_survive(kind, name, tmp_path):
    with SINKS[kind](tmp_path / "out") as sink:
        service = Service(sink, name)
        bus = service.bus
        with bus.run(bus.describe_model(name, "hash", {name: name}) if kind != "ranges" else service.model):
            bus.end_event(bus.begin_event(name, OPERATOR, 9, 0, OperatorInfo(name, name, covers=(name,))))
            bus.add_event_with_data(name, EventType.DEFAULT, {name: [math.nan, math.inf, name]})
            for step in range(STEPS):
                bus.end_event(bus.begin_event("run 0", OPERATOR, step))
                bus.add_event_with_data(name, EventType.TENSOR_EVENT, np.float32([0, math.nan]), step)
        service.serve([1])
    assert sink.statistics().error is None
    assert read_back(kind, sink.path) == [0, 1]
