"""Logs at URIs: file://, and a real S3-compatible server on loopback."""

import itertools
import os
import subprocess
import sys
import time
from collections import defaultdict

import pyarrow.dataset
import pytest
from pyarrow import fs

from instrument import Bus, OptapError, TracingObserver
from runtime import sample
from sinks import ArrowSink, ChromeTraceSink, ExecTimeSink, MinMaxSink, ReplaySink, export, summarize
from sinks.arrow.reader import LogFolder
from tests.conftest import ROOT
from tests.recorder import serve
from tests.sinks.arrow.test_log import write_log

FORK_AND_EXIT_UNCLOSED = """
import multiprocessing, sys
from instrument import Bus, TracingObserver
from sinks import ArrowSink
from tests.recorder import serve
bus, log = Bus(), ArrowSink(sys.argv[1])
bus.attach(TracingObserver(log))
serve(bus, 2)
log.flush()
worker = multiprocessing.get_context("fork").Process(target=serve, args=[bus, 30])
worker.start()
worker.join()
serve(bus, 400)
"""


def python(*arguments, folder):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, *map(str, arguments)]
    result = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0 and not any(folder.iterdir()), result.stderr
    return result


def test_flushed_runs_are_in_the_store_for_any_reader(uri):
    bus, (filesystem, root) = Bus(strict=True), fs.FileSystem.from_uri(uri("flushed"))
    model = bus.describe_model("net", "abc")
    with ArrowSink(uri("flushed")) as log, bus.attach(TracingObserver(log)):
        for runs in 5, 10:
            serve(bus, 5, model)
            assert log.flush()
            events = pyarrow.dataset.dataset(f"{root}/events", format="arrow", filesystem=filesystem)
            assert events.count_rows() == 3 * runs
        assert "not closed" in summarize(uri("flushed")).notes[0]
    summary = summarize(uri("flushed"))
    assert (summary.runs, summary.notes, summary.sections["name"].to_pylist()) == (10, (), ["net"])


def test_a_program_and_its_fork_keep_their_runs_without_closing(uri, tmp_path):
    assert not python("-c", FORK_AND_EXIT_UNCLOSED, uri("forks"), folder=tmp_path).stderr
    summary = summarize(uri("forks"))
    assert (summary.runs, summary.notes) == (432, ())


def test_profile_writes_to_the_store(uri, tmp_path):
    write_log(uri("profile"), 5)
    python("-m", "optap", "profile", sample.MODEL, "--runs", 3, "--out", uri("profile"), folder=tmp_path)
    assert (summarize(uri("profile")).runs, summarize(uri("profile/old1")).runs) == (3, 5)


def test_no_object_changes_twice_within_a_second(tmp_path, monkeypatch):
    changes, local = defaultdict(list), fs.LocalFileSystem()

    class Store(fs.SubTreeFileSystem):
        def open_output_stream(self, path, **options):
            changes[path].append(time.monotonic())
            return super().open_output_stream(path, **options)

        def delete_file(self, path):
            changes[path].append(time.monotonic())
            super().delete_file(path)

    bus = Bus(strict=True)
    with monkeypatch.context() as patch:
        patch.setattr(LogFolder, "at", lambda uri: LogFolder(Store(str(tmp_path), local), "log"))
        with ArrowSink("store://log") as log, bus.attach(TracingObserver(log)):
            for name in "ab":
                model = bus.describe_model(name, name)
                for _ in range(3):
                    serve(bus, 2, model)
                    assert log.flush()
            assert summarize(tmp_path).runs == 12
            serve(bus, 1, model)
    gaps_s = [later - earlier for times in changes.values() for earlier, later in itertools.pairwise(times)]
    assert len(gaps_s) >= 2 and min(gaps_s) >= 1
    summary = summarize(tmp_path / "log")
    assert (summary.runs, summary.notes, sorted(summary.sections["name"].to_pylist())) == (13, (), ["a", "b"])


def test_a_wrong_key_or_a_cap_is_refused_and_no_secret_is_shown(uri):
    with pytest.raises(OptapError, match="cannot write a log in s3://logs/") as refusal:
        ArrowSink(uri("refused", secret="another-secret"))
    assert "another-secret" not in str(refusal.value)
    with pytest.raises(OptapError, match="lifecycle"):
        ArrowSink(uri("refused"), max_total_bytes=10**6)


def test_a_file_uri_is_a_local_log_and_other_outputs_refuse_it(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    log = (tmp_path / "my log").as_uri()
    write_log(log, 3)
    assert summarize(log).runs == 3
    for write in (
        ChromeTraceSink,
        MinMaxSink,
        ExecTimeSink,
        ReplaySink,
        lambda out: export(log, out, format="csv"),
    ):
        with pytest.raises(OptapError, match="URI"):
            write((tmp_path / "out").as_uri())
    with pytest.raises(OptapError, match="URI"):
        ArrowSink(tmp_path / "s3://bucket/log")
    assert [path.name for path in tmp_path.iterdir()] == ["my log"]
