"""Loads and cold calls, in a program that loads its model again for each request."""

import json
import sys

import numpy as np
import pytest

import optap
from runtime import sample

PROGRAM = """\
import sys, engines, optap
load = getattr(engines, sys.argv[1])()
for _ in range(3):
    with optap.request("job"):
        serve = load()
        serve(), serve()
"""


@pytest.mark.parametrize(("engine", "steps"), [("litert", ["open", "prepare"]), ("onnxruntime", ["open"])])
def test_every_load_has_a_row_and_every_instance_a_cold_call(start, tmp_path, engine, steps):
    (tmp_path / "program.py").write_text(PROGRAM)
    process = start("program.py", engine, engine=engine, options=["--out", "log", "--every", "100"])
    assert process.wait(60) == 0, process.stderr.read()
    log, path = tmp_path / "log", str(tmp_path / ("model.tflite" if engine == "litert" else "model.onnx"))
    requests, loads = optap.read_requests(log).to_pylist(), optap.read_loads(log).to_pylist()
    assert [(row["request"], row["step"]) for row in loads] == [
        (request["request"], step) for request in requests for step in steps
    ]
    assert {(row["model_name"], row["path"], row["function"]) for row in loads} == {
        ("model", path, f"{engine}.<locals>.load")
    }
    assert sum(row["load_ns"] for row in requests) == sum(row["duration_ns"] for row in loads) > 0
    assert optap.read_calls(log)["cold"].to_pylist() == [True, False] * 3
    summary = optap.summarize(log)
    (row,) = summary.loads.to_pylist()
    assert (row["count"], row["in_requests"]) == (3, 3) and row["file"].endswith("engines.py")
    assert any("loaded 3 times" in finding for finding in summary.findings)
    selections = [optap.Selection(model="model"), optap.Selection(where={"tenant": "eu"})]
    assert [optap.summarize(log, select=each).loads.num_rows for each in selections] == [1, 0]
    assert json.loads(summary.sections["properties"][0].as_py())["path"] == path


def test_a_sessions_loads_wait_for_an_observer_but_only_until_it_has_served(tmp_path):
    image = np.zeros((1, 8, 8, 1), np.float32)
    with optap.Session(sample.MODEL) as warm, optap.ArrowSink(tmp_path) as log:
        warm.run(image := image.reshape(warm.inputs[0].shape))
        warm.attach(optap.TracingObserver(log))
        warm.run(image)
        fresh, line = optap.Session(sample.MODEL), sys._getframe().f_lineno
        fresh.attach(optap.TracingObserver(log))
        fresh.run(image)
        fresh.close()
    assert [(row["step"], row["file"], row["line"]) for row in optap.read_loads(tmp_path).to_pylist()] == [
        ("open", __file__, line),
        ("prepare", __file__, line + 2),
    ]
    assert optap.read_calls(tmp_path)["cold"].to_pylist() == [False, True]
