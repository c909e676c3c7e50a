"""The command line, end to end."""

import json

import numpy as np
import pytest

from runtime import sample
from sinks import read_events
from tests import models


def test_profile_then_summary_then_export(optap, tmp_path):
    assert "CONV_2D" in optap("profile", sample.MODEL, "--runs", 25, "--out", "log").stdout
    summary = json.loads(optap("summary", "log", "--json").stdout)
    assert summary["runs"] == 25
    assert [(o["index"], o["count"]) for o in summary["operators"]] == [(index, 25) for index in range(6)]
    optap("export", "log", "--format", "chrome", "--out", "trace.json")
    trace = json.loads((tmp_path / "trace.json").read_text())
    events = trace["traceEvents"] if isinstance(trace, dict) else trace
    assert sum(event["ph"] == "X" for event in events) == read_events(tmp_path / "log").num_rows


def test_profile_finds_the_convolutions_of_resnet(optap, corpus):
    model, inputs = corpus / "models/resnet8_float.tflite", corpus / "data/cifar10_test.npz"
    optap("profile", model, "--inputs", inputs, "--runs", 20, "--out", "log")
    operators = json.loads(optap("summary", "log", "--json").stdout)["operators"]
    assert len(operators) == 16
    assert max(operators, key=lambda operator: operator["median_ns"])["type"] == "CONV_2D"


def test_demo(optap, tmp_path):
    assert "CONV_2D" in optap("demo", "--out", "demo").stdout
    assert json.loads((tmp_path / "demo/trace.json").read_text())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["profile", "absent.tflite"], "absent.tflite: No such file"),
        (["profile", "x.npy"], "cannot open x.npy"),
        (["profile", "custom.tflite"], "custom operator Triple"),
        (["profile", "random.tflite"], "RANDOM_UNIFORM"),
        (["profile", sample.MODEL, "--inputs", "x.npy"], "input 'image' is float32"),
        (["summary", "absent"], "absent"),
    ],
)
def test_a_users_error_is_one_line(optap, tmp_path, arguments, cause):
    np.save(tmp_path / "x.npy", np.zeros(3))
    (tmp_path / "custom.tflite").write_bytes(models.custom())
    (tmp_path / "random.tflite").write_bytes(models.random_generator())
    (line,) = optap(*arguments, status=2).stderr.splitlines()
    assert cause in line
