"""What users stored with an earlier release still opens whole."""

import os
import shutil
from collections import Counter
from statistics import median

import pytest

from runtime import Session
from runtime.training import Trainer
from sinks import read_calls, read_counters, read_event_batches, read_events, read_ranges, summarize
from sinks.arrow.presence import seal_log
from sinks.exec_time import read_exec_times
from tests.conftest import ROOT
from tests.sinks.arrow.test_log import write_log

V1 = ROOT / "tests/released/fixtures/v1"
ALL_TABLES = ROOT / "tests/released/fixtures/v1-all-tables"


@pytest.mark.filterwarnings("error")
def test_log_version_1():
    summary = summarize(V1 / "log")
    assert (summary.runs, summary.sections["name"].to_pylist()) == (3, ["net"])
    assert summary.operators["name"].to_pylist() == ["layer0", "layer1"]
    assert (read_events(V1 / "log").num_rows, read_counters(V1 / "log")["value"].to_pylist()) == (9, [1.0])


def columns(table, *names):
    return [tuple(row.values()) for row in table.select(names).to_pylist()]


@pytest.mark.filterwarnings("error")
def test_a_log_with_latencies_failures_and_facts_summarises_as_it_did():
    """Of 40 calls, 10 were observed, 24 unobserved, 4 slowed by another observer, and 2 failed unseen."""
    log = ALL_TABLES / "log"
    summary = summarize(log)
    assert (summary.runs, summary.dropped_runs) == (10, 0)
    counts = "warm_runs", "cold_runs", "failed_runs", "unobserved_count", "unobserved_failed_runs"
    assert columns(summary.sections, "name", *counts) == [
        ("digits", 8, 1, 0, 24, 0),
        ("program", 0, 0, 1, None, 2),
    ]
    medians_ns = columns(summary.sections, "median_ns", "unobserved_median_ns", "felt_median_ns")[0]
    assert medians_ns == pytest.approx((260_088, 157_184, 341_000), rel=0.01)  # they come from histograms
    assert columns(summary.operators, "type", "name", "multiply_adds") == [
        ("CONV_2D", "conv1", 18_432),
        ("CONV_2D", "conv2", 1_179_648),
        ("MAX_POOL_2D", "pool", None),
        ("RESHAPE", "flatten", None),
        ("FULLY_CONNECTED", "logits", 10_240),
        ("SOFTMAX", "scores", None),
    ]
    expected_ns = [12_500, 106_500, 1_500, 0, 5_000, 1_000]
    assert summary.operators["median_ns"].to_pylist() == pytest.approx(expected_ns, rel=0.01)
    assert any("4 runs that another observer" in note for note in summary.notes)
    groups = columns(summarize(log, by=["tenant"]).sections, "group", "count")
    assert groups == [("tenant=eu", 5), ("tenant=us", 3), ("tenant=us", None)]
    assert (read_events(log).num_rows, read_counters(log)["value"].to_pylist()) == (84, [37.0])


@pytest.mark.filterwarnings("error")
def test_a_log_whose_oldest_segments_expired_says_so():
    summary = summarize(ALL_TABLES / "capped")
    assert columns(summary.sections, "name", "warm_runs", "unobserved_count") == [("digits", 7, 75)]
    assert any("23 older runs" in note and "8 segments" in note for note in summary.notes)
    assert read_events(ALL_TABLES / "capped").num_rows == 63


@pytest.mark.filterwarnings("error")
def test_the_runs_of_earlier_releases_are_calls_also_beside_new_files(tmp_path):
    for old in V1, ALL_TABLES:
        shutil.copytree(old / "log", tmp_path, dirs_exist_ok=True)
    write_log(tmp_path, 5)
    calls = read_calls(tmp_path, blocks=True)
    assert Counter(columns(calls, "model_name", "observed", "clocked", "status")) == {
        ("net", True, True, 0): 3 + 5,
        ("digits", True, True, 0): 9,
        ("digits", False, False, 0): 24,
        ("digits", False, True, 0): 4,
        (None, True, False, 1): 1,
        (None, False, False, 1): 2,
    }
    digits = [row for row in read_calls(tmp_path).to_pylist() if row["model_name"] == "digits"]
    assert len(digits) == read_calls(tmp_path).num_rows - 8
    warm = [row for row in digits if row["observed"] and not row["cold"]]
    assert median(row["duration_ns"] for row in warm) == pytest.approx(341_000, rel=0.01)  # as callers waited
    assert Counter(row["attributes"] for row in warm) == {'{"tenant":"eu"}': 5, '{"tenant":"us"}': 3}
    assert all(row["input_shapes"] and row["start_ns"] for row in warm)
    counted = [row for row in digits if not row["observed"]]
    assert median(row["duration_ns"] for row in counted if not row["clocked"]) == pytest.approx(
        157_184, rel=0.01
    )
    assert {(row["start_ns"], row["input_shapes"]) for row in counted} == {(None, None)}
    assert read_events(tmp_path)["outlier"].to_pylist() == [False] * (9 + 84 + 15)
    assert sum(map(len, read_event_batches(tmp_path, ["outlier"]))) == 9 + 84 + 15


def test_an_earlier_releases_open_segment_has_its_calls_once_it_is_sealed(tmp_path):
    shutil.copytree(V1 / "log", tmp_path, dirs_exist_ok=True)
    (segment,) = tmp_path.glob("events/*")
    os.utime(segment.rename(segment.with_name(f"_{segment.stem}.open")), (1, 1))
    assert (read_calls(tmp_path).num_rows, seal_log(tmp_path).segments) == (3, 1)
    assert read_calls(tmp_path)["run"].to_pylist() == [0, 1, 2]


def test_ranges_version_1():
    recording = read_ranges(V1 / "minmax.bin")
    assert (recording.runs, len(recording.names), recording.exclusions[0].nans) == (2, 7, 1)
    assert recording.ranges("absolute")[0, 0, 0, -1] == (1, 7)


def test_checkpoint_version_1():
    trainer = Trainer(Session(V1 / "model.tflite"), optimizer="adam", last=2)
    trainer.load_checkpoint(V1 / "checkpoint.npz")
    assert trainer.steps == 2


def test_exec_time():
    assert read_exec_times(V1 / "exec_time.json").records("numpy", "Add", False).keys() == {48}
