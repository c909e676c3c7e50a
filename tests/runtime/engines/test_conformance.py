"""What holds for every engine, the toy one included."""

import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest

import optap
from tests import models, toy
from tests.conftest import ROOT

OPERATORS = optap.EventType.OPERATOR_INVOKE_EVENT


class Case(NamedTuple):
    model: bytes
    good: np.ndarray
    bad: np.ndarray
    """An input that fits the model, and that its engine fails on."""

    def open(self):
        return optap.Session(self.model, engines=optap.EngineRegistry(toy.ToyEngine))


def onnx_lookup():
    onnx = pytest.importorskip("onnx")
    return onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]>
        lookup (int32[1] i) => (float[1] y) <float[3] table = {1, 2, 3}> {
            found = Gather(table, i)
            y = Tanh(found)
        }""").SerializeToString()


@pytest.fixture(params=["litert", "onnxruntime", "toy"])
def case(request):
    if request.param == "toy":
        return Case(toy.MODEL, models.noise(1, 4), np.full((1, 4), np.nan, np.float32))
    model = models.lookup() if request.param == "litert" else onnx_lookup()
    return Case(model, models.ints(1), models.ints(9))


class Live(optap.Observer):
    def on_begin(self, event):
        pass


class Keeper(optap.Observer):
    def __init__(self):
        self.arrays = []

    def on_tensor(self, event):
        self.arrays.append(event.data)


@pytest.mark.parametrize("observers", [[optap.BufferedProfiler], [Live], [Keeper], [Keeper, Live]])
def test_the_answer_is_the_same_whoever_listens(case, observers):
    with case.open() as session:
        expected = session.run(case.good)
        taps = [session.attach(observer(), sample=optap.Every(2)) for observer in observers]
        for _ in range(4):
            models.assert_identical(session.run(case.good), expected)
        assert {(tap.error, tap.runs) for tap in taps} == {(None, 2)}


def test_threads_get_whole_runs_and_exactly_as_many_as_asked(case):
    with case.open() as session, ThreadPoolExecutor(6) as threads:
        expected, profiler = session.run(case.good), optap.BufferedProfiler(mask=OPERATORS)
        tap = session.attach(profiler, sample=optap.Every(3), until=optap.Runs(20))
        for outputs in threads.map(session.run, [case.good] * 200):
            models.assert_identical(outputs, expected)
        sizes = Counter(event.run for event in profiler.events)
        assert (tap.runs, len(sizes), len(set(sizes.values()))) == (20, 20, 1)


def test_failures_reach_the_caller_and_are_counted_whether_observed_or_not(case, tmp_path):
    with optap.ArrowSink(tmp_path) as log, case.open() as session:
        tap = session.attach(optap.TracingObserver(log), sample=optap.Every(3))
        for _ in range(3):
            with pytest.raises(optap.InferenceError):
                session.run(case.bad)
        session.run(case.good)
        assert tap.active
    (section,) = optap.summarize(tmp_path).sections.to_pylist()
    assert (section["failed_runs"], section["unobserved_failed_runs"], section["count"]) == (1, 2, 1)


def test_logs_ranges_telemetry_and_counters_work(case, tmp_path):
    log, ranges = optap.ArrowSink(tmp_path / "log"), optap.MinMaxSink(tmp_path / "minmax.bin")
    with log, ranges, case.open() as session:
        session.prepare()
        session.bus.counters.select(period_us=10**9)
        for observer in (optap.MinMaxRecorder(ranges), optap.TracingObserver(log)):
            with session.attach(observer):
                (output,) = session.run(case.good)
                session.bus.counters.capture()
        (model,) = session.describe()
    found = optap.read_ranges(ranges.path).ranges("absolute").values()
    assert (output.min(), output.max()) in found
    assert optap.summarize(log.path).operators["type"].to_pylist() == [op.type for op in model.operators]
    assert "Prepare" in optap.read_events(log.path)["tag"].to_pylist()
    assert f"{model.backends[0].name} calls" in optap.read_counters(log.path)["name"].to_pylist()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_forked_inside_a_run_logs_its_own_runs(case, tmp_path):
    with optap.ArrowSink(tmp_path) as log, case.open() as session:
        session.attach(optap.TracingObserver(log))
        expected = session.run(case.good)
        with session.bus.run():
            if not (child := os.fork()):
                try:
                    for _ in range(5):
                        models.assert_identical(session.run(case.good), expected)
                    log.close()
                finally:
                    os._exit(0)
        os.waitpid(child, 0)
    assert optap.summarize(tmp_path).runs == 1 + 1 + 5


def test_an_engine_is_found_through_its_entry_point(tmp_path):
    (tmp_path / "toy-1.dist-info").mkdir()
    (tmp_path / "toy-1.dist-info/METADATA").write_text("Name: toy\nVersion: 1\n")
    (tmp_path / "toy-1.dist-info/entry_points.txt").write_text("[optap.engines]\ntoy = tests.toy:ToyEngine\n")
    (tmp_path / "model.toy").write_bytes(toy.MODEL)
    command = [sys.executable, "-m", "optap", "profile", "model.toy", "--runs", "5"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    assert "reciprocal" in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)
