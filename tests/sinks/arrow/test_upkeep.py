"""Logs whose writers die, and logs under a cap."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import pyarrow.dataset
import pytest

from instrument import Bus, OptapError, TracingObserver
from optap.cli.logs import seal
from sinks import ArrowSink, read_calls, read_events, read_requests, summarize
from sinks.arrow.expiry import read_expired
from sinks.arrow.presence import FolderLock, seal_log
from sinks.arrow.reader import read_catalog
from tests.conftest import ROOT
from tests.recorder import serve
from tests.sinks.arrow.test_log import write_log

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs fork and file locks")

DIE_AND_LEAVE_A_CHILD = """
import os, signal, sys
from instrument import Bus, TracingObserver, request
from sinks import ArrowSink
from tests.recorder import serve
bus, log = Bus(), ArrowSink(sys.argv[1])
bus.attach(TracingObserver(log))
for _ in range(4):
    with request("job"):
        serve(bus, 5)
    log.flush()
if not os.fork():
    print(flush=True)
    sys.stdin.read()
    os._exit(0)
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    """The log of a writer that was killed after 20 runs, and whose forked child lives on."""
    log = tmp_path_factory.mktemp("killed")
    command = [sys.executable, "-c", DIE_AND_LEAVE_A_CHILD, log]
    with subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as writer:
        writer.stdout.readline()
        assert writer.wait() == -signal.SIGKILL
        yield log


@pytest.fixture
def log(killed, tmp_path):
    """Hard links, so that the copy has the original's locks."""
    return shutil.copytree(killed, tmp_path / "log", copy_function=os.link)


def replace(path, content):
    path.unlink()
    path.write_bytes(content)


def runs_for_other_tools(log):
    events = pyarrow.dataset.dataset(log / "events", format="arrow").to_table()
    return events.num_rows and duckdb.sql("select count(distinct (source, run)) from events").fetchall()[0][0]


def size_bytes(log):
    return sum(path.stat().st_size for path in log.rglob("*") if path.is_file())


@pytest.mark.parametrize("sealer", [lambda log: ArrowSink(log).close(), lambda log: seal([str(log)])])
def test_a_dead_writers_segment_is_sealed_and_the_summary_says_so(log, sealer):
    events, (before,) = read_events(log), summarize(log).notes
    calls, requests = read_calls(log, blocks=True), read_requests(log)
    assert (runs_for_other_tools(log), len(calls), len(requests)) == (0, 20, 4)
    sealer(log)
    (after,) = summarize(log).notes
    assert runs_for_other_tools(log) == 20 and read_events(log) == events
    for table, rows in ("calls", calls.drop_columns("model_name")), ("requests", requests):
        assert pyarrow.dataset.dataset(log / table, format="arrow").to_table().to_pylist() == rows.to_pylist()
    assert "ends early" in after and before.startswith(after) and "optap seal" in before.removeprefix(after)
    assert seal_log(log).dead_writers == 0


def test_a_torn_batch_is_left_out(log):
    (segment,) = log.glob("events/*")
    replace(segment, segment.read_bytes()[:-100])
    assert (seal_log(log).segments, runs_for_other_tools(log)) == (3, 15)


def test_a_damaged_segment_is_left_as_it_is(log):
    (segment,) = log.glob("events/*")
    replace(segment, damaged := segment.read_bytes().replace(b"crc32:", b"crc33:", 1))
    with pytest.raises(OptapError, match=segment.name):
        seal([str(log)])
    assert [path.read_bytes() for path in log.glob("events/*")] == [damaged]


def test_a_live_writer_is_left_alone_however_long_it_is_silent(tmp_path):
    bus = Bus(strict=True)
    with ArrowSink(tmp_path) as sink, bus.attach(TracingObserver(sink)):
        serve(bus, 5)
        sink.flush()
        for path in tmp_path.glob("*/*"):
            os.utime(path, (1, 1))
        done = seal_log(tmp_path)
        assert (done.segments, done.live_writers, summarize(tmp_path).notes) == (0, 1, ())
        serve(bus, 5)
    assert (runs_for_other_tools(tmp_path), sink.statistics().error) == (10, None)


