"""What users stored with an earlier release still opens whole."""

import pytest

from runtime import Session
from runtime.training import Trainer
from sinks import read_counters, read_events, read_ranges, summarize
from sinks.exec_time import read_exec_times
from tests.conftest import ROOT

V1 = ROOT / "tests/released/fixtures/v1"


@pytest.mark.filterwarnings("error")
def test_log_version_1():
    summary = summarize(V1 / "log")
    assert (summary.runs, summary.sections["name"].to_pylist()) == (3, ["net"])
    assert summary.operators["name"].to_pylist() == ["layer0", "layer1"]
    assert (read_events(V1 / "log").num_rows, read_counters(V1 / "log")["value"].to_pylist()) == (9, [1.0])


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