def test_another_machines_writer_is_dead_only_after_a_long_silence(log):
    (marker,), segments = log.glob("writers/*.live"), list(log.glob("*/*.open"))
    replace(marker, b"another machine")
    for segment in segments:
        replace(segment, segment.read_bytes())
    assert seal_log(log).unknown_writers == 1 and "not closed" in summarize(log).notes[0]
    for path in marker, *segments:
        os.utime(path, (time.time() - 3600,) * 2)
    assert seal_log(log).segments == 3


def test_a_writer_without_a_marker_is_known_by_its_pid(log):
    shutil.rmtree(log / "writers")
    assert (seal_log(log).segments, runs_for_other_tools(log)) == (3, 20)


def test_short_lived_writers_leave_the_newest_runs_described_and_the_rest_counted(tmp_path):
    for number in range(25):
        bus = Bus(strict=True)
        with ArrowSink(tmp_path, max_total_bytes=160_000) as sink, bus.attach(TracingObserver(sink)):
            serve(bus, 3, bus.describe_model(f"{number}", f"hash {number}"))
        assert size_bytes(tmp_path) <= 160_000 and sink.statistics().error is None
    summary = summarize(tmp_path)
    kept = sorted(map(int, summary.sections["name"].to_pylist()))
    assert len(kept) > 1 and kept == list(range(kept[0], 25))
    assert set(summary.operators["name"].to_pylist()) == {"layer0", "layer1"}
    assert summary.notes[0].startswith(f"The events of {75 - summary.runs} older runs")
    with_rows = sorted(set(map(int, read_calls(tmp_path)["model_name"].to_pylist())))
    assert len(with_rows) > len(kept) and with_rows == list(range(with_rows[0], 25))
    assert read_expired(tmp_path).calls == 3 * with_rows[0]


def test_the_cap_holds_at_every_moment_with_many_writers(tmp_path):
    cap_bytes, writers = 120_000, 5
    all_open = threading.Barrier(writers)

    def write(_):
        bus, lock = Bus(strict=True), FolderLock(tmp_path)
        with ArrowSink(tmp_path, max_total_bytes=cap_bytes) as sink, bus.attach(TracingObserver(sink)):
            model = bus.describe_model("net", "abc")
            all_open.wait()
            for _ in range(6):
                serve(bus, 50, model)
                sink.flush(None)
                with lock.held():
                    assert size_bytes(tmp_path) <= cap_bytes
        return sink.statistics().error

    with ThreadPoolExecutor(writers) as pool:
        assert not any(pool.map(write, range(writers)))
    summary = summarize(tmp_path)
    assert summary.sections["name"].to_pylist() == ["net"]
    assert summary.notes[0].startswith(f"The events of {writers * 300 - summary.runs:,} older runs")
    assert len(read_calls(tmp_path)) + read_expired(tmp_path).calls == writers * 300


def test_an_idle_writers_old_runs_expire_and_its_new_ones_are_described(tmp_path):
    bus = Bus(strict=True)
    model = bus.describe_model("idle", "def")
    with ArrowSink(tmp_path, max_total_bytes=80_000) as sink, bus.attach(TracingObserver(sink)):
        serve(bus, 1, model)
        sink.flush()
        write_log(tmp_path, 4000, max_total_bytes=80_000)
        assert summarize(tmp_path).sections["name"].to_pylist() == ["net"]
        serve(bus, 1, model)
    assert set(read_calls(tmp_path)["model_name"].to_pylist()) == {"idle", "net"}
    assert "layer0" in {row["name"] for row in read_catalog(tmp_path).tables["operators"].values()}
    assert "idle" in summarize(tmp_path).sections["name"].to_pylist()
    assert sink.statistics().error is None and size_bytes(tmp_path) <= 80_000


def test_one_sink_forgets_the_sessions_whose_runs_expired(tmp_path):
    with ArrowSink(tmp_path, max_total_bytes=40_000) as sink:
        for number in range(40):
            bus = Bus(strict=True)
            with bus.attach(TracingObserver(sink)):
                serve(bus, 2, bus.describe_model(f"{number}", f"hash {number}"))
            sink.flush()
    described = {source for source, _ in read_catalog(tmp_path).tables["models"]}
    assert set(read_events(tmp_path)["source"].to_pylist()) <= described and len(described) < 30


def test_a_cap_too_small_for_one_run_keeps_the_newest_and_says_so(tmp_path):
    assert "max_total_bytes" in str(write_log(tmp_path, 3, max_total_bytes=100).error)
    assert read_events(tmp_path)["run"].to_pylist()[-1] == 2
